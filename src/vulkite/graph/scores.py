"""Whether an output holds probabilities, from the bounds that its last ops put on it."""

import math
from collections.abc import Callable

import numpy as np

from vulkite import sizes
from vulkite.graph import ops
from vulkite.graph.node import Node, Op, in_order, is_numeric
from vulkite.program import Scores

Bounds = tuple[float, float]
_ANYTHING: Bounds = (-math.inf, math.inf)
_ROUNDING = 0.01
_KEEPING = ops.Move, ops.Copy, ops.Cast


def scores_of(output: Node) -> Scores:
    bounds: dict[Node, Bounds] = {}
    for node in in_order(
        [output], lambda node: () if isinstance(node.op, ops.Layer) else node.inputs
    ):
        rule = node.rule_in(_RULES)
        with np.errstate(all="ignore"):
            low, high = rule(node, *map(bounds.__getitem__, node.inputs)) if rule else _ANYTHING
        bounds[node] = (float(low), float(high)) if low <= high else _ANYTHING
    last = output
    while isinstance(last.op, _KEEPING):
        last = last.inputs[0]
    if isinstance(last.op, ops.Quantize) and _is_fraction(bounds[last.inputs[0]]):
        return Scores("probabilities", *bounds[last])
    if output.dtype.kind == "f" and _is_fraction(bounds[output]):
        return Scores("probabilities")
    if np.allclose(bounds[output], (0, 100), _ROUNDING):
        return Scores("probabilities", 0.0, 100.0)
    is_log_softmax = isinstance(last.op, ops.Normalize) and last.op.kind == "log_softmax"
    is_logarithm = is_log_softmax or isinstance(last.op, ops.Log)
    return Scores("log probabilities" if is_logarithm and bounds[last][1] <= 0 else "logits")


def _is_fraction(bounds: Bounds) -> bool:
    return bounds[0] > -_ROUNDING and bounds[1] < 1 + _ROUNDING


def _spanning(values: np.typing.ArrayLike) -> Bounds:
    return np.min(values), np.max(values)


def _constant(node: Node) -> Bounds:
    values = node.data if is_numeric(node) else [*map(sizes.evaluate, node.data.flat)]
    return _spanning(values) if node.data.size else _ANYTHING


def _add(node: Node, a: Bounds, b: Bounds) -> Bounds:
    return a[0] + b[0], a[1] + b[1]


def _subtract(node: Node, a: Bounds, b: Bounds) -> Bounds:
    return a[0] - b[1], a[1] - b[0]


def _multiply(node: Node, a: Bounds, b: Bounds) -> Bounds:
    return _spanning([x * y if x and y else 0 for x in a for y in b])


def _divide(node: Node, a: Bounds, b: Bounds) -> Bounds:
    part, total = node.inputs
    if a[0] >= 0 and isinstance(total.op, ops.Reduce) and total.inputs == (part,):
        # A softmax, spelled out.
        return (0, 1) if total.op.combine in ("add", "max") else _ANYTHING
    return _multiply(node, a, (1 / b[1], 1 / b[0])) if b[0] > 0 else _ANYTHING


def _reduce(node: Node, x: Bounds) -> Bounds:
    op = ops.Reduce.of(node)
    if op.combine == "add":  # A mean then divides by the same typical count.
        count = sizes.evaluate(op.terms(node))
        return _multiply(node, x, (count, count))
    return x if op.combine != "mul" or _is_fraction(x) else _ANYTHING


def _normalize(node: Node, x: Bounds) -> Bounds:
    return {"softmax": (0, 1), "log_softmax": (-math.inf, 0)}.get(
        ops.Normalize.of(node).kind, _ANYTHING
    )


def _quantize(node: Node, x: Bounds, scale: Bounds, zero: Bounds) -> Bounds:
    """Without its limits, so that the bounds of a probability stand for 0 and 1."""
    steps = _multiply(node, x, (1 / scale[1], 1 / scale[0])) if scale[0] > 0 else _ANYTHING
    return _add(node, steps, zero)


_RULES: dict[type[Op], Callable[..., Bounds]] = {
    **dict.fromkeys(_KEEPING, lambda node, x, *_: x),
    ops.Constant: _constant,
    ops.Concat: lambda node, a, b: _spanning([*a, *b]),
    ops.Where: lambda node, condition, a, b: _spanning([*a, *b]),
    ops.Add: _add,
    ops.Sub: _subtract,
    ops.Mul: _multiply,
    ops.Div: _divide,
    ops.Min: lambda node, a, b: np.minimum(a, b),
    ops.Max: lambda node, a, b: np.maximum(a, b),
    ops.Exp: lambda node, x: np.exp(x),
    ops.Log: lambda node, x: np.log(x),
    ops.Sqrt: lambda node, x: np.sqrt(x),
    ops.Reduce: _reduce,
    ops.Normalize: _normalize,
    ops.Quantize: _quantize,
    ops.Dequantize: lambda node, x, scale, zero: _multiply(node, _subtract(node, x, zero), scale),
}
