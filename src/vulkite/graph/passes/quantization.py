"""Passes that keep quantized values in 8 bits for as long as they can."""

from dataclasses import replace
from typing import Any

import numpy as np

from vulkite import sizes
from vulkite.graph import elementwise as ew
from vulkite.graph import ops, views
from vulkite.graph.node import (
    INT32,
    Graph,
    Node,
    compact,
    constant,
    is_numeric,
    is_uniform,
)
from vulkite.graph.passes.tastes import Tastes

_SMALL = 1 << 16
_LARGEST_FOLDED_STEPS = 2048  # Beyond it, cancelling in fp32 would misround one value in 5,000.


def delay_dequantize(graph: Graph, tastes: Tastes) -> Graph:
    """Move and max-pool the integers rather than the floats, and drop needless requantizing."""

    def rule(node: Node, original: Node) -> Node | None:
        if not node.inputs or not isinstance((before := node.inputs[0]).op, ops.Dequantize):
            return None
        x, scale, zero_point = before.inputs
        if isinstance(node.op, ops.Quantize):
            return x if _undoes(node, before) else None
        is_max_pool = (
            isinstance(node.op, ops.Pool) and node.op.combine == "max" and is_numeric(scale)
        )
        if all(map(is_numeric, before.inputs)) and (weights := _moved_weights(node, before)):
            return weights
        if (isinstance(node.op, ops.Move) or is_max_pool) and scale.size == zero_point.size == 1:
            moved = replace(node, inputs=(x, *node.inputs[1:]), dtype=x.dtype)
            return ew.dequantize(moved, views.reshape(scale, ()), views.reshape(zero_point, ()))
        if isinstance(node.op, ops.Reshape) and _keeps_rows(node, before):
            rows = *node.shape[:-1], 1
            scale, zero_point = (
                views.reshape(views.expand(each, (*x.shape[:-1], 1)), rows)
                for each in (scale, zero_point)
            )
            return ew.dequantize(views.reshape(x, node.shape), scale, zero_point)
        return None

    return graph.rewrite(rule)


def _keeps_rows(reshape: Node, dequantize: Node) -> bool:
    per_row = all(each.shape[-1:] in ((), (1,)) for each in dequantize.inputs[1:])
    return per_row and reshape.shape[-1:] == dequantize.shape[-1:]


def _undoes(quantize: Node, dequantize: Node) -> bool:
    x = dequantize.inputs[0]
    if x.dtype != quantize.dtype:
        return False
    low, high = (
        x.op.limits
        if isinstance(x.op, ops.Quantize)
        else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    )
    same = all(
        is_numeric(a) and is_numeric(b) and bool((a.data == b.data).all())
        for a, b in zip(quantize.inputs[1:], dequantize.inputs[1:])
    )
    return (
        same
        and ops.Quantize.of(quantize).limits[0] <= low
        and high <= ops.Quantize.of(quantize).limits[1]
    )


def _moved_weights(move: Node, dequantize: Node) -> Node | None:
    """Rearrange quantized constants, and their scales with them."""
    x, scale, zero_point = dequantize.inputs

    def moved(tensor: Node, is_scale: bool) -> Node | None:
        tensor = views.expand(tensor, dequantize.shape)
        if isinstance(move.op, ops.Reshape):
            return views.reshape(tensor, move.shape)
        if isinstance(move.op, ops.Transpose):
            return views.transpose(tensor, move.op.order)
        if isinstance(move.op, ops.Narrow):
            length = move.shape[move.op.axis]
            return views.narrow(tensor, move.op.axis, move.op.start, length, move.op.step)
        if isinstance(move.op, ops.Pad) and is_uniform(move.inputs[1], 0):
            amounts = move.op.amounts
            if tensor.size == 0 or not all(sizes.surely_at_most(0, n) for p in amounts for n in p):
                return None
            return (
                views.pad_from_edges(tensor, amounts, "edge")
                if is_scale
                else views.pad(tensor, amounts)
            )
        return None

    if not isinstance(move.op, ops.Reshape | ops.Transpose | ops.Narrow | ops.Pad):
        return None
    # Centred on zero, the values can be padded with zeros.
    values = moved(ew.cast(x, INT32) - zero_point, is_scale=False)
    scales = moved(scale, is_scale=True)
    if not (values and scales and is_numeric(values) and is_numeric(scales)):
        return None
    return ew.dequantize(values, constant(compact(scales.data), scale.dtype), constant(0))


def shorten_requantizing(graph: Graph, tastes: Tastes) -> Graph:
    """Leave one multiply-add between an integer layer and its rounding."""

    def rule(node: Node, original: Node) -> Node | None:
        if not isinstance(node.op, ops.Quantize) or not all(
            is_numeric(x) and x.size == 1 for x in node.inputs[1:]
        ):
            return None
        x, scale, zero_point = node.inputs
        low, high = node.op.limits
        # Quantizing keeps order, so a ReLU or a clip before it only narrows its range.
        while (
            isinstance(x.op, ops.Max | ops.Min)
            and is_numeric(bound := x.inputs[1])
            and bound.rank == 0
        ):
            level = ew.quantize(bound, scale, zero_point, node.dtype, (low, high)).data.item()
            low, high = (level, high) if isinstance(x.op, ops.Max) else (low, level)
            x = x.inputs[0]
        if steps := _in_steps(x, scale.data.item()):
            x, scale = steps, constant(1, scale.dtype)
        return ew.quantize(x, scale, zero_point, node.dtype, (low, high))

    return graph.rewrite(rule)


def _in_steps(x: Node, step: float) -> Node | None:
    """`x / step` as `sums * factor + offset`, if `x` is `(sums - correction) * scale + bias`."""

    def split(x: Node, op: type[ops.Primitive], neutral: int) -> tuple[Node, Any]:
        if isinstance(x.op, op) and is_numeric(x.inputs[1]):
            return x.inputs[0], x.inputs[1].data.astype(np.float64)
        return x, neutral

    x, bias = split(x, ops.Add, 0)
    x, scale = split(x, ops.Mul, 1)
    if not isinstance(x.op, ops.Cast) or x.inputs[0].dtype != INT32:
        return None
    sums, correction = split(x.inputs[0], ops.Sub, 0)
    factor = np.asarray(scale / step)
    if np.abs(correction * factor).max() > _LARGEST_FOLDED_STEPS:
        sums, correction = x.inputs[0], 0
    offset = constant(bias / step - correction * factor, x.dtype)
    return ew.cast(sums, x.dtype) * constant(factor, x.dtype) + offset


def fold_small_constants(graph: Graph, tastes: Tastes) -> Graph:
    """Dequantize biases and the like now. Large tables stay 8-bit on the device."""

    def rule(node: Node, original: Node) -> Node | None:
        if not isinstance(node.op, ops.Dequantize) or not all(map(is_numeric, node.inputs)):
            return None
        x, scale, zero_point = (operand.data for operand in node.inputs)
        if x.size > _SMALL and x.itemsize == 1:
            return None
        return constant((x.astype(np.int64) - zero_point) * scale, node.dtype)

    return graph.rewrite(rule)
