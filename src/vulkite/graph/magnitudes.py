"""A rough size for each node's values, given that a network keeps its activations near 1."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from vulkite.graph import ops
from vulkite.graph.node import UINT8, Node, compact, is_numeric

_TYPICAL_BYTE = 64
_KEEPING = ops.Move, ops.Neg, ops.Abs, ops.Copy, ops.Cast, ops.Floor, ops.Ceil, ops.Round
_CHOOSING = ops.Min, ops.Max, ops.Where, ops.Pad


def sourceless(nodes: Iterable[Node]) -> set[Node]:
    """Those of these ordered nodes that depend on no input's values."""
    found: set[Node] = set()
    for node in nodes:
        if not isinstance(node.op, ops.Input) and found.issuperset(node.inputs):
            found.add(node)
    return found


def magnitudes(nodes: list[Node], of_learned: Callable[[Node], float]) -> dict[Node, float]:
    """`of_learned` gives that of a layer which has weights."""
    found: dict[Node, float] = {}
    fixed = sourceless(nodes)
    for node in nodes:
        operands = node.inputs[1:] if isinstance(node.op, ops.Where) else node.inputs
        if isinstance(node.op, _CHOOSING) and node not in fixed:
            # A bound or a mask's value is not typical.
            operands = tuple(x for x in operands if x not in fixed) or operands
        if is_learned(node, fixed):
            found[node] = of_learned(node)
        else:
            found[node] = min(_estimate(node, [found[x] for x in operands]), 1e30)
    return found


def is_learned(node: Node, fixed: set[Node]) -> bool:
    if isinstance(node.op, ops.Matmul):  # Unless it averages a table, as a soft argmax does.
        return any(x in fixed for x in node.inputs) and not is_softmax(node.inputs[0])
    return isinstance(node.op, ops.Conv | ops.PooledProduct)


def is_softmax(x: Node) -> bool:
    while isinstance(x.op, ops.Move | ops.Copy | ops.Cast):
        x = x.inputs[0]
    return isinstance(x.op, ops.Normalize) and x.op.kind == "softmax"


def gain(layer: Node) -> float:
    """The largest norm of one output's weights."""
    x, weight = layer.inputs[:2]
    if not is_numeric(weight) or not weight.data.size or isinstance(layer.op, ops.PooledProduct):
        return 1.0
    data = weight.data.astype(np.float32, copy=False)
    squares = np.einsum(
        "oihw,oihw->o" if isinstance(layer.op, ops.Conv) else "...ko,...ko->...o", data, data
    )
    return math.sqrt(np.nan_to_num(squares).max()) * (1 if x.dtype.kind == "f" else _TYPICAL_BYTE)


def _estimate(node: Node, operands: list[float]) -> float:
    op = node.op
    if isinstance(op, ops.Anchor):
        return op.magnitude(node, operands)
    if not node.inputs:
        return _of_leaf(node)
    if isinstance(op, _KEEPING):
        return operands[0]
    if isinstance(op, (*_CHOOSING, ops.Add, ops.Sub, ops.Concat)):
        return max(operands)
    if isinstance(op, ops.Mul):
        return operands[0] * operands[1]
    if isinstance(op, ops.Div):
        return operands[0] / (operands[1] or 1)
    return math.sqrt(operands[0]) if isinstance(op, ops.Sqrt) else 1.0


def _of_leaf(node: Node) -> float:
    if isinstance(node.op, ops.Iota):
        return ops.when_large(node.size)
    if isinstance(node.op, ops.Input):
        return 255 if node.dtype == UINT8 else 1
    if not is_numeric(node):
        return max(abs(ops.when_large(item)) for item in node.data.flat)
    data = node.data if all(node.data.strides) else compact(node.data)
    ends = [float(end) for end in (data.min(initial=0), data.max(initial=0))]
    return max((abs(end) for end in ends if math.isfinite(end)), default=0)
