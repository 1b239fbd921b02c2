"""Turning a float layer between dequantized operands into an integer one.

Kernels multiply raw 8-bit values by signed 8-bit weights. Zero points and scales become ordinary
elementwise ops after the layer, which fusion then moves into its epilogue.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from vulkite.graph import elementwise as ew
from vulkite.graph import ops, reductions, views, windows
from vulkite.graph.node import (
    INT8,
    INT16,
    INT32,
    UINT8,
    DType,
    Graph,
    Node,
    compact,
    constant,
    is_numeric,
    is_uniform,
    source,
)
from vulkite.graph.passes.tastes import Tastes


def use_integer_layers(graph: Graph, tastes: Tastes) -> Graph:
    """Also moves every 8-bit activation into the type that the target prefers."""
    activations = tastes.activations

    @cache
    def recode(x: Node, dtype: DType) -> Node:
        return _recode(x, dtype, recode)

    def rule(node: Node, original: Node) -> Node | None:
        if isinstance(node.op, ops.Dequantize) and node.inputs[0].dtype.itemsize == 1:
            x, scale, zero_point = node.inputs
            if not x.is_constant and x.dtype != activations:
                return ew.dequantize(
                    recode(x, activations), scale, zero_point + _offset(activations)
                )
        if isinstance(node.op, ops.ExactSums) and _has_exact_sums(node):
            return views.reshape(_before_reshape(node.inputs[0]).inputs[0], node.shape)
        if not isinstance(node.op, ops.Conv | ops.Matmul) or not (
            found := _integer_layer(node, recode)
        ):
            return None
        total, scale = found
        return ew.cast(total, node.dtype) * scale

    return graph.rewrite(rule)


def _before_reshape(x: Node) -> Node:
    return x.inputs[0] if isinstance(x.op, ops.Reshape) else x


def _has_exact_sums(cast: Node) -> bool:
    """Whether the layer before `cast` has become an integer one."""
    inner = _before_reshape(cast.inputs[0])
    return isinstance(inner.op, ops.Cast) and inner.inputs[0].dtype == INT32


def _integer_layer(layer: Node, recode: Callable[[Node, DType], Node]) -> tuple[Node, Node] | None:
    """The layer's sums and their scale. With float activations, only the weights are 8-bit."""
    x, weight = layer.inputs[:2]
    summed = (1, 2, 3) if isinstance(layer.op, ops.Conv) else (-2,)
    if not isinstance(weight.op, ops.Dequantize) or not _uniform_along(weight, summed):
        return None
    w, w_scale, w_zero = weight.inputs
    if is_numeric(w) and is_numeric(w_zero):
        if not (fitted := _fit_int8(w, w_zero, summed)):
            return None
        w, w_zero = fitted
    elif w.dtype == UINT8:
        w, w_zero = recode(w, INT8), w_zero + _offset(INT8)
    x_scale, x_zero = constant(1, layer.dtype), constant(0, INT32)
    across = range(4) if isinstance(layer.op, ops.Conv) else (-1,)
    if (
        isinstance(x.op, ops.Dequantize)
        and x.inputs[0].dtype.itemsize == 1
        and _uniform_along(x, across)
    ):
        x, x_scale, x_zero = x.inputs
    if w.dtype != INT8 or (x.dtype.kind == "f" and not w.is_constant):
        return None
    scale = ew.cast(x_scale, layer.dtype) * ew.cast(_per_output(layer, w_scale), layer.dtype)
    return _centred_product(layer, x, x_zero, w, w_zero), scale


def _recode(x: Node, dtype: DType, again: Callable[[Node, DType], Node]) -> Node:
    """`x` moved by 128 into the other 8-bit type: at its source, if that costs nothing."""
    if isinstance(x.op, ops.Move) or (isinstance(x.op, ops.Pool) and x.op.combine == "max"):
        return replace(x, inputs=(again(x.inputs[0], dtype), *x.inputs[1:]), dtype=dtype)
    if not isinstance(x.op, ops.Quantize):
        return ew.cast(ew.cast(x, INT16) + _offset(dtype), dtype)
    value, scale, zero_point = x.inputs
    low, high = (limit + _offset(dtype) for limit in x.op.limits)
    with source(x.name):
        return ew.quantize(value, scale, zero_point + _offset(dtype), dtype, (low, high))


def _centred_product(layer: Node, x: Node, x_zero: Node, w: Node, w_zero: Node) -> Node:
    """Σ(x - x_zero)(w - w_zero) = Σxw - x_zero Σw - w_zero Σ(x - x_zero)."""
    is_conv = isinstance(layer.op, ops.Conv)

    def centred_product(w: Node, used: Node | None = None) -> Node:
        if is_conv:
            fill = ew.cast(views.reshape(x_zero, ()), x.dtype)
            total = windows.conv(
                x, w, ops.Conv.of(layer).windows, ops.Conv.of(layer).groups, fill, used
            )
        else:
            total = reductions.matmul(x, w)
        if is_uniform(x_zero, 0):
            return total
        sums = reductions.reduce(ew.cast(w, INT32), "add", (1, 2, 3) if is_conv else (-2,))
        return total - x_zero * _per_output(layer, sums)

    total = centred_product(w, layer.inputs[3] if is_conv else None)
    if is_uniform(w_zero, 0):
        return total
    shape = (ops.Conv.of(layer).groups, *w.shape[1:]) if is_conv else (w.shape[-2], 1)
    sums = centred_product(views.expand(constant(1, INT8), shape))
    if is_conv and ops.Conv.of(layer).groups > 1:
        group = views.iota(w.shape[0]) / (w.shape[0] // ops.Conv.of(layer).groups)
        sums = views.take(sums, group, 1)
    return total - sums * ew.cast(_per_output(layer, w_zero), total.dtype)


def _per_output(layer: Node, of_weights: Node) -> Node:
    return views.reshape(of_weights, (-1, 1, 1)) if isinstance(layer.op, ops.Conv) else of_weights


def _uniform_along(dequantize: Node, axes: range | tuple[int, ...]) -> bool:
    shapes = [(1,) * (dequantize.rank - each.rank) + each.shape for each in dequantize.inputs[1:]]
    whole = dequantize.inputs[0].shape == dequantize.shape
    return whole and all(shape[axis] == 1 for shape in shapes for axis in axes)


def _fit_int8(w: Node, zero_point: Node, summed: tuple[int, ...]) -> tuple[Node, Node] | None:
    """The same weights as int8, with a zero point of 0 wherever they fit without one."""
    if w.dtype == INT8 and is_uniform(zero_point, 0):
        return w, zero_point
    centred = w.data.astype(np.int32) - zero_point.data
    low, high = centred.min(summed, keepdims=True), centred.max(summed, keepdims=True)
    if (high - low > 255).any():
        return None
    shift = np.clip(0, -128 - low, 127 - high)
    return constant(centred + shift, INT8), constant(compact(shift), INT32)


def _offset(dtype: DType) -> int:
    return 128 if dtype == UINT8 else -128
