"""Layers that both frameworks have, beyond the elementwise ones."""

import math
from collections.abc import Sequence

import numpy as np

from vulkite import sizes
from vulkite.errors import ModelError, UnsupportedError
from vulkite.graph import elementwise as ew
from vulkite.graph import indexing, ops, reductions, views
from vulkite.graph.node import (
    BOOL,
    FLOAT32,
    INT32,
    DType,
    Node,
    can_fold,
    constant,
    is_numeric,
    is_uniform,
    make,
    require,
)
from vulkite.sizes import Size


def scale_and_shift(x: Node, scale: Node | None, shift: Node | None, axis: int | None = 1) -> Node:
    """By vectors along `axis`, or by tensors that broadcast if it is None."""
    for op, operand in (("mul", scale), ("add", shift)):
        if operand is not None:
            shaped = operand if axis is None else views.along(operand, axis, x.rank)
            y = ew.apply(op, x, ew.cast(shaped, x.dtype))
            mismatch = f"{list(operand.shape)} does not fit {list(x.shape)}"
            require(y.rank, "==", x.rank, mismatch)
            require(y.size, "==", x.size, mismatch)
            x = y
    return x


def batch_norm(
    x: Node, scale: Node | None, shift: Node | None, mean: Node, variance: Node, epsilon: float
) -> Node:
    if x.rank < 2:  # Without a channel axis, there is one channel.
        column = views.reshape(x, [x.size, 1])
        return views.reshape(batch_norm(column, scale, shift, mean, variance, epsilon), x.shape)
    factor = scale_and_shift(1 / ew.apply("sqrt", variance + epsilon), scale, None, None)
    return scale_and_shift(x, factor, scale_and_shift(-mean * factor, None, shift, None))


def group_norm(x: Node, groups: Size, epsilon: float) -> Node:
    if groups == x.shape[1]:
        return reductions.normalize(x, "standard", range(2, x.rank), epsilon)
    grouped = views.reshape(x, [x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])
    normal = reductions.normalize(grouped, "standard", range(2, grouped.rank), epsilon)
    return views.reshape(normal, x.shape)


def mean_and_inverse_deviation(x: Node, axes: Sequence[int], epsilon: float) -> tuple[Node, Node]:
    mean = reductions.mean(x, axes)
    return mean, 1 / ew.apply("sqrt", reductions.mean((x - mean) * (x - mean), axes) + epsilon)


def reduce(x: Node, combine: str, axes: Sequence[int], keep: bool) -> Node:
    """As `reductions.reduce`, for booleans and for sums that overflow their type too."""
    widens = x.dtype == BOOL or (indexing.is_narrow(x) and combine in ("add", "mul"))
    total = reductions.reduce(ew.cast(x, INT32) if widens else x, combine, axes, keep)
    return total > 0 if x.dtype == BOOL else ew.cast(total, x.dtype)


def matmul(a: Node, b: Node) -> Node:
    """As `reductions.matmul`, with the type of the operands."""
    wide = (ew.cast(x, INT32) if x.dtype.name in ("bool", "int16", "uint16") else x for x in (a, b))
    return ew.cast(reductions.matmul(*wide), a.dtype)


def depth_to_space(x: Node, block: int, blocks_first: bool = False) -> Node:
    *batch, channels, height, width = x.shape
    depth = channels // block**2
    parts = [block, block, depth] if blocks_first else [depth, block, block]
    order = [0, 3, 4, 1, 5, 2] if blocks_first else [0, 1, 4, 2, 5, 3]
    moved = views.transpose(views.reshape(x, [sizes.product(batch), *parts, height, width]), order)
    return views.reshape(moved, [*batch, depth, height * block, width * block])


def space_to_depth(x: Node, block: int, blocks_first: bool = False) -> Node:
    *batch, channels, height, width = x.shape
    rows, columns = height // block, width // block
    parts = views.reshape(x, [sizes.product(batch), channels, rows, block, columns, block])
    moved = views.transpose(parts, [0, 3, 5, 1, 2, 4] if blocks_first else [0, 1, 3, 5, 2, 4])
    return views.reshape(moved, [*batch, channels * block**2, rows, columns])


def tile(x: Node, repeats: Sequence[Size]) -> Node:
    shape = (1,) * (len(repeats) - x.rank) + x.shape
    pairs = views.reshape(x, [size for length in shape for size in (1, length)])
    tiled = views.expand(pairs, [size for pair in zip(repeats, shape) for size in pair])
    return views.reshape(tiled, [count * length for count, length in zip(repeats, shape)])


def arange(start: Size | float, stop: Size | float, step: Size | float, dtype: DType) -> Node:
    if (
        isinstance(start, sizes.Expr)
        or isinstance(stop, sizes.Expr)
        or isinstance(step, sizes.Expr)
    ):
        if isinstance(start, float) or isinstance(stop, float) or not isinstance(step, int):
            raise UnsupportedError("a range over an open dimension needs whole numbers")
        count = sizes.ceil_div(stop - start if step > 0 else start - stop, abs(step))
        return ew.cast(views.iota(sizes.maximum(count, 0)) * step + start, dtype)
    if step == 0:
        raise ModelError("a range's step cannot be 0")
    if can_fold([count := max(math.ceil((stop - start) / step), 0)]):
        return constant(start + step * np.arange(count), dtype)
    return ew.cast(views.iota(count), dtype) * step + start


def mask_as_bias(mask: Node, dtype: DType) -> Node:
    if mask.dtype != BOOL:
        return ew.cast(mask, dtype)
    return ew.where(mask, constant(0, dtype), -math.inf)


def causal_mask(queries: Size, keys: Size, past: Size = 0) -> Node:
    return indexing.positions((1, keys), 1) <= indexing.positions((queries, 1), 0) + past


def repeat_heads(x: Node, heads: Size) -> Node:
    """Give each query head its group's keys or values."""
    *batch, own, length, depth = x.shape
    repeated = views.expand(views.unsqueeze(x, [-3]), [*batch, own, heads // own, length, depth])
    return views.reshape(repeated, [*batch, heads, length, depth])


def exact_sums(layer: Node) -> Node:
    """The integer result of a layer between unscaled operands, which the int8 passes keep exact."""
    return make(ops.ExactSums(rounds=False), [layer], layer.shape, INT32)


def check_scale(scale: Node) -> None:
    if is_numeric(scale) and not (np.isfinite(scale.data) & (scale.data > 0)).all():
        raise ModelError("every scale must be positive and finite")


def quantization_parameters(
    x: Node, scale: Node, zero_point: Node | None, axis: int, stored: DType
) -> tuple[Node, Node]:
    """A checked scale and zero point, shaped to broadcast over `x`."""
    zero_point = zero_point or constant(0, INT32)
    if stored.kind not in "iu" or stored.itemsize > 4:
        raise UnsupportedError(f"quantized type {stored} is unsupported; int8 and uint8 run")
    check_scale(scale)
    limits = np.iinfo(stored)
    if (
        is_numeric(zero_point)
        and ((zero_point.data < limits.min) | (zero_point.data > limits.max)).any()
    ):
        raise ModelError(f"a zero point does not fit {stored}")

    def shaped(parameter: Node, what: str) -> Node:
        if parameter.size == 1:
            return views.reshape(parameter, ())
        if parameter.rank > 1:
            raise UnsupportedError(
                "grouped scales are unsupported; quantize per tensor or per channel"
            )
        at = views.axis_of(x, axis)
        if parameter.size != x.shape[at]:
            raise ModelError(f"{parameter.size} {what}s do not fit axis {axis} of {list(x.shape)}")
        return views.along(parameter, at, x.rank)

    zero_point = constant(0, INT32) if is_uniform(zero_point, 0) else zero_point
    scale = scale if scale.dtype.itemsize <= 4 else ew.cast(scale, FLOAT32)
    return shaped(scale, "scale"), shaped(zero_point, "zero point")


def dynamic_range(x: Node, axes: Sequence[int]) -> tuple[Node, Node]:
    """The lowest and highest values along `axes`, widened to include zero."""
    return ew.minimum(reductions.reduce(x, "min", axes), 0), ew.maximum(
        reductions.reduce(x, "max", axes), 0
    )


def log_sum_exp(x: Node, axes: Sequence[int]) -> Node:
    highest = ew.clamp(reductions.reduce(x, "max", axes), -3e38, 3e38)
    return ew.apply("log", reductions.reduce(ew.exp(x - highest), "add", axes)) + highest
