"""Gathers, scatters, searches and scans, all written with `take` and reductions."""

import math
from collections.abc import Sequence

import numpy as np

from vulkite import sizes
from vulkite.errors import ModelError
from vulkite.graph import elementwise as ew
from vulkite.graph import views
from vulkite.graph.node import BOOL, INT32, INT64, Node, constant, is_numeric, make, require
from vulkite.graph.reductions import reduce
from vulkite.sizes import Shape, Size

_SCAN_BLOCK = 64


def positions(shape: Shape, axis: int) -> Node:
    """Each element's own coordinate along `axis`, shaped to broadcast."""
    return views.along(views.iota(shape[axis]), axis, len(shape))


def flat_index(coordinates: Sequence[Node], shape: Shape) -> Node:
    """The row-major position of coordinates, which may be negative, kept inside `shape`."""
    flat = constant(0, INT32)
    for at, size in zip(coordinates, shape, strict=True):
        fixed = is_numeric(at) and at.data.size and isinstance(size, int)
        if fixed and not -size <= at.data.min() <= at.data.max() < size:
            raise ModelError(f"an index is out of range for an axis of {size}")
        at = ew.clamp(ew.where(at < 0, at + size, at), 0, size - 1)
        flat = flat * size + ew.cast(at, INT32)
    return flat


def gather(x: Node, coordinates: Sequence[Node]) -> Node:
    """NumPy's `x[tuple(coordinates)]`."""
    indexed, rest = x.shape[: len(coordinates)], x.shape[len(coordinates) :]
    rows = views.reshape(x, [sizes.product(indexed), *rest])
    return views.take(rows, flat_index(coordinates, indexed), 0)


def coordinates_along(indices: Node, axis: int) -> list[Node]:
    """`indices` on `axis`, and each element's own place on the others."""
    return [indices if a == axis else positions(indices.shape, a) for a in range(indices.rank)]


def scatter(x: Node, coordinates: Sequence[Node], updates: Node, combine: str | None) -> Node:
    """`x[tuple(coordinates)] = updates`, the last one winning, or combined with a primitive.

    Each element looks for its own updates, so the result never depends on timing.
    """
    indexed, rest = x.shape[: len(coordinates)], x.shape[len(coordinates) :]
    targets = flat_index(coordinates, indexed)
    updates = views.reshape(views.expand(updates, [*targets.shape, *rest]), [targets.size, *rest])
    count, length = targets.size, sizes.product(indexed)
    if count == 0:
        return x
    rows, ones = views.reshape(x, [length, *rest]), [1] * len(rest)
    if is_numeric(targets) and isinstance(length, int):
        slots = _updates_of_each(targets.data.reshape(-1), length)
    else:
        hits = ew.apply("equal", views.reshape(targets, [1, count]), positions((length, 1), 0))
        slots = ew.where(hits, positions((1, count), 1), -1)
    if combine is None:
        last = reduce(slots, "max", [1], keep=False)
        found = views.reshape(last > -1, [length, *ones])
        return views.reshape(ew.where(found, views.take(updates, last, 0), rows), x.shape)
    found = views.reshape(slots > -1, [*slots.shape, *ones])
    ignored = {"add": 0, "mul": 1}.get(combine, views.unsqueeze(rows, [1]))
    total = reduce(
        ew.where(found, views.take(updates, slots, 0), ignored), combine, [1], keep=False
    )
    return views.reshape(ew.apply(combine, rows, total), x.shape)


def _updates_of_each(targets: np.ndarray, length: int) -> Node:
    """For each row, the numbers of the updates that go to it, padded with -1."""
    order = np.argsort(targets, kind="stable")
    turn = np.arange(len(order)) - np.searchsorted(targets[order], targets[order])
    slots = np.full((length, turn.max() + 1), -1)
    slots[targets[order], turn] = order
    return constant(slots, INT32)


def arg_extreme(x: Node, combine: str, axis: int, keep: bool, last: bool = False) -> Node:
    """Where along `axis` the "max" or "min" first occurs, or last. NaN counts as both."""
    if not x.rank:
        return constant(0, INT64)
    axis = views.axis_of(x, axis)
    x = ew.cast(x, INT32) if x.dtype == BOOL else x
    at, size = positions(x.shape, axis), x.shape[axis]
    rank = at if last else size - 1 - at
    scores = ew.where(ew.apply("equal", x, reduce(x, combine, [axis])), rank, 0)
    if x.dtype.kind == "f":
        scores = ew.where(ew.apply("is_nan", x), rank + size, scores)
    best = reduce(scores, "max", [axis], keep)
    best = ew.where(best < size, best, best - size)
    return ew.cast(best if last else size - 1 - best, INT64)


def top_k(x: Node, k: Size, axis: int, largest: bool) -> tuple[Node, Node]:
    """Values and indices, in order. Of equal values, the earlier comes first."""
    axis = views.axis_of(x, axis)
    require(k, "<=", x.shape[axis], f"an axis of {x.shape[axis]} has no top {k}")
    rows = views.swap_axes(x, axis, -1)
    indices = _top_indices(rows, k, largest)
    values = gather(rows, coordinates_along(indices, x.rank - 1))
    return views.swap_axes(values, axis, -1), views.swap_axes(ew.cast(indices, INT64), axis, -1)


def _top_indices(rows: Node, k: Size, largest: bool) -> Node:
    """Rank each value by counting those ahead of it; in blocks first, where that is less work."""
    *batch, length = rows.shape
    if rows.dtype.kind == "f":  # NaN sorts above everything.
        rows = ew.where(ew.apply("is_nan", rows), math.inf, rows)
    if isinstance(length, int) and isinstance(k, int) and length >= 4 * (block := max(3 * k, 64)):
        limits = (-math.inf, math.inf) if rows.dtype.kind == "f" else _integer_limits(rows)
        padded = views.pad(
            rows, [(0, 0)] * len(batch) + [(0, -length % block)], limits[not largest]
        )
        local = _top_indices(views.reshape(padded, [*batch, -1, block]), k, largest)
        starts = positions(local.shape, local.rank - 2) * block
        finalists = views.reshape(local + starts, [*batch, -1])
        values = gather(padded, coordinates_along(finalists, len(batch)))
        return gather(finalists, coordinates_along(_top_indices(values, k, largest), len(batch)))
    own, other = views.unsqueeze(rows, [-2]), views.unsqueeze(rows, [-1])
    place, other_place = positions((1, length), 1), positions((length, 1), 0)
    pair = (own, other) if largest else (other, own)
    ahead = ew.where(other_place < place, ew.apply("less_equal", *pair), ew.less(*pair))
    ranks = views.swap_axes(reduce(ew.cast(ahead, INT32), "add", [-2]), -1, -2)
    wanted = ew.apply("equal", ranks, positions((1, k), 1))
    return reduce(ew.where(wanted, other_place, 0), "max", [-2], keep=False)


def _integer_limits(x: Node) -> tuple[int, int]:
    return int(np.iinfo(x.dtype).min), int(np.iinfo(x.dtype).max)


def scan(x: Node, combine: str, axis: int, exclusive: bool = False, reverse: bool = False) -> Node:
    """A running "add" or "mul"."""
    if not x.rank:
        return x
    axis = views.axis_of(x, axis)
    if is_numeric(x) and not (exclusive or reverse):
        return constant(ew.PRIMITIVES[combine].accumulate(x.data, axis), x.dtype)  # type: ignore[attr-defined]
    if reverse:
        return views.flip(scan(views.flip(x, axis), combine, axis, exclusive), axis)
    nothing, length = int(combine == "mul"), x.shape[axis]

    def padded(x: Node, before: Size, after: Size) -> Node:
        return views.pad(
            x, [(before, after) if a == axis else (0, 0) for a in range(x.rank)], nothing
        )

    if exclusive:
        x = padded(x, 1, -1) if length != 0 else x
    if not isinstance(length, int) or length <= 4 * _SCAN_BLOCK:
        return make("scan", [x], x.shape, x.dtype, combine=combine, axis=axis)
    # One thread walks each line, so a long line is cut into blocks.
    blocks = views.reshape(
        padded(x, 0, -length % _SCAN_BLOCK), views.replaced(x.shape, axis, -1, _SCAN_BLOCK)
    )
    before = scan(reduce(blocks, combine, [axis + 1]), combine, axis, exclusive=True)
    totals = ew.apply(combine, scan(blocks, combine, axis + 1), before)
    return views.narrow(views.reshape(totals, views.replaced(x.shape, axis, -1)), axis, 0, length)


def triangle(x: Node, diagonal: ew.Operand, upper: bool) -> Node:
    above = positions(x.shape, x.rank - 1) - positions(x.shape, x.rank - 2)
    pair = ew.alike(diagonal, ew.cast(above, INT64))
    return ew.where(ew.apply("less_equal", *(pair if upper else pair[::-1])), x, 0)
