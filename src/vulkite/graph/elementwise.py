"""The elementwise primitives. Operands broadcast, and a number takes its neighbour's type."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from vulkite import sizes
from vulkite.errors import ModelError
from vulkite.graph import ops
from vulkite.graph.node import (
    BOOL,
    FLOAT16,
    INT32,
    DType,
    Node,
    can_fold,
    constant,
    is_numeric,
    is_uniform,
    make,
)
from vulkite.sizes import Expr

Operand: TypeAlias = Node | Expr | float


PRIMITIVES = {kind.name(): kind for kind in ops.Primitive.__subclasses__()}
_PREDICATES = {"less", "less_equal", "equal", "is_nan"}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}
# The same, for integers that depend on open dimensions.
_ON_SIZES: dict[str, Callable[..., Any]] = {
    **{op: PRIMITIVES[op].fold for op in ("add", "sub", "mul", "neg")},
    "div": np.frompyfunc(sizes.truncating_divide, 2, 1),
    "min": np.frompyfunc(sizes.minimum, 2, 1),
    "max": np.frompyfunc(sizes.maximum, 2, 1),
}


def _has_sign(x: Node) -> bool:
    """Whether each item keeps to one side of zero, whatever the open dimensions are."""
    return all(low >= 0 or high < 0 for low, high in map(sizes.bounds, x.data.astype(object).flat))


def alike(*operands: Operand) -> list[Node]:
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Node)}
    if len(dtypes) > 1:
        raise ModelError(f"its operands mix {' and '.join(sorted(map(str, dtypes)))}")
    dtype = dtypes.pop() if dtypes else None
    return [x if isinstance(x, Node) else constant(x, dtype) for x in operands]


def apply(op: str, *operands: Operand) -> Node:
    inputs = alike(*operands)
    shape = ops.broadcast(*(node.shape for node in inputs))
    dtype = BOOL if op in _PREDICATES else INT32 if op == "sort_key" else inputs[0].dtype
    folds = can_fold(shape, *inputs)
    if folds and all(map(is_numeric, inputs)):
        with np.errstate(all="ignore"):
            return constant(PRIMITIVES[op].fold(*(node.data for node in inputs)), dtype)
    if folds and dtype.kind == "i" and op in _ON_SIZES and (op != "div" or _has_sign(inputs[1])):
        return constant(_ON_SIZES[op](*(node.data.astype(object) for node in inputs)), dtype)
    if folds and op in _PREDICATES - {"is_nan"}:
        low, high = np.frompyfunc(sizes.bounds, 1, 2)(sub(*inputs).data.astype(object))
        low, high = np.sign(np.array([low, high], float))
        if (low == high).all():
            return constant(PRIMITIVES[op].fold(low, 0))
    if inputs[0].dtype == BOOL and op in ("less", "less_equal"):
        inputs = [cast(node, INT32) for node in inputs]
    if op in ("add", "mul") and inputs[0].is_constant:
        inputs.reverse()
    if op in _NEUTRAL and inputs[0].shape == shape and is_uniform(inputs[1], _NEUTRAL[op]):
        return inputs[0]
    return make(PRIMITIVES[op](), inputs, shape, dtype)


add, sub, mul, div, minimum, maximum, exp, less = (
    partial(apply, op) for op in ("add", "sub", "mul", "div", "min", "max", "exp", "less")
)


def clamp(x: Node, low: Operand | None, high: Operand | None) -> Node:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def where(condition: Node, if_true: Operand, if_false: Operand) -> Node:
    inputs = cast(condition, BOOL), *alike(if_true, if_false)
    shape = ops.broadcast(*(node.shape for node in inputs))
    if is_numeric(condition) and can_fold(shape, *inputs):
        return constant(np.where(*(node.data for node in inputs)), inputs[1].dtype)
    for value, branch in zip((True, False), inputs[1:]):
        if is_uniform(inputs[0], value) and branch.shape == shape:
            return branch
    return make(ops.Where(), inputs, shape, inputs[1].dtype)


def cast(x: Node, dtype: DType, rounds: bool = False) -> Node:
    if x.dtype == dtype:
        return x
    if is_numeric(x):
        with np.errstate(all="ignore"):
            return constant(
                x.data.astype(FLOAT16) if rounds and dtype == FLOAT16 else x.data, dtype
            )
    if x.is_constant and dtype.kind == "i":
        return constant(x.data, dtype)
    return make(ops.Cast(rounds), [x], x.shape, dtype)


def quantize(
    x: Node, scale: Node, zero_point: Node, dtype: DType, limits: tuple[int, int] | None = None
) -> Node:
    """`clamp(round(x / scale) + zero_point)`, with halves rounded to even."""
    low, high = limits or (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    inputs = x, scale, cast(zero_point, INT32)
    shape = ops.broadcast(*(node.shape for node in inputs))
    if can_fold(shape, *inputs) and all(map(is_numeric, inputs)):
        return constant(np.clip(np.round(x.data / scale.data) + zero_point.data, low, high), dtype)
    return make(ops.Quantize((low, high)), inputs, shape, dtype)


def dequantize(x: Node, scale: Node, zero_point: Node) -> Node:
    """`(x - zero_point) * scale`. Constants are left unfolded, for the int8 passes to find."""
    inputs = x, scale, cast(zero_point, INT32)
    return make(
        ops.Dequantize(), inputs, ops.broadcast(*(node.shape for node in inputs)), scale.dtype
    )
