"""Resizing and warping, as weighted lookups."""

import itertools
import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial, reduce
from typing import TypeVar

from vulkite import sizes
from vulkite.errors import UnsupportedError
from vulkite.graph import elementwise as ew
from vulkite.graph import reductions, views
from vulkite.graph.node import FLOAT32, INT32, Node, constant, require
from vulkite.sizes import Size

_MOST_CORNERS = 64
_Tap = TypeVar("_Tap")


@dataclass(frozen=True)
class Scaling:
    """An axis's new length, and its scale `up / down`, which need not be the ratio of lengths."""

    length: Size
    up: Size
    down: Size
    given: float | None = None  # The scale as the model states it, if it does.

    @classmethod
    def by(cls, size: Size, scale: float) -> "Scaling":
        """A float stands for the simple fraction that it approximates, such as 1/3."""
        fraction = Fraction(scale).limit_denominator(2**12)
        if abs(fraction - scale) > 1e-7 * scale:
            fraction = Fraction(scale).limit_denominator(2**16)
        up, down = fraction.as_integer_ratio()
        return cls(size * up // down, up, down, scale)

    def copying(self, change: Size) -> "Scaling":
        """With a scale of 1 where `change` is zero. Only a scale from 1 to 2 can keep a size."""
        if self.given is None or not 1 < self.given < 2:
            return self
        changes = sizes.minimum(change, 1)
        return replace(self, up=1 + (self.up - 1) * changes, down=1 + (self.down - 1) * changes)


def resize(
    x: Node,
    scalings: Mapping[int, Scaling],
    mode: str,
    coordinates: str,
    cubic_coefficient: float = -0.75,
) -> Node:
    """By "linear" or "cubic" blending. `coordinates` takes the names that ONNX gives them."""
    _require_floats(x, mode)
    lookups = []
    for axis, scaling in scalings.items():
        size = x.shape[axis]
        if scaling.length == size and scaling.up == scaling.down and "tf_" not in coordinates:
            continue
        whole, part, unit = _sources(size, scaling, coordinates, from_zero=mode == "linear")
        weights = _weights(as_float(part) / as_float(unit), mode, cubic_coefficient)
        taps = [(whole + offset, weight) for offset, weight in weights.items()]
        lookups.append([(axis, ew.clamp(at, 0, size - 1), weight) for at, weight in taps])
    terms = []
    for corner in _corners(lookups):
        term = x
        for axis, at, _ in corner:
            term = views.take(term, at, axis)
        for axis, _, weight in corner:
            term = term * views.along(ew.cast(weight, term.dtype), axis, x.rank)
        terms.append(term)
    return reduce(ew.add, terms)


def require_source(size: Size, length: Size) -> None:
    require(sizes.minimum(length, 1), "<=", size, "it resizes an empty axis")


def _corners(lookups: list[list[_Tap]]) -> Iterable[tuple[_Tap, ...]]:
    if (count := math.prod(map(len, lookups))) > _MOST_CORNERS:
        raise UnsupportedError(f"it blends {count:,} values, and the limit is {_MOST_CORNERS}")
    return itertools.product(*lookups)


def _require_floats(x: Node, mode: str) -> None:
    if x.dtype.kind != "f":
        raise UnsupportedError(
            f'mode "{mode}" needs floats, since runtimes round {x.dtype} differently'
        )


def filtered(
    x: Node,
    scalings: Mapping[int, Scaling],
    mode: str,
    coordinates: str,
    cubic_coefficient: float,
    antialias: bool = True,
    exclude_outside: bool = True,
) -> Node:
    """Resize an axis at a time with normalised weights. Antialiasing widens the filter."""
    _require_floats(x, mode)
    for axis, scaling in scalings.items():
        size = x.shape[axis]
        if scaling.length == size and scaling.up == scaling.down:
            continue
        wide = sizes.maximum(scaling.down, scaling.up) if antialias else scaling.up
        reach = sizes.ceil_div(wide * (1 if mode == "linear" else 2), scaling.up)
        whole, part, unit = _sources(size, scaling, coordinates)
        offsets = views.iota(2 * reach) - (reach - 1)
        at = views.unsqueeze(whole, [1]) + offsets
        distance = ew.apply(
            "abs", as_float(offsets) - views.unsqueeze(as_float(part) / as_float(unit), [1])
        )
        distance = ew.minimum(distance * as_float(scaling.up) / as_float(wide), 2)
        weights = (
            ew.maximum(1 - distance, 0) if mode == "linear" else _cubic(distance, cubic_coefficient)
        )
        inside = ew.clamp(at, 0, size - 1)
        if exclude_outside:
            weights = ew.where(ew.apply("equal", at, inside), weights, 0)
        weights = ew.cast(weights / reductions.reduce(weights, "add", [1]), x.dtype)
        taps = views.take(x, inside, axis) * views.reshape(
            weights, at.shape + (1,) * (x.rank - 1 - axis)
        )
        x = reductions.reduce(taps, "add", [axis + 1], keep=False)
    return x


def as_float(whole: Node | Size) -> Node:
    return ew.cast(whole if isinstance(whole, Node) else constant(whole), FLOAT32)


def _sources(
    size: Size, scaling: Scaling, coordinates: str, from_zero: bool = False
) -> tuple[Node, Node, Size]:
    """Each output lies at `whole + part / unit` in the input, or `from_zero` not before it."""
    length, up, down = scaling.length, scaling.up, scaling.down
    require_source(size, length)
    many = sizes.minimum(length - 1, 1)
    lines = {
        "asymmetric": (down, 0, up),
        "half_pixel": (2 * down, down - up, 2 * up),
        "pytorch_half_pixel": (2 * down, (down - up) * many, 2 * up),
        "half_pixel_symmetric": (2 * down, down - up + size * up - length * down, 2 * up),
        "tf_half_pixel_for_nn": (2 * down, down, 2 * up),
        "align_corners": (size - 1, 0, sizes.maximum(length - 1, 1)),
    }
    if coordinates not in lines:
        raise UnsupportedError(f'coordinate mode "{coordinates}" is unsupported')
    slope, intercept, unit = lines[coordinates]
    # Starting one pixel early keeps the numerator positive, so that division floors.
    require(slope * length + intercept + unit, "<=", sizes.LARGEST, "the result is too large")
    numerator = views.iota(length) * slope + (intercept + unit)
    numerator = ew.maximum(numerator, unit) if from_zero else numerator
    quotient = numerator / unit
    return quotient - 1, numerator - quotient * unit, unit


def grid_sample(x: Node, grid: Node, mode: str, padding: str, align_corners: bool) -> Node:
    """Sample `x` where `grid` points: from -1 to 1 on each axis, the last axis first."""
    batch, channels, *lengths = x.shape
    lookups = []
    for axis, size in enumerate(lengths):
        at = views.take(grid, constant(len(lengths) - 1 - axis), -1)
        length = ew.cast(constant(size), at.dtype)
        span = length - int(align_corners)
        at = (at * span + (length - 1)) * 0.5
        edge = partial(_into_range, span=span, length=length, padding=padding, inset=align_corners)
        at = at if mode == "cubic" else edge(at)
        whole = ew.apply("round" if mode == "nearest" else "floor", at)
        weights = (
            {0: constant(1, at.dtype)} if mode == "nearest" else _weights(at - whole, mode, -0.75)
        )
        taps = []
        for offset, weight in weights.items():
            tap = edge(whole + offset) if mode == "cubic" else whole + offset
            inside = ew.clamp(tap, 0, length - 1)
            taps.append((ew.cast(inside, INT32), weight, ew.apply("equal", tap, inside)))
        lookups.append(taps)
    pixels = views.reshape(views.transpose(x, [0, *range(2, x.rank), 1]), [-1, channels])
    terms = []
    for corner in _corners(lookups):
        flat = views.along(views.iota(batch), 0, grid.rank - 1)
        places, shares, insides = zip(*corner)
        for at, size in zip(places, lengths):
            flat = flat * size + at
        weight = views.unsqueeze(reduce(ew.mul, shares), [-1])
        term = views.take(pixels, flat, 0) * ew.cast(weight, x.dtype)
        # A weight of zero would not hide a NaN at the border.
        terms.append(ew.where(views.unsqueeze(reduce(operator.and_, insides), [-1]), term, 0))
    return views.transpose(reduce(ew.add, terms), [0, -1, *range(1, x.rank - 1)])


def _into_range(at: Node, span: Node, length: Node, padding: str, inset: bool) -> Node:
    if padding == "reflection":
        low, period = 0 if inset else -0.5, ew.maximum(span * 2, 1)
        at = at - low
        turns = ew.apply("round", at / period)
        at = ew.apply("abs", at - turns * period) + low
    return at if padding == "zeros" else ew.clamp(at, 0, length - 1)


def _weights(fraction: Node, mode: str, cubic_coefficient: float) -> dict[int, Node]:
    """Each tap's weight, by its offset from the pixel before the sample."""
    if mode == "linear":
        return {0: 1 - fraction, 1: fraction}
    return {at: _cubic(ew.apply("abs", fraction - at), cubic_coefficient) for at in range(-1, 3)}


def _cubic(t: Node, a: float) -> Node:
    """Keys's kernel, at a distance of at most 2."""
    return ew.where(t < 1, t * t * (t * (a + 2) - (a + 3)) + 1, (t - 1) * (t - 2) * (t - 2) * a)
