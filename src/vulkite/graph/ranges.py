"""The values that an integer or boolean node can take, by interval arithmetic."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from vulkite import sizes
from vulkite.graph.elementwise import ELEMENTWISE
from vulkite.graph.node import BOOL, DType, Node, in_order, is_numeric
from vulkite.graph.views import MOVES
from vulkite.sizes import Size, surely_at_most


class Range(NamedTuple):
    """Both ends are included."""

    low: Size
    high: Size

    def within(self, other: "Range") -> bool:
        return surely_at_most(other.low, self.low) and surely_at_most(self.high, other.high)


def known_within(x: Node, low: Size, high: Size) -> Node:
    """`x`, with a range that the caller has proved and that intervals alone would not."""
    if x.op not in ELEMENTWISE:
        return x
    return replace(x, attributes=x.attributes | {"range": Range(low, high)})


def range_of(x: Node) -> Range:
    def operands(node: Node) -> list[Node]:
        followed = node.op in _RULES and "range" not in node.attributes
        return [each for each in node.inputs if followed and each.dtype.kind != "f"]

    ranges: dict[Node, Range] = {}
    for node in in_order([x], operands):
        whole, found = _of_type(node.dtype), node.attributes.get("range")
        if not found and node.op in _RULES and all(each in ranges for each in node.inputs):
            found = _RULES[node.op](node, *(ranges[each] for each in node.inputs))
        # Open sizes are checked to fit 32 bits, but what is made of them might wrap around.
        is_size = node.op in ("constant", "iota") or "range" in node.attributes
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
    axes = node["axes"] if node.op == "reduce" else [node["axis"]]
    count = sizes.product(node.inputs[0].shape[axis] for axis in axes)
    if node["combine"] == "add":
        return _product(node, x, Range(count if node.op == "reduce" else 1, count))
    return x if node["combine"] != "mul" and surely_at_most(1, count) else None


_RULES: dict[str, Callable[..., Range | None]] = {
    **dict.fromkeys([*MOVES, "copy"], lambda node, x, *_: x),
    "cast": lambda node, x: None if node.dtype == BOOL else x,
    "constant": _constant,
    "iota": lambda node: Range(0, node.shape[0] - 1),
    "concat": lambda node, a, b: _either(a, b),
    "pad": lambda node, x, fill: _either(x, fill),
    "where": _where,
    "add": lambda node, a, b: Range(a.low + b.low, a.high + b.high),
    "sub": lambda node, a, b: Range(a.low - b.high, a.high - b.low),
    "neg": lambda node, x: Range(-x.high, -x.low),
    "abs": lambda node, x: Range(0, sizes.maximum(x.high, -x.low)),
    "mul": _product,
    "div": _quotient,
    "min": lambda node, a, b: Range(*map(sizes.minimum, a, b)),
    "max": lambda node, a, b: Range(*map(sizes.maximum, a, b)),
    "less": lambda node, a, b: _less(a, b, 1),
    "less_equal": lambda node, a, b: _less(a, b, 0),
    "and": _and,
    "or": lambda node, a, b: Range(*map(sizes.maximum, a, b)) if node.dtype == BOOL else None,
    "reduce": _total,
    "scan": _total,
}
