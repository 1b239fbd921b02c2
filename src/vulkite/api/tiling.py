"""Running an image-to-image model over a picture that is too large for one call."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vulkite import sizes
from vulkite.api.model import Model
from vulkite.errors import InputError, UsageError
from vulkite.program.placement import place_role

_SMALLEST_TILE = 64
MOST_BYTES = 3 << 29  # Of one tile's activations and outputs.


def run_tiled(
    model: Model,
    image: NDArray[Any],
    tile: int = 512,
    margin: int = 32,
    finish: Callable[[NDArray[Any]], NDArray[Any]] = lambda result: result,
) -> NDArray[Any]:
    """Run `model` on overlapping tiles of an NCHW `image`, and join their centres.

    Tiles shrink until they fit the device, and 1.5 GiB. A model of fixed size takes that size.
    `margin` pixels around each tile give it context, and are dropped. `finish` converts each
    result before it is kept, such as to bytes.
    """
    image = np.asarray(image)
    if len(model.inputs) != 1 or len(model.inputs[0].shape) != 4 or image.ndim != 4:
        raise InputError("Tiling needs one input, of shape [batch, channels, height, width].")
    area = image.shape[2:]
    # Networks that halve their input need a multiple of 32.
    for side in tile, *range((tile - 1) // 32 * 32, _SMALLEST_TILE - 1, -32):
        shape = [
            size if isinstance(size, int) else min(side, own + -own % 32)
            for size, own in zip(model.inputs[0].shape[2:], area)
        ]
        if _fits(model, (*image.shape[:2], *shape)):
            break
    places = list(itertools.product(*map(_spans, area, shape, [margin] * 2)))

    def tiles() -> Iterator[NDArray[Any]]:
        for (top, *_), (left, *_) in places:
            part = image[..., top : top + shape[0], left : left + shape[1]]
            missing = [(0, full - has) for full, has in zip(shape, part.shape[2:])]
            yield np.pad(part, [(0, 0), (0, 0), *missing], "symmetric")

    joined = None
    for spans, result in zip(places, model.map(tiles(), in_flight=1)):
        if getattr(result, "ndim", 0) != 4 or any(
            out % size for out, size in zip(result.shape[2:], shape)
        ):
            raise UsageError("Tiling needs one image output, a whole multiple of the input's size.")
        scales = [out // size for out, size in zip(result.shape[2:], shape)]
        source = [
            slice(s * (low - start), s * (high - start))
            for s, (start, low, high) in zip(scales, spans)
        ]
        kept = finish(result[..., source[0], source[1]])
        if joined is None:
            joined = np.empty((*kept.shape[:2], *np.multiply(scales, area)), kept.dtype)
        rows, columns = (slice(s * low, s * high) for s, (_, low, high) in zip(scales, spans))
        joined[..., rows, columns] = kept
    assert joined is not None
    return joined


def _fits(model: Model, shape: tuple[int, ...]) -> bool:
    open_sizes = zip(map(sizes.lone_atom, model.inputs[0].shape), shape)
    dimensions = {atom.source: size for atom, size in open_sizes if atom}
    placed = [place_role(model.program, role, dimensions) for role in ("activation", "output")]
    largest = max((spot.nbytes for each in placed for spot in each.ranges.values()), default=0)
    total = sum(sum(each.buffer_sizes) for each in placed)
    return largest <= model.device.max_binding_bytes and total <= MOST_BYTES


def _spans(length: int, tile: int, margin: int) -> list[tuple[int, int, int]]:
    """For each tile: where it starts, and the part of the image that it decides."""
    if length <= tile:
        return [(0, 0, length)]
    margin = min(margin, tile // 4)
    starts = [*range(0, length - tile, tile - 2 * margin), length - tile]
    cuts = [0, *((a + tile + b) // 2 for a, b in itertools.pairwise(starts)), length]
    return list(zip(starts, cuts, cuts[1:]))
