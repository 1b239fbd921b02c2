"""The values that an integer or boolean node can take, by interval arithmetic."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from vulkite import sizes
from vulkite.graph import ops
from vulkite.graph.node import BOOL, DType, Node, Op, in_order, is_numeric
from vulkite.sizes import Size, surely_at_most


class Range(NamedTuple):
    """Both ends are included."""

    low: Size
    high: Size

    def within(self, other: "Range") -> bool:
        return surely_at_most(other.low, self.low) and surely_at_most(self.high, other.high)


def known_within(x: Node, low: Size, high: Size) -> Node:
    """`x`, with a range that the caller has proved and that intervals alone would not."""
    if not isinstance(x.op, ops.Elementwise):
        return x
    return replace(x, proved_range=(low, high))


def range_of(x: Node) -> Range:
    def operands(node: Node) -> list[Node]:
        followed = node.rule_in(_RULES) and not node.proved_range
        return [each for each in node.inputs if followed and each.dtype.kind != "f"]

    ranges: dict[Node, Range] = {}
    for node in in_order([x], operands):
        whole, rule = _of_type(node.dtype), node.rule_in(_RULES)
        found = Range(*node.proved_range) if node.proved_range else None
        if not found and rule and all(each in ranges for each in node.inputs):
            found = rule(node, *(ranges[each] for each in node.inputs))
        # Open sizes are checked to fit 32 bits, but what is made of them might wrap around.
        is_size = isinstance(node.op, ops.Constant | ops.Iota) or node.proved_range
        ranges[node] = found if found and (is_size or found.within(whole)) else whole
    return ranges[x]


def _of_type(dtype: DType) -> Range:
    if dtype == BOOL:
        return Range(0, 1)
    return Range(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _spanning(*ends: Size) -> Range:
    return Range(reduce(sizes.minimum, ends), reduce(sizes.maximum, ends))


def _either(a: Range, b: Range) -> Range:
    return Range(sizes.minimum(a.low, b.low), sizes.maximum(a.high, b.high))


def _constant(node: Node) -> Range:
    if is_numeric(node) and node.data.size:
        return Range(int(node.data.min()), int(node.data.max()))
    return _spanning(*set(node.data.flat) or [0])


def _product(node: Node, a: Range, b: Range) -> Range:
    if surely_at_most(0, a.low) and surely_at_most(0, b.low):
        return Range(a.low * b.low, a.high * b.high)
    return _spanning(*(x * y for x in a for y in b))


def _quotient(node: Node, a: Range, b: Range) -> Range | None:
    if not surely_at_most(1, b.low):
        return None
    if surely_at_most(0, a.low):
        return Range(a.low // b.high, a.high // b.low)
    return _spanning(*(sizes.truncating_divide(x, y) for x in a for y in b))


def _less(a: Range, b: Range, margin: int) -> Range:
    always = surely_at_most(a.high + margin, b.low)
    never = surely_at_most(b.high + 1, a.low + margin)
    return Range(int(always), int(not never))


def _and(node: Node, a: Range, b: Range) -> Range | None:
    highs = [each.high for each in (a, b) if surely_at_most(0, each.low)]
    return Range(0, reduce(sizes.minimum, highs)) if highs else None


def _where(node: Node, condition: Range, a: Range, b: Range) -> Range:
    return a if condition.low == 1 else b if condition.high == 0 else _either(a, b)


def _total(node: Node, x: Range) -> Range | None:
    op = node.op
    assert isinstance(op, ops.Accumulation)
    count = op.terms(node)
    if op.combine == "add":
        return _product(node, x, Range(count if isinstance(op, ops.Reduce) else 1, count))
    return x if op.combine != "mul" and surely_at_most(1, count) else None


_RULES: dict[type[Op], Callable[..., Range | None]] = {
    **dict.fromkeys([ops.Move, ops.Copy], lambda node, x, *_: x),
    ops.Cast: lambda node, x: None if node.dtype == BOOL else x,
    ops.Constant: _constant,
    ops.Iota: lambda node: Range(0, node.shape[0] - 1),
    ops.Concat: lambda node, a, b: _either(a, b),
    ops.Pad: lambda node, x, fill: _either(x, fill),
    ops.Where: _where,
    ops.Add: lambda node, a, b: Range(a.low + b.low, a.high + b.high),
    ops.Sub: lambda node, a, b: Range(a.low - b.high, a.high - b.low),
    ops.Neg: lambda node, x: Range(-x.high, -x.low),
    ops.Abs: lambda node, x: Range(0, sizes.maximum(x.high, -x.low)),
    ops.Mul: _product,
    ops.Div: _quotient,
    ops.Min: lambda node, a, b: Range(*map(sizes.minimum, a, b)),
    ops.Max: lambda node, a, b: Range(*map(sizes.maximum, a, b)),
    ops.Less: lambda node, a, b: _less(a, b, 1),
    ops.LessEqual: lambda node, a, b: _less(a, b, 0),
    ops.And: _and,
    ops.Or: lambda node, a, b: Range(*map(sizes.maximum, a, b)) if node.dtype == BOOL else None,
    ops.Accumulation: _total,
}
