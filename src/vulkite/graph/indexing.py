"""Gathers, scatters, searches and scans, all written with `take` and reductions."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from vulkite import sizes
from vulkite.graph import elementwise as ew
from vulkite.graph import ops, views
from vulkite.graph.node import (
    BOOL,
    INT32,
    INT64,
    Node,
    can_fold,
    constant,
    is_numeric,
    make_anchor,
    require,
)
from vulkite.graph.ranges import known_within
from vulkite.graph.reductions import neutral, reduce, ufunc
from vulkite.sizes import Shape, Size

_SCAN_BLOCK = 64
_RANKED_DIRECTLY = 2048  # Up to this length, extra steps cost more than they save.
_MOST_PAIRS = 1 << 36


def positions(shape: Shape, axis: int) -> Node:
    """Each element's own coordinate along `axis`, shaped to broadcast."""
    return views.along(views.iota(shape[axis]), axis, len(shape))


def flat_index(coordinates: Sequence[Node], shape: Shape) -> Node:
    """The row-major position of coordinates, which may be negative, kept inside `shape`."""
    flat = constant(0, INT32)
    for at, size in zip(coordinates, shape, strict=True):
        at = ew.cast(at, INT32) if at.dtype.itemsize < 4 else at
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
    if is_numeric(targets) and isinstance(length, int) and can_fold([length]):
        slots = _updates_of_each(targets.data.reshape(-1), length)
    else:
        _limit_pairs(length * count)
        hits = ew.apply("equal", views.reshape(targets, [1, count]), positions((length, 1), 0))
        slots = ew.where(hits, positions((1, count), 1), -1)
    slots = views.reshape(slots, [*slots.shape, *ones])

    def update(numbers: Node) -> Node:
        return views.take(updates, views.reshape(numbers, numbers.shape[:2]), 0)

    return views.reshape(_updated(rows, slots, update, combine, 0), x.shape)


def scatter_along(x: Node, axis: int, indices: Node, updates: Node, combine: str | None) -> Node:
    """As `scatter` with `coordinates_along`. An element looks only along its own line."""
    axis = views.axis_of(x, axis)
    length, count = x.shape[axis], indices.shape[axis]
    if is_numeric(indices) or views.replaced(indices.shape, axis, length) != x.shape or count == 0:
        return scatter(x, coordinates_along(indices, axis), updates, combine)
    _limit_pairs(x.size * count)
    targets, updates = (
        views.unsqueeze(each, [axis])
        for each in (flat_index([indices], (length,)), views.expand(updates, indices.shape))
    )
    pairs = views.replaced(x.shape, axis, length, count)
    hits = ew.apply("equal", targets, positions(pairs, axis))
    slots = ew.where(hits, positions(pairs, axis + 1), -1)

    def update(numbers: Node) -> Node:
        coordinates = coordinates_along(numbers, axis + 1)
        return gather(updates, [*coordinates[:axis], constant(0), *coordinates[axis + 1 :]])

    return _updated(x, slots, update, combine, axis)


def _updated(
    x: Node, slots: Node, update: Callable[[Node], Node], combine: str | None, axis: int
) -> Node:
    """After `axis`, `slots` has one more, which lists an element's updates by number, or -1."""
    own = views.unsqueeze(x, [axis + 1])
    if combine is None:
        last = reduce(slots, "max", [axis + 1])
        return views.squeeze(ew.where(last > -1, update(last), own), [axis + 1])
    if x.dtype == BOOL:
        counts = _updated(
            ew.cast(x, INT32), slots, lambda at: ew.cast(update(at), INT32), combine, axis
        )
        return counts > 0
    terms = ew.where(slots > -1, update(slots), {"add": 0, "mul": 1}.get(combine, own))
    return ew.apply(combine, x, reduce(terms, combine, [axis + 1], keep=False))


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
    return known_within(ew.cast(best if last else size - 1 - best, INT64), 0, size - 1)


def top_k(x: Node, k: Size, axis: int, largest: bool) -> tuple[Node, Node]:
    """Values and indices, in order. Of equal values, the earlier comes first."""
    axis = views.axis_of(x, axis)
    require(k, "<=", x.shape[axis], f"an axis of {x.shape[axis]} has no top {k}")
    rows = views.swap_axes(x, axis, -1)
    keys = ew.apply("sort_key", rows) if x.dtype.kind == "f" else rows
    indices = _top_indices(ew.cast(keys, INT32) if x.dtype == BOOL else keys, k, largest)
    values = gather(rows, coordinates_along(indices, x.rank - 1))
    indices = known_within(ew.cast(indices, INT64), 0, rows.shape[-1] - 1)
    return views.swap_axes(values, axis, -1), views.swap_axes(indices, axis, -1)


def _top_indices(rows: Node, k: Size, largest: bool) -> Node:
    """The top `k` lie in the `k` blocks whose best values are the best, so search only those."""
    *batch, length = rows.shape
    block = math.isqrt(sizes.evaluate(length) // max(sizes.evaluate(k), 1))
    if block < 2 or sizes.evaluate(length) <= _RANKED_DIRECTLY or k == 0:
        return _ranked(rows, k, largest)
    best = "max" if largest else "min"
    count, last = sizes.maximum(sizes.ceil_div(length, block), k), len(batch)
    rows = views.pad_along(rows, last, 0, count * block - length, neutral(best, rows.dtype))
    blocks = views.reshape(rows, [*batch, count, block])
    chosen = _top_indices(reduce(blocks, best, [-1], keep=False), k, largest)
    # Back in their own order, so that the earlier of equal values still comes first.
    chosen = gather(chosen, coordinates_along(_ranked(chosen, k, largest=False), last))
    finalists = views.unsqueeze(chosen, [-1]) * block + views.iota(block)
    finalists = views.reshape(finalists, [*batch, k * block])
    values = gather(rows, coordinates_along(finalists, last))
    return gather(finalists, coordinates_along(_top_indices(values, k, largest), last))


def _ranked(rows: Node, k: Size, largest: bool) -> Node:
    """Rank each value by counting those ahead of it."""
    length = rows.shape[-1]
    _limit_pairs(rows.size * length)
    own, other = views.unsqueeze(rows, [-2]), views.unsqueeze(rows, [-1])
    place, other_place = positions((1, length), 1), positions((length, 1), 0)
    pair = (own, other) if largest else (other, own)
    ahead = ew.where(other_place < place, ew.apply("less_equal", *pair), ew.less(*pair))
    ranks = views.swap_axes(reduce(ew.cast(ahead, INT32), "add", [-2]), -1, -2)
    wanted = ew.apply("equal", ranks, positions((1, k), 1))
    return reduce(ew.where(wanted, other_place, 0), "max", [-2], keep=False)


def _limit_pairs(count: Size) -> None:
    require(count, "<=", _MOST_PAIRS, f"it would compare {count} pairs, and the limit is 2**36")


def is_narrow(x: Node) -> bool:
    """Kernels sum such a type in 32 bits, and only a cast then makes the result overflow."""
    return x.dtype.kind != "f" and x.dtype.itemsize < 4


def scan(x: Node, combine: str, axis: int, exclusive: bool = False, reverse: bool = False) -> Node:
    """A running "add" or "mul"."""
    if not x.rank:
        return x
    if is_narrow(x):
        return ew.cast(scan(ew.cast(x, INT32), combine, axis, exclusive, reverse), x.dtype)
    axis = views.axis_of(x, axis)
    if is_numeric(x) and not (exclusive or reverse):
        return constant(ufunc(combine).accumulate(x.data, axis), x.dtype)
    if reverse:
        return views.flip(scan(views.flip(x, axis), combine, axis, exclusive), axis)
    nothing, length = neutral(combine, x.dtype), x.shape[axis]

    def padded(x: Node, before: Size, after: Size) -> Node:
        return views.pad_along(x, axis, before, after, nothing)

    if exclusive:
        x = padded(x, 1, -1) if length != 0 else x
    if not isinstance(length, int) or length <= 4 * _SCAN_BLOCK:
        return make_anchor(ops.Scan((axis,), combine), [x], x.dtype)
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
