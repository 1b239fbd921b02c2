"""ONNX's resizing and warping."""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from vulkite import sizes
from vulkite.errors import ModelError, UnsupportedError
from vulkite.graph import elementwise as ew
from vulkite.graph import nearest, reductions, resize, views
from vulkite.graph.node import FLOAT32, Node, constant, is_numeric, require
from vulkite.graph.resize import as_float
from vulkite.importers.onnx.known import fixed, known
from vulkite.importers.onnx.table import choice, lowers
from vulkite.importers.pointwise import floor
from vulkite.sizes import Size

_ROUNDINGS = "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
_TIE = 1e-6  # ONNX Runtime takes a place this close to a half to be one.


@lowers("Resize")
def resize_op(
    x: Node,
    roi: Node | None = None,
    scales: Node | None = None,
    lengths: Node | None = None,
    *,
    opset: int,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
) -> Node:
    if opset < 11:
        assert roi is not None
        return upsample(x, roi, mode)
    choice("mode", mode, "nearest", "linear", "cubic")
    along = [views.axis_of(x, axis) for axis in axes or range(x.rank)]
    if lengths is not None and lengths.size != 0:
        scalings = _to_lengths(x, along, known(lengths), keep_aspect_ratio_policy)
    elif scales is not None:
        scalings = _by_scales(x, along, fixed(scales))
    else:
        raise ModelError("it has neither scales nor sizes")
    if mode == "nearest":
        choice("nearest_mode", nearest_mode, *_ROUNDINGS)
        return _nearest(x, scalings, coordinate_transformation_mode, nearest_mode)
    if antialias or exclude_outside:
        options = cubic_coeff_a, bool(antialias), bool(exclude_outside)
        return resize.filtered(x, scalings, mode, coordinate_transformation_mode, *options)
    return resize.resize(x, scalings, mode, coordinate_transformation_mode, cubic_coeff_a)


@lowers("Upsample")
def upsample(x: Node, scales: Node | list[float], mode: str = "nearest") -> Node:
    choice("mode", mode, "nearest", "linear", "bilinear")
    scalings = _by_scales(x, range(x.rank), fixed(scales))
    if mode == "nearest":
        return _nearest(x, scalings, "asymmetric", "simple")
    return resize.resize(x, scalings, "linear", "asymmetric")


def _nearest(x: Node, scalings: dict[int, resize.Scaling], coordinates: str, rounding: str) -> Node:
    """The pixels that ONNX Runtime picks."""
    choice(
        "nearest_mode",
        rounding,
        "round_prefer_floor",
        "round_prefer_ceil",
        "floor",
        "ceil",
        "simple",
    )
    change = _change(x, scalings)
    for axis, scaling in scalings.items():
        if scaling.up == scaling.down and scaling.length == x.shape[axis]:
            continue
        given = scaling.given
        scale = constant(given, FLOAT32) if given else nearest.ratio(scaling.up, scaling.down)
        source = _source(x.shape[axis], scaling.length, scale, coordinates)
        pixels = _rounded(source, rounding, scale)
        if not (is_numeric(scale) and scale.data >= 2):  # That changes every size.
            copied = ew.apply("equal", scale, 1) | nearest.same(change, 0)
            pixels = ew.where(copied, nearest.places(scaling.length), pixels)
        x = nearest.pick(x, axis, pixels)
    return x


def _source(size: Size, length: Size, scale: Node, coordinates: str) -> Node:
    """Where each result lies in the input."""
    at = nearest.places(length)
    if coordinates == "half_pixel_symmetric" and is_numeric(scale) and scale.data % 1 == 0:
        coordinates = "half_pixel"  # No fraction of a pixel is left over to share out.
    match coordinates:
        case "asymmetric":
            return nearest.quotient(at, scale)
        case "tf_half_pixel_for_nn":
            return nearest.quotient(at + 0.5, scale)
        case "half_pixel":
            return nearest.quotient(at + 0.5, scale) - 0.5
        case "pytorch_half_pixel":
            return ew.where(nearest.same(length, 1), 0, nearest.quotient(at + 0.5, scale) - 0.5)
        case "align_corners":
            return nearest.quotient(at * as_float(size - 1), as_float(sizes.maximum(length - 1, 1)))
        case "half_pixel_symmetric":
            offset = as_float(size) / 2 * (1 - as_float(length) / (scale * as_float(size)))
            if not (is_numeric(offset) and is_numeric(at)):
                raise UnsupportedError(
                    "its pixels are picked in float64, so fix the input's size with `shapes`"
                )
            centres = (at.data.astype(np.float64) + 0.5) / scale.data
            return constant(offset.data + centres - 0.5, FLOAT32)
    raise UnsupportedError(f'coordinate mode "{coordinates}" is unsupported')


def _rounded(source: Node, rounding: str, scale: Node) -> Node:
    below, above = floor(source), ew.apply("ceil", source)
    if rounding == "simple":
        return ew.where(scale < 1, above, below)
    if rounding in ("floor", "ceil"):
        return below if rounding == "floor" else above
    tie = _TIE if rounding == "round_prefer_floor" else -_TIE
    return ew.where(source - below > 0.5 + tie, above, below)


def _by_scales(x: Node, axes: Sequence[int], scales: list[float]) -> dict[int, resize.Scaling]:
    found = {}
    for axis, scale in zip(axes, scales, strict=True):
        found[axis] = resize.Scaling.by(size := x.shape[axis], scale)
        if isinstance(size, int):  # Runtimes take this product in single precision.
            found[axis] = replace(found[axis], length=int(np.float32(size) * np.float32(scale)))
        elif scale * sizes.evaluate(found[axis].down) < sizes.evaluate(found[axis].up) * (
            1 - 2**-25
        ):
            # Where the product is whole, it may then come out just below that.
            require(1, "<=", size * found[axis].up % found[axis].down, "its scale is inexact")
    if any(scale >= 2 or scale < 1 for scale in scales):
        return found
    return {axis: scaling.copying(_change(x, found)) for axis, scaling in found.items()}


def _change(x: Node, scalings: dict[int, resize.Scaling]) -> Size:
    """Zero if the whole shape stays, in which case ONNX Runtime copies the tensor."""
    return sum(sizes.distance(s.length, x.shape[axis]) for axis, s in scalings.items())


def _to_lengths(
    x: Node, axes: list[int], lengths: list[Any], policy: str
) -> dict[int, resize.Scaling]:
    if policy == "stretch":
        return {a: resize.Scaling(n, n, x.shape[a]) for a, n in zip(axes, lengths, strict=True)}
    own: list[Any] = [x.shape[axis] for axis in axes]
    scale = (min if policy == "not_larger" else max)(map(Fraction, lengths, own))
    return {
        axis: resize.Scaling(math.floor(size * scale + Fraction(1, 2)), *scale.as_integer_ratio())
        for axis, size in zip(axes, own)
    }


@lowers("AffineGrid")
def affine_grid(theta: Node, size: Node, align_corners: int = 0) -> Node:
    """ONNX's own definition squeezes a batch of 1 away."""
    area, components = known(size)[2:], []
    for axis, length in reversed([*enumerate(area)]):
        span = sizes.maximum(length - 1, 1) if align_corners else length
        line = (nearest.places(length) * 2 - as_float(length - 1)) / as_float(span)
        components.append(views.along(line, axis, len(area) + 1))
    ones = constant(1, FLOAT32)
    points = views.concat([views.expand(x, [*area, 1]) for x in (*components, ones)], -1)
    points = ew.cast(views.reshape(points, [-1, len(area) + 1]), theta.dtype)
    moved = reductions.matmul(points, views.swap_axes(theta, -1, -2))
    return views.reshape(moved, [theta.shape[0], *area, len(area)])


@lowers("GridSample")
def grid_sample(
    x: Node, grid: Node, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Node:
    choice("mode", mode.removeprefix("bi"), "nearest", "linear", "cubic")
    choice("padding_mode", padding_mode, "zeros", "border", "reflection")
    return resize.grid_sample(x, grid, mode.removeprefix("bi"), padding_mode, bool(align_corners))
