"""ONNX ops that make, move or select elements."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vulkite import sizes
from vulkite.errors import UnsupportedError
from vulkite.graph import elementwise as ew
from vulkite.graph import indexing, views
from vulkite.graph.index_checks import check_coordinates, check_index, checked_take
from vulkite.graph.node import FLOAT32, INT32, INT64, Node, constant, make
from vulkite.importers import layers
from vulkite.importers.onnx.known import fixed, known, one
from vulkite.importers.onnx.table import choice, dtype_of, lowers
from vulkite.importers.request import TensorSequence
from vulkite.sizes import Size

_MOST_PARTS = 4096
Listed = Node | list[int]  # An attribute in early opsets, and an input in later ones.

lowers("Identity")(lambda x: x)
lowers("Size")(lambda x: constant(x.size, INT64))
lowers("Expand")(lambda x, shape: views.expand(x, known(shape)))
lowers("Tile")(lambda x, repeats: layers.tile(x, known(repeats)))
lowers("Concat")(lambda *parts, axis: views.concat(parts, axis))
lowers("Unsqueeze")(lambda x, axes: views.unsqueeze(x, fixed(axes)))
lowers("Gather")(lambda x, indices, axis=0: checked_take(x, indices, axis))
lowers("Where")(lambda condition, a, b: ew.where(condition, a, b))
lowers("Cast")(lambda x, to, saturate=1, round_mode="up": ew.cast(x, dtype_of(to), rounds=True))
lowers("CastLike")(lambda x, like, saturate=1, round_mode="up": ew.cast(x, like.dtype, rounds=True))


@lowers("Constant")
def constant_op(
    value: Node | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Node:
    if value_float is not None or value_floats is not None:
        return constant(value_floats if value_float is None else value_float, FLOAT32)
    return value or constant(value_ints if value_int is None else value_int, INT64)


@lowers("ConstantOfShape")
def constant_of_shape(shape: Node, value: Node | None = None) -> Node:
    return views.expand(views.reshape(value or constant(0, FLOAT32), ()), known(shape))


@lowers("Shape")
def shape_of(x: Node, start: int = 0, end: int | None = None) -> Node:
    return constant(np.array(x.shape[start:end], object), INT64)


@lowers("Range")
def arange(start: Node, stop: Node, step: Node, stash_type: int = 1) -> Node:
    return layers.arange(one(start), one(stop), one(step), start.dtype)


@lowers("EyeLike")
def eye_like(x: Node, dtype: int | None = None, k: int = 0) -> Node:
    on_diagonal = ew.apply(
        "equal", indexing.positions(x.shape, 0) + k, indexing.positions(x.shape, 1)
    )
    return ew.cast(on_diagonal, x.dtype if dtype is None else dtype_of(dtype))


@lowers("Reshape")
def reshape(x: Node, shape: Node, allowzero: int = 0) -> Node:
    wanted = known(shape)
    return views.reshape(
        x, [x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(wanted)]
    )


@lowers("Flatten")
def flatten(x: Node, axis: int = 1) -> Node:
    return views.reshape(x, [sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])])


@lowers("Squeeze")
def squeeze(x: Node, axes: Listed | None = None) -> Node:
    if axes is None and not all(isinstance(size, int) for size in x.shape):
        raise UnsupportedError("without axes, its rank depends on an open dimension")
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    return views.squeeze(x, ones if axes is None else fixed(axes))


@lowers("Transpose")
def transpose(x: Node, perm: Sequence[int] | None = None) -> Node:
    return views.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@lowers("Slice")
def slice_op(
    x: Node, starts: Listed, ends: Listed, axes: Listed | None = None, steps: Node | None = None
) -> Node:
    count = len(known(starts))
    for axis, start, end, step in zip(
        fixed(axes or [*range(count)]), known(starts), known(ends), fixed(steps or [1] * count)
    ):
        if step < 0:  # Unlike Python, ONNX clamps this to the first element.
            start = sizes.maximum(views.from_front(start, x.shape[axis]), 0)
        x = views.sliced(x, axis, start, end, step)
    return x


def _limit_parts(count: int) -> None:
    if count > _MOST_PARTS:
        raise UnsupportedError(f"it has {count:,} parts, and the limit is {_MOST_PARTS:,}")


@lowers("Split")
def split(
    x: Node, split: Listed | None = None, axis: int = 0, num_outputs: int = 0, *, outputs: int
) -> list[Node]:
    if split is not None:
        return views.split(x, axis, known(split))
    count = num_outputs or outputs
    _limit_parts(count)
    length = sizes.ceil_div(x.shape[axis], count)
    return views.split(x, axis, [length] * (count - 1) + [x.shape[axis] - length * (count - 1)])


@lowers("SequenceConstruct")
def sequence(*items: Node) -> Node:
    """A list that is known when compiling. Only its items can be used or returned."""
    return make(TensorSequence(), items, (), items[0].dtype)


@lowers("SplitToSequence")
def split_to_sequence(x: Node, split: Node | None = None, axis: int = 0, keepdims: int = 1) -> Node:
    if split is not None and split.rank:
        return sequence(*views.split(x, axis, known(split)))
    length, size = fixed(split or [1])[0], fixed(constant(x.shape[axis]))[0]
    _limit_parts(size // length)
    parts = views.split(x, axis, [min(length, size - start) for start in range(0, size, length)])
    return sequence(*(part if split or keepdims else views.squeeze(part, [axis]) for part in parts))


lowers("SequenceAt")(lambda items, position: items.inputs[fixed(position)[0]])


@lowers("Pad")
def pad(
    x: Node,
    pads: Listed,
    value: Node | float | None = None,
    axes: Node | None = None,
    mode: str = "constant",
) -> Node:
    choice("mode", mode, "constant", "edge", "reflect", "wrap")
    listed, amounts = known(pads), list[tuple[Size, Size]]([(0, 0)] * x.rank)
    for i, axis in enumerate(fixed(axes or [*range(x.rank)])):
        amounts[axis] = listed[i], listed[i + len(listed) // 2]
    if mode != "constant":
        return views.pad_from_edges(x, amounts, mode)
    empty = isinstance(value, Node) and value.size == 0
    return views.pad(x, amounts, 0 if value is None or empty else value)


@lowers("DepthToSpace")
def depth_to_space(x: Node, blocksize: int, mode: str = "DCR") -> Node:
    return layers.depth_to_space(x, blocksize, blocks_first=mode == "DCR")


@lowers("SpaceToDepth")
def space_to_depth(x: Node, blocksize: int, mode: str = "DCR") -> Node:
    return layers.space_to_depth(x, blocksize, blocks_first=mode == "DCR")


@lowers("Trilu")
def triangle(x: Node, k: Node | None = None, upper: int = 1) -> Node:
    return indexing.triangle(x, views.reshape(k, ()) if k else 0, bool(upper))


@lowers("GatherElements")
def gather_elements(x: Node, indices: Node, axis: int = 0) -> Node:
    return indexing.gather(x, _coordinates_along(x, indices, axis))


def _coordinates_along(x: Node, indices: Node, axis: int) -> list[Node]:
    return check_coordinates(indexing.coordinates_along(indices, views.axis_of(x, axis)), x.shape)


def _coordinates(x: Node, indices: Node, batch_axes: int = 0) -> list[Node]:
    own = [indexing.positions(indices.shape[:-1], axis) for axis in range(batch_axes)]
    [count] = fixed(constant(indices.shape[-1]))
    given = [views.take(indices, constant(i), -1) for i in range(count)]
    return check_coordinates(own + given, x.shape)


@lowers("GatherND")
def gather_nd(x: Node, indices: Node, batch_dims: int = 0) -> Node:
    return indexing.gather(x, _coordinates(x, indices, batch_dims))


def _combine(reduction: str) -> str | None:
    choice("reduction", reduction, "none", "add", "mul", "max", "min")
    return None if reduction == "none" else reduction


@lowers("Scatter ScatterElements")
def scatter_elements(
    x: Node, indices: Node, updates: Node, axis: int = 0, reduction: str = "none"
) -> Node:
    _coordinates_along(x, indices, axis)
    return indexing.scatter_along(x, axis, indices, updates, _combine(reduction))


@lowers("ScatterND")
def scatter_nd(x: Node, indices: Node, updates: Node, reduction: str = "none") -> Node:
    return indexing.scatter(x, _coordinates(x, indices), updates, _combine(reduction))


@lowers("OneHot")
def one_hot(indices: Node, depth: Node, values: Node, axis: int = -1) -> Node:
    axis = views.axis_of(indices, axis, extra=1)
    count: Any = one(depth)
    count = int(count) if isinstance(count, float) else count
    at = views.unsqueeze(ew.cast(indices, INT64), [axis])
    classes = views.along(ew.cast(views.iota(count), INT64), axis, at.rank)
    hot = ew.apply("equal", ew.where(at < 0, at + count, at), classes)
    return views.take(values, ew.cast(hot, INT32), 0)


@lowers("ReverseSequence")
def reverse_sequence(x: Node, lengths: Node, batch_axis: int = 1, time_axis: int = 0) -> Node:
    check_index(lengths, x.shape[time_axis] + 1, from_end=False)
    time = indexing.positions(x.shape[:2], time_axis)
    length = views.along(ew.cast(lengths, INT32), batch_axis, 2)
    coordinates = [indexing.positions(x.shape[:2], axis) for axis in range(2)]
    coordinates[time_axis] = ew.where(time < length, length - 1 - time, time)
    return indexing.gather(x, coordinates)
