"""A rough size for each node's values, given that a network keeps its activations near 1."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from vulkite import sizes
from vulkite.graph.node import UINT8, Node, compact, is_numeric
from vulkite.graph.views import MOVES
from vulkite.sizes import Size

LAYERS = ("conv", "matmul", "attention", "squeeze")
_LARGE_DIMENSIONS: dict[str, int] = defaultdict(lambda: 4096)
_TYPICAL_BYTE = 64
_KEEPING = {*MOVES, "neg", "abs", "copy", "cast", "floor", "ceil", "round"}
_CHOOSING = {"min", "max", "where", "pad"}


def sourceless(nodes: Iterable[Node]) -> set[Node]:
    """Those of these ordered nodes that depend on no input's values."""
    found: set[Node] = set()
    for node in nodes:
        if node.op != "input" and found.issuperset(node.inputs):
            found.add(node)
    return found


def magnitudes(nodes: list[Node], of_learned: Callable[[Node], float]) -> dict[Node, float]:
    """`of_learned` gives that of a layer which has weights."""
    found: dict[Node, float] = {}
    fixed = sourceless(nodes)
    for node in nodes:
        operands = node.inputs[1:] if node.op == "where" else node.inputs
        if node.op in _CHOOSING and node not in fixed:  # A bound or a mask's value is not typical.
            operands = tuple(x for x in operands if x not in fixed) or operands
        if is_learned(node, fixed):
            found[node] = of_learned(node)
        else:
            found[node] = min(_estimate(node, [found[x] for x in operands]), 1e30)
    return found


def is_learned(node: Node, fixed: set[Node]) -> bool:
    if node.op == "matmul":  # Unless it averages a table, as a soft argmax does.
        return any(x in fixed for x in node.inputs) and not is_softmax(node.inputs[0])
    return node.op in ("conv", "squeeze")


def is_softmax(x: Node) -> bool:
    while x.op in (*MOVES, "copy", "cast"):
        x = x.inputs[0]
    return x.op == "normalize" and x["kind"] == "softmax"


def gain(layer: Node) -> float:
    """The largest norm of one output's weights."""
    x, weight = layer.inputs[:2]
    if not is_numeric(weight) or not weight.data.size or layer.op == "squeeze":
        return 1.0
    data = weight.data.astype(np.float32, copy=False)
    squares = np.einsum("oihw,oihw->o" if layer.op == "conv" else "...ko,...ko->...o", data, data)
    return math.sqrt(np.nan_to_num(squares).max()) * (1 if x.dtype.kind == "f" else _TYPICAL_BYTE)


def _count(size: Size) -> int:
    return sizes.evaluate(size, _LARGE_DIMENSIONS)


def _estimate(node: Node, operands: list[float]) -> float:
    op = node.op
    if op in ("constant", "iota", "input"):
        return _of_leaf(node)
    if op in _KEEPING:
        return operands[0]
    if op in _CHOOSING or op in ("add", "sub", "concat"):
        return max(operands)
    if op in ("mul", "div", "sqrt"):
        a, b = operands[0], operands[-1]
        return a * b if op == "mul" else math.sqrt(a) if op == "sqrt" else a / (b or 1)
    if op in ("reduce", "scan", "pool"):
        return operands[0] * (_terms(node) if node["combine"] == "add" else 1)
    if op == "normalize" and node["kind"] == "softmax":
        return 1 / max(_terms(node), 1)
    if op == "matmul":  # At worst, as in linear attention, all its terms have one sign.
        return operands[0] * operands[1] * _count(node.inputs[0].shape[-1])
    return operands[2] if op == "attention" else 1.0


def _of_leaf(node: Node) -> float:
    if node.op == "iota":
        return _count(node.size)
    if node.op == "input":
        return 255 if node.dtype == UINT8 else 1
    if not is_numeric(node):
        return max(abs(_count(item)) for item in node.data.flat)
    data = node.data if all(node.data.strides) else compact(node.data)
    ends = [float(end) for end in (data.min(initial=0), data.max(initial=0))]
    return max((abs(end) for end in ends if math.isfinite(end)), default=0)


def _terms(node: Node) -> int:
    if node.op == "pool":
        return math.prod(window.size for window in node["windows"])
    axes = [node["axis"]] if node.op == "scan" else node["axes"]
    return _count(sizes.product(node.inputs[0].shape[axis] for axis in axes))
