"""PyTorch ops that make, move or select elements."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vulkite import sizes
from vulkite.errors import UnsupportedError
from vulkite.graph import elementwise as ew
from vulkite.graph import indexing, views
from vulkite.graph.index_checks import check_coordinates, check_index, checked_take
from vulkite.graph.node import BOOL, INT8, INT32, INT64, Node, constant, is_numeric
from vulkite.graph.ops import Window
from vulkite.graph.windows import taps_of
from vulkite.importers import layers, pointwise
from vulkite.importers.torch.table import Expected, lowers
from vulkite.sizes import Size

lowers("clone alias detach lift_fresh_copy contiguous")(lambda x: x)
lowers("view.default _unsafe_view")(lambda x, shape: views.reshape(x, shape))
lowers("permute")(lambda x, order: views.transpose(x, order))
lowers("transpose.int")(lambda x, a, b: views.swap_axes(x, a, b))
lowers("unsqueeze")(lambda x, axis: views.unsqueeze(x, [axis]))
lowers("squeeze")(lambda x, *_, like: views.reshape(x, like.shape))
lowers("split_with_sizes")(lambda x, lengths, axis: views.split(x, axis, lengths))
lowers("repeat")(lambda x, repeats: layers.tile(x, repeats))
lowers("pixel_shuffle")(lambda x, block: layers.depth_to_space(x, block))
lowers("pixel_unshuffle")(lambda x, block: layers.space_to_depth(x, block))
lowers("embedding")(lambda table, indices, *_: checked_take(table, indices, 0, from_end=False))
lowers("select.int")(lambda x, axis, at: checked_take(x, constant(at), axis))
lowers("tril")(lambda x, diagonal: indexing.triangle(x, diagonal, upper=False))
lowers("triu")(lambda x, diagonal: indexing.triangle(x, diagonal, upper=True))
lowers("copy")(lambda x, new, *_: views.expand(ew.cast(new, x.dtype), x.shape))


def _with_an_axis(x: Node) -> Node:
    """Ops that work along an axis take a scalar as a vector of one."""
    return x if x.rank else views.reshape(x, [1])


@lowers("index_select.default")
def index_select(x: Node, axis: int, at: Node, *, like: Expected) -> Node:
    picked = checked_take(_with_an_axis(x), _with_an_axis(at), axis, from_end=False)
    return picked if x.rank else views.reshape(picked, like.shape)


def _filled(value: Any, like: Expected) -> Node:
    return views.expand(ew.cast(constant(value), like.dtype), like.shape)


lowers("full.default full_like fill.Scalar")(lambda _, value, *, like: _filled(value, like))
lowers("scalar_tensor")(lambda value, *, like: _filled(value, like))
lowers("empty.memory_format empty_strided empty_permuted")(lambda *_, like: _filled(0, like))


@lowers("arange.start_step")
def arange(start: Size | float, stop: Size | float, step: Size | float, *, like: Expected) -> Node:
    if like.dtype.kind == "f" or not any(isinstance(x, float) for x in (start, stop, step)):
        return layers.arange(start, stop, step, like.dtype)
    first, stride = (ew.cast(constant(x), INT64) for x in (start, step))  # torch truncates these.
    return ew.cast(views.iota(like.shape[0]), INT64) * stride + first


@lowers("_to_copy")
def to_copy(x: Node, *, like: Expected) -> Node:
    if is_numeric(x) and x.dtype == INT8 and x.rank >= 2 and like.dtype.kind == "f":
        # torchao writes weight-only int8 as a cast. As a dequantize, the weights stay 8-bit.
        return ew.dequantize(x, constant(1, like.dtype), constant(0))
    return ew.cast(x, like.dtype, rounds=True)


@lowers("where.self")
def where(condition: Node, a: Node, b: Node, *, like: Expected) -> Node:
    return ew.where(condition, ew.cast(a, like.dtype), ew.cast(b, like.dtype))


@lowers("expand")
def expand(x: Node, shape: Sequence[Size]) -> Node:
    return views.expand(x, [1 if size == -1 else size for size in shape])


@lowers("slice.Tensor")
def slice_op(x: Node, axis: int, start: Size | None, stop: Size | None, step: int) -> Node:
    stop = sizes.LARGEST if stop is None else stop
    return views.sliced(x, axis, 0 if start is None else start, stop, step)


@lowers("flip")
def flip(x: Node, axes: Sequence[int]) -> Node:
    for axis in axes if x.rank else ():
        x = views.flip(x, axis)
    return x


@lowers("roll")
def roll(x: Node, shifts: Sequence[Size], axes: Sequence[int]) -> Node:
    if x.size in (0, 1):
        return x
    if not axes:
        return views.reshape(roll(views.reshape(x, [-1]), shifts, [0]), x.shape)
    for shift, axis in zip(shifts, axes):
        size = x.shape[axis]
        x = views.concat(views.split(x, axis, [size - shift % size, shift % size])[::-1], axis)
    return x


@lowers("cat.default")
def concat(parts: Sequence[Node], axis: int, *, like: Expected) -> Node:
    ranked = [part for part in parts if part.rank == len(like.shape)]  # Others are empty.
    return views.concat([ew.cast(part, like.dtype) for part in ranked], axis)


@lowers("pad")
def pad(x: Node, amounts: Sequence[Size], mode: str, value: float | None) -> Node:
    pairs = [*zip(amounts[::2], amounts[1::2])]
    by_axis = [(0, 0)] * (x.rank - len(pairs)) + pairs[::-1]
    if mode == "constant":
        return views.pad(x, by_axis, value or 0)
    if mode == "circular":
        return views.pad_from_edges(x, by_axis, "wrap")
    # In these modes torch crops last, so the padding may come from what is cropped.
    grow, crop = (
        [(pick(before, 0), pick(after, 0)) for before, after in by_axis]
        for pick in (sizes.maximum, sizes.minimum)
    )
    return views.pad(views.pad_from_edges(x, grow, {"replicate": "edge"}.get(mode, mode)), crop)


lowers("constant_pad_nd")(lambda x, amounts, value: pad(x, amounts, "constant", value))
for _rank in "123":
    lowers(f"reflection_pad{_rank}d")(lambda x, amounts: pad(x, amounts, "reflect", None))
    lowers(f"replication_pad{_rank}d")(lambda x, amounts: pad(x, amounts, "replicate", None))


@lowers("unfold")
def unfold(x: Node, axis: int, size: int, step: int, *, like: Expected) -> Node:
    if x.rank == 0 or size == 0:
        return views.expand(x, like.shape) if size else _filled(0, like)
    axis = views.axis_of(x, axis)
    windows = taps_of(x, axis, Window(size, step), 0)
    return views.transpose(windows, [*(a for a in range(windows.rank) if a != axis + 1), axis + 1])


@lowers("diagonal.default")
def diagonal(x: Node, offset: int, a: int, b: int, *, like: Expected) -> Node:
    moved, _ = _indexed_first(x, [views.axis_of(x, a), views.axis_of(x, b)])
    at = views.iota(like.shape[-1])
    picked = indexing.gather(moved, [at + max(-offset, 0), at + max(offset, 0)])
    return views.transpose(picked, [*range(1, picked.rank), 0])


@lowers("gather.default")
def gather(x: Node, axis: int, indices: Node, *, sparse_grad: bool, like: Expected) -> Node:
    if indices.size == 0:  # torch then accepts any rank.
        return _filled(0, like)
    x = _with_an_axis(x)
    coordinates = indexing.coordinates_along(_with_an_axis(indices), views.axis_of(x, axis))
    picked = indexing.gather(x, check_coordinates(coordinates, x.shape, from_end=False))
    return views.reshape(picked, indices.shape)


@lowers("one_hot")
def one_hot(indices: Node, classes: Size) -> Node:
    if classes == -1:
        raise UnsupportedError("without num_classes, its result has no fixed size")
    at = views.unsqueeze(check_index(indices, classes, from_end=False), [-1])
    return ew.apply("equal", at, ew.cast(views.iota(classes), at.dtype))


def _indexed_first(x: Node, axes: list[int]) -> tuple[Node, list[int]]:
    order = axes + [axis for axis in range(x.rank) if axis not in axes]
    return views.transpose(x, order), order


def _index_tensors(x: Node, indices: Sequence[Node | None]) -> tuple[list[int], list[Node], int]:
    """The indexed axes, their indices, and where NumPy's rules put the indices' own axes."""
    if any(at is not None and at.dtype == BOOL and not is_numeric(at) for at in indices):
        raise UnsupportedError("indexing by a mask gives a result with no fixed size")
    if any(at is not None and at.dtype == BOOL and at.rank == 0 for at in indices):
        raise UnsupportedError("indexing by a lone truth value is unsupported")
    plain: list[Node | None] = []
    for at in indices:
        plain += map(constant, at.data.nonzero()) if at and at.dtype == BOOL else [at]
    axes = [axis for axis, at in enumerate(plain) if at is not None]
    adjacent = axes == [*range(axes[0], axes[-1] + 1)]
    coordinates = [at for at in plain if at is not None]
    check_coordinates(coordinates, [x.shape[axis] for axis in axes])
    return axes, coordinates, axes[0] if adjacent else 0


def _placed(rank: int, count: int, place: int) -> list[int]:
    """The order that moves the first `count` axes to `place`."""
    return [*range(count, count + place), *range(count), *range(count + place, rank)]


@lowers("index.Tensor _unsafe_index")
def index(x: Node, indices: Sequence[Node | None]) -> Node:
    axes, coordinates, place = _index_tensors(x, indices)
    if len(axes) == 1:
        return views.take(x, coordinates[0], axes[0])
    picked = indexing.gather(_indexed_first(x, axes)[0], coordinates)
    return views.transpose(picked, _placed(picked.rank, picked.rank - x.rank + len(axes), place))


@lowers("index_put _unsafe_index_put")
def index_put(x: Node, indices: Sequence[Node | None], updates: Node, accumulate: bool) -> Node:
    updates, mask = ew.cast(updates, x.dtype), indices[0]
    if len(indices) == 1 and mask and mask.dtype == BOOL and updates.size == 1:
        mask = views.reshape(mask, mask.shape + (1,) * (x.rank - mask.rank))
        value = views.reshape(updates, ())
        return ew.where(mask, pointwise.add(x, value) if accumulate else value, x)
    axes, coordinates, place = _index_tensors(x, indices)
    moved, order = _indexed_first(x, axes)
    count = max(at.rank for at in coordinates)
    rank = count + x.rank - len(axes)
    updates = views.reshape(updates, ((1,) * rank + updates.shape)[updates.rank :])
    updates = views.transpose(updates, np.argsort(_placed(rank, count, place)).tolist())
    result = indexing.scatter(moved, coordinates, updates, "add" if accumulate else None)
    return views.transpose(result, np.argsort(order).tolist())


@lowers("scatter.src scatter.value")
def scatter(
    x: Node, axis: int, indices: Node, updates: Node | float, combine: str | None = None
) -> Node:
    if indices.size == 0:  # torch then accepts any rank.
        return x
    shape, x, indices = x.shape, _with_an_axis(x), _with_an_axis(indices)
    updates = ew.cast(updates, x.dtype) if isinstance(updates, Node) else constant(updates, x.dtype)
    for each in range(updates.rank):
        updates = views.narrow(updates, each, 0, indices.shape[each])
    coordinates = indexing.coordinates_along(indices, views.axis_of(x, axis))
    check_coordinates(coordinates, x.shape, from_end=False)
    return views.reshape(indexing.scatter_along(x, axis, indices, updates, combine), shape)


@lowers("index_copy.default")
def index_copy(x: Node, axis: int, at: Node, updates: Node, accumulate: bool = False) -> Node:
    """Unlike `index_put`, which torch would turn it into, it takes no negative index."""
    rows, at, axis = _with_an_axis(x), _with_an_axis(at), views.axis_of(x, axis)
    check_index(at, rows.shape[axis], from_end=False)
    written = index_put(rows, [*[None] * axis, at], _with_an_axis(updates), accumulate)
    return views.reshape(written, x.shape)


@lowers("index_add.default")
def index_add(x: Node, axis: int, at: Node, updates: Node, *, alpha: float) -> Node:
    scaled = updates & bool(alpha) if x.dtype == BOOL else updates * alpha
    return index_copy(x, axis, at, scaled, accumulate=True)


@lowers("max_unpool2d max_unpool3d")
def max_unpool(x: Node, at: Node, area: Sequence[Size], *_: Any, like: Expected) -> Node:
    planes = sizes.product(x.shape[: -len(area)])
    x, at = (views.reshape(y, [planes, sizes.product(x.shape[-len(area) :])]) for y in (x, at))
    zeros = views.expand(constant(0, x.dtype), [planes, sizes.product(area)])
    return views.reshape(scatter(zeros, 1, at, x), like.shape)


@lowers("masked_scatter")
def masked_scatter(x: Node, mask: Node, source: Node, *, like: Expected) -> Node:
    flat = views.reshape(views.expand(ew.cast(mask, INT32), like.shape), [-1])
    if source.size == 0:
        check_index(flat, 1)  # The mask may pick nothing.
        return views.expand(x, like.shape)
    taken = indexing.scan(flat, "add", 0, exclusive=True) * flat
    check_index(taken, source.size)
    picked = views.take(views.reshape(source, [-1]), views.reshape(taken, like.shape), 0)
    return ew.where(mask, picked, x)


lowers("scatter_add.default")(lambda *args: scatter(*args, combine="add"))  # type: ignore[misc]


@lowers("scatter_reduce.two")
def scatter_reduce(
    x: Node, axis: int, indices: Node, updates: Node, reduce: str, *, include_self: bool
) -> Node:
    combines = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}
    if reduce not in combines or not include_self:
        raise UnsupportedError("only a sum, product, maximum or minimum with include_self runs")
    return scatter(x, axis, indices, updates, combines[reduce])


@lowers("slice_scatter")
def slice_scatter(
    x: Node, new: Node, axis: int, start: Size | None, stop: Size | None, step: int
) -> Node:
    axis = views.axis_of(x, axis)
    size, length = x.shape[axis], new.shape[axis]
    first = views.from_front(0 if start is None else start, size)
    first = sizes.minimum(sizes.maximum(first, 0), size)
    new = ew.cast(new, x.dtype)
    if step == 1 or length == 0:
        before, _, after = views.split(x, axis, [first, length, size - first - length])
        return views.concat([before, new, after], axis)
    offset = views.iota(size) - first
    at = ew.clamp(offset / step, 0, sizes.maximum(length - 1, 0))
    # An open length may come to 0, and then no place is hit.
    hit = ew.apply("and", ew.apply("equal", at * step, offset), ew.apply("less", at, length))
    return ew.where(views.along(hit, axis, x.rank), views.take(new, at, axis), x)


@lowers("select_scatter")
def select_scatter(x: Node, new: Node, axis: int, at: Size) -> Node:
    check_index(constant(at), x.shape[axis])
    return slice_scatter(x, views.unsqueeze(new, [axis]), axis, at, None, 1)
