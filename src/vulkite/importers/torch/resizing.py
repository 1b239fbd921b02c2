"""PyTorch's resizing and warping."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from vulkite import sizes
from vulkite.errors import UnsupportedError
from vulkite.graph import elementwise as ew
from vulkite.graph import nearest, resize, views
from vulkite.graph.node import FLOAT32, INT64, Node, constant, is_numeric
from vulkite.importers.pointwise import floor
from vulkite.importers.torch.table import Expected, lowers
from vulkite.sizes import Size

Scales = Sequence[float] | None
_SMALL_SIDES = 128  # A result's height and width together.


def _scalings(
    x: Node, scales: Scales, like: Expected, always: bool = False
) -> dict[int, resize.Scaling]:
    scalings = {}
    for axis in range(2, x.rank):
        length = like.shape[axis]
        scalings[axis] = resize.Scaling(length, length, x.shape[axis])
        if scales:
            scaling = replace(resize.Scaling.by(x.shape[axis], scales[axis - 2]), length=length)
            change = sizes.distance(length, x.shape[axis])
            scalings[axis] = scaling if always else scaling.copying(change)
    return scalings


def _antialiased(mode: str) -> Callable[..., Node]:
    def lower(x: Node, _: Any, corners: bool, scales: Scales, *, like: Expected) -> Node:
        if corners:
            raise UnsupportedError("antialiasing with align_corners is unsupported")
        return resize.filtered(x, _scalings(x, scales, like), mode, "half_pixel", -0.5)

    return lower


def _nearest(x: Node, _: Any, factors: Scales, *, like: Expected, exact: bool = False) -> Node:
    """The pixels of torch's two CPU kernels, of which one takes small pictures."""
    small = nearest.at_most(sum(like.shape[2:]), _SMALL_SIDES) if x.rank == 4 else constant(False)
    for axis in range(2, x.rank):
        size, length = x.shape[axis], like.shape[axis]
        scale = constant(1 / factors[axis - 2], FLOAT32) if factors else nearest.ratio(size, length)
        if exact:
            x = nearest.pick(x, axis, _pixels_by_centre(length, scale, small))
            continue
        if factors and factors[axis - 2] % 1:  # For a small picture, the sizes overrule it.
            for multiple in 1, 2:
                overruled = small & nearest.same(length, multiple * size)
                scale = ew.where(overruled, 1 / multiple, scale)
        x = nearest.pick(x, axis, floor(nearest.places(length) * scale))
    return x


def _pixels_by_centre(length: Size, scale: Node, small: Node) -> Node:
    doubled = views.iota(length) * 2 + 1
    pixels = floor(ew.cast(doubled, FLOAT32) * (scale * 0.5))
    if is_numeric(scale) and scale.data * 16 >= 1:
        return pixels
    # The general kernel rounds twice, which lifts a product that is less than 3 / 2**26 below 1.
    product = ew.cast(doubled, INT64) * ew.cast(scale * 2.0**48, INT64)
    lifted = ew.where(small, 0, ew.cast(product >= 2**49 - 3 * 2**23, FLOAT32))
    return ew.where(pixels < 1, lifted, pixels)


def _smooth(mode: str) -> Callable[..., Node]:
    def lower(x: Node, _: Any, corners: bool, scales: Scales, *, like: Expected) -> Node:
        return resize.resize(
            x,
            _scalings(x, scales, like, always=mode == "cubic"),
            mode,
            "align_corners" if corners else "half_pixel",
        )

    return lower


for _rank in "123":
    lowers(f"upsample_nearest{_rank}d.vec")(_nearest)
    lowers(f"_upsample_nearest_exact{_rank}d.vec")(partial(_nearest, exact=True))
lowers("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec")(_smooth("linear"))
lowers("_upsample_bilinear2d_aa.vec")(_antialiased("linear"))
lowers("_upsample_bicubic2d_aa.vec")(_antialiased("cubic"))
lowers("upsample_bicubic2d.vec")(_smooth("cubic"))


@lowers("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sample(x: Node, grid: Node, mode: int, padding: int, align_corners: bool) -> Node:
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    return resize.grid_sample(x, grid, modes[mode], paddings[padding], align_corners)
