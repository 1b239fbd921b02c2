"""Ops that sum or search along whole axes."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from vulkite import sizes
from vulkite.errors import ModelError
from vulkite.graph import elementwise as ew
from vulkite.graph import ops, views
from vulkite.graph.node import INT32, DType, Node, constant, is_numeric, make_anchor, require


def ufunc(combine: str) -> np.ufunc:
    return cast(np.ufunc, ew.PRIMITIVES[combine].fold)


def neutral(combine: str, dtype: DType) -> float:
    """The value that `combine` ignores."""
    if combine in ("add", "mul"):
        return int(combine == "mul")
    if dtype.kind == "f":
        return -math.inf if combine == "max" else math.inf
    return int(np.iinfo(dtype).min if combine == "max" else np.iinfo(dtype).max)


def reduce(x: Node, combine: str, axes: Sequence[int], keep: bool = True) -> Node:
    """Combine along `axes` with the primitive "add", "mul", "max" or "min"."""
    axes = sorted({views.axis_of(x, axis) for axis in axes} if x.rank else ())
    long = tuple(axis for axis in axes if x.shape[axis] != 1)
    if is_numeric(x) and x.size != 0:
        x = constant(ufunc(combine).reduce(x.data, long, keepdims=True), x.dtype)
    elif long:
        x = make_anchor(ops.Reduce(long, combine), [x], x.dtype)
    return x if keep else views.squeeze(x, axes)


def mean(x: Node, axes: Sequence[int], keep: bool = True) -> Node:
    count = sizes.product(x.shape[views.axis_of(x, axis)] for axis in axes if x.rank)
    return reduce(x, "add", axes, keep) / ew.cast(constant(count), x.dtype)


def normalize(x: Node, kind: str, axes: Sequence[int], epsilon: float = 0.0) -> Node:
    """Along `axes`: "softmax", "log_softmax", "standard" (as in layer norm) or "rms"."""
    if x.rank == 0:
        return views.reshape(normalize(views.reshape(x, [1]), kind, [0], epsilon), [])
    along = tuple(sorted({views.axis_of(x, axis) for axis in axes}))
    return make_anchor(ops.Normalize(along, kind, epsilon), [x], x.dtype)


def matmul(a: Node, b: Node) -> Node:
    """NumPy's `matmul`. 8-bit integers sum in 32 bits."""
    if 0 in (a.rank, b.rank):
        raise ModelError("a matrix product needs operands with at least one axis")
    if a.rank == 1:
        return views.squeeze(matmul(views.unsqueeze(a, [0]), b), [-2 if b.rank > 1 else -1])
    if b.rank == 1:
        return views.squeeze(matmul(a, views.unsqueeze(b, [1])), [-1])
    mismatch = f"{list(a.shape)} and {list(b.shape)} cannot be multiplied"
    require(a.shape[-1], "==", b.shape[-2], mismatch)
    if a.dtype.kind != "f" and max(a.dtype.itemsize, b.dtype.itemsize) > 1:
        products = views.unsqueeze(a, [-1]) * views.unsqueeze(b, [-3])
        return reduce(products, "add", [-2], keep=False)
    return make_anchor(ops.Matmul(), [a, b], a.dtype if a.dtype.kind == "f" else INT32)
