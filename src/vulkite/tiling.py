"""Running an image-to-image model over a picture that is too large for one call."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vulkite.errors import InputError, UsageError
from vulkite.model import Model


def run_tiled(
    model: Model,
    image: NDArray[Any],
    tile: int = 512,
    margin: int = 32,
    finish: Callable[[NDArray[Any]], NDArray[Any]] = lambda result: result,
) -> NDArray[Any]:
    """Run `model` on overlapping tiles of an NCHW `image`, and join their centres.

    A model of fixed size takes tiles of that size. `margin` pixels around each tile give it
    context, and are dropped. `finish` converts each result before it is kept, such as to bytes.
    """
    image = np.asarray(image)
    if len(model.inputs) != 1 or len(model.inputs[0].shape) != 4 or image.ndim != 4:
        raise InputError("Tiling needs one input, of shape [batch, channels, height, width].")
    area = image.shape[2:]
    # Networks that halve their input need a multiple of 32.
    shape = [
        size if isinstance(size, int) else min(tile, own + -own % 32)
        for size, own in zip(model.inputs[0].shape[2:], area)
    ]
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


def _spans(length: int, tile: int, margin: int) -> list[tuple[int, int, int]]:
    """For each tile: where it starts, and the part of the image that it decides."""
    if length <= tile:
        return [(0, 0, length)]
    margin = min(margin, tile // 4)
    starts = [*range(0, length - tile, tile - 2 * margin), length - tile]
    cuts = [0, *((a + tile + b) // 2 for a, b in itertools.pairwise(starts)), length]
    return list(zip(starts, cuts, cuts[1:]))
