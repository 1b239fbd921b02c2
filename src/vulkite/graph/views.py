"""Ops that only move elements. A kernel applies them to its indices, so most cost no dispatch."""

import itertools
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vulkite import sizes
from vulkite.errors import ModelError
from vulkite.graph import elementwise as ew
from vulkite.graph import ops
from vulkite.graph.node import INT32, Node, can_fold, constant, is_numeric, make, require
from vulkite.sizes import Expr, Shape, Size


def axis_of(x: Node, axis: int, extra: int = 0) -> int:
    """`axis` counted from the front, in a tensor with `extra` more axes than `x`."""
    rank = max(x.rank + extra, 1)
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} does not exist in a tensor of rank {rank}")
    return axis % rank


def replaced(shape: Sequence[Size], axis: int, *new: Size) -> Shape:
    return (*shape[:axis], *new, *shape[axis + 1 :])


def _fixed(shape: Sequence[Size]) -> list[int] | None:
    fixed = [size for size in shape if isinstance(size, int)]
    return fixed if len(fixed) == len(shape) else None


def reshape(x: Node, shape: Sequence[Size]) -> Node:
    """One size may be -1."""
    mismatch = f"{list(x.shape)} cannot be reshaped to {list(shape)}"
    if -1 in shape:
        left, others = list(x.shape), []
        for size in shape:
            if size in left:
                left.remove(size)
            elif size != -1:
                others.append(size)
        if 0 in others or shape.count(-1) > 1:
            raise ModelError(mismatch)
        shape = replaced(shape, shape.index(-1), sizes.product(left) // sizes.product(others))
    require(sizes.product(shape), "==", x.size, mismatch)
    if isinstance(x.op, ops.Reshape):
        x = x.inputs[0]
    if x.is_constant and (fixed := _fixed(shape)) is not None:
        return constant(x.data.reshape(fixed), x.dtype)
    return x if x.shape == tuple(shape) else make(ops.Reshape(), [x], shape, x.dtype)


def unsqueeze(x: Node, axes: Sequence[int]) -> Node:
    shape = list(x.shape)
    for axis in sorted(axis_of(x, axis, len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return reshape(x, shape)


def squeeze(x: Node, axes: Sequence[int]) -> Node:
    dropped = {axis_of(x, axis) for axis in axes}
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def along(vector: Node, axis: int, rank: int) -> Node:
    """Shape a vector so that it broadcasts along one axis of a tensor."""
    return reshape(vector, replaced([1] * rank, axis, vector.size))


def transpose(x: Node, order: Sequence[int]) -> Node:
    order = [axis_of(x, axis) for axis in order]
    if sorted(order) != list(range(x.rank)):
        raise ModelError(f"{order} is not an order of {x.rank} axes")
    if isinstance(x.op, ops.Transpose):
        x, order = x.inputs[0], [ops.Transpose.of(x).order[axis] for axis in order]
    if x.is_constant:
        return constant(x.data.transpose(order), x.dtype)
    if order == sorted(order):
        return x
    return make(ops.Transpose(tuple(order)), [x], [x.shape[axis] for axis in order], x.dtype)


def swap_axes(x: Node, a: int, b: int) -> Node:
    order, a, b = list(range(x.rank)), axis_of(x, a), axis_of(x, b)
    if order:
        order[a], order[b] = b, a
    return transpose(x, order)


def expand(x: Node, shape: Sequence[Size]) -> Node:
    shape = ops.broadcast(x.shape, tuple(shape))
    if can_fold(shape, x) and (fixed := _fixed(shape)) is not None:
        return constant(np.broadcast_to(x.data, fixed), x.dtype)
    return x if shape == x.shape else make(ops.Expand(), [x], shape, x.dtype)


def narrow(x: Node, axis: int, start: Size, length: Size, step: int = 1) -> Node:
    """`length` elements from `start`, all of which exist."""
    if start == 0 and step == 1 and length == x.shape[axis]:
        return x
    if x.is_constant and isinstance(start, int) and isinstance(length, int):
        return constant(x.data.take(start + step * np.arange(length), axis), x.dtype)
    shape = replaced(x.shape, axis, length)
    return make(ops.Narrow(axis, start, step), [x], shape, x.dtype)


def from_front(position: Size, size: Size) -> Size:
    """A negative position counts from the end. Its sign may depend on open dimensions."""
    return position + size * sizes.one_if_negative(position)


def sliced(x: Node, axis: int, start: Size, stop: Size, step: int = 1) -> Node:
    """Python's `start:stop:step`."""
    if step == 0:
        raise ModelError("a slice's step cannot be 0")
    axis = axis_of(x, axis)
    size, backward = x.shape[axis], step < 0

    def position(given: Size) -> Size:
        if isinstance(given, int) and abs(given) >= sizes.LARGEST:
            return size if given > 0 else -1
        return from_front(given, size)

    start, stop = position(start), position(stop)
    low, high = (stop + 1, start + 1) if backward else (start, stop)
    # This mentions an open size once, where the difference of two clamped ends would repeat it.
    span = reduce(sizes.minimum, [high - low, high, size - low, size])
    start = sizes.minimum(sizes.maximum(start, -backward), size - backward)
    return narrow(x, axis, start, sizes.ceil_div(sizes.maximum(span, 0), abs(step)), step)


def flip(x: Node, axis: int) -> Node:
    axis = axis_of(x, axis)
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def split(x: Node, axis: int, lengths: Sequence[Size]) -> list[Node]:
    axis = axis_of(x, axis)
    require(sum(lengths), "==", x.shape[axis], f"{list(lengths)} do not add up to {x.shape[axis]}")
    starts = itertools.accumulate(lengths, initial=0)
    return [narrow(x, axis, start, length) for start, length in zip(starts, lengths)]


def concat(parts: Sequence[Node], axis: int) -> Node:
    """A tree of pairs, so that fusion can cut it wherever the bindings run out."""
    axis = axis_of(parts[0], axis)
    parts = [part for part in ew.alike(*parts) if part.shape[axis] != 0] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    middle = len(parts) // 2
    a, b = concat(parts[:middle], axis), concat(parts[middle:], axis)
    mismatch = f"{list(a.shape)} and {list(b.shape)} cannot be joined on axis {axis}"
    require(a.rank, "==", b.rank, mismatch)
    for left, right in zip(replaced(a.shape, axis), replaced(b.shape, axis)):
        require(left, "==", right, mismatch)
    shape = replaced(a.shape, axis, a.shape[axis] + b.shape[axis])
    if can_fold(shape, a, b):
        return constant(np.concatenate([a.data, b.data], axis), a.dtype)
    return make(ops.Concat(axis), [a, b], shape, a.dtype)


def iota(length: Size) -> Node:
    """0, 1, 2 and so on."""
    if isinstance(length, Expr) or not can_fold([length]):
        return make(ops.Iota(), (), [length], INT32)
    return constant(np.arange(length), INT32)


def take(x: Node, indices: Node, axis: int) -> Node:
    """NumPy's `take`. A negative index counts from the end."""
    axis = axis_of(x, axis)
    if x.rank == 0 or (x.shape[axis] == 0 and indices.size != 0):
        raise ModelError(f"a tensor of shape {list(x.shape)} has nothing to index on axis {axis}")
    if is_numeric(indices) and indices.data.size and isinstance(size := x.shape[axis], int):
        if not -size <= indices.data.min() <= indices.data.max() < size:
            raise ModelError(f"an index is out of range for an axis of {size}")
        if can_fold(replaced(x.shape, axis, *indices.shape), x):
            return constant(x.data.take(indices.data, axis), x.dtype)
        if indices.size == 1:
            picked = narrow(x, axis, indices.data.item() % size, 1)
            return reshape(picked, replaced(x.shape, axis, *indices.shape))
    return make(ops.Take(axis), [x, indices], replaced(x.shape, axis, *indices.shape), x.dtype)


def pad(x: Node, amounts: Sequence[tuple[Size, Size]], fill: ew.Operand = 0) -> Node:
    """`amounts` is (before, after) for each axis. A negative amount crops."""
    x, fill = ew.alike(x, fill)
    fill = reshape(fill, ())
    shape = [size + before + after for size, (before, after) in zip(x.shape, amounts, strict=True)]
    for size in shape:
        require(0, "<=", size, f"padding crops more than all of {list(x.shape)}")
    if all(pair == (0, 0) for pair in amounts):
        return x
    fixed = _fixed([amount for pair in amounts for amount in pair])
    if can_fold(shape, x, fill) and fixed and min(fixed) >= 0:
        widths: NDArray[Any] = np.reshape(fixed, (-1, 2))
        return constant(np.pad(x.data, widths, constant_values=fill.data), x.dtype)
    return make(ops.Pad(tuple(amounts)), [x, fill], shape, x.dtype)


def pad_along(x: Node, axis: int, before: Size, after: Size, fill: ew.Operand = 0) -> Node:
    return pad(x, [(before, after) if a == axis else (0, 0) for a in range(x.rank)], fill)


def pad_from_edges(x: Node, amounts: Sequence[tuple[Size, Size]], mode: str) -> Node:
    """Pad with the tensor's own elements: "edge", "reflect" or "wrap". Cropping comes first."""
    for axis, (before, after) in enumerate(amounts):
        if (before, after) == (0, 0):
            continue
        front, back = (sizes.maximum(-amount, 0) for amount in (before, after))
        x = narrow(x, axis, front, x.shape[axis] - front - back)
        size, before, after = x.shape[axis], before + front, after + back
        at = iota(size + before + after) - before
        if mode == "edge":
            at = ew.clamp(at, 0, size - 1)
        else:
            period = size if mode == "wrap" else sizes.maximum(2 * size - 2, 1)
            at = at + period * before
            at = at - at / period * period
            if mode == "reflect":
                at = ew.minimum(at, period - at)
        x = take(x, at, axis)
    return x
