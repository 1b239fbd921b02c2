"""Tensors that are never stored: a view or an elementwise op, worked out as it is read."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import cast

from vulkite import lang, sizes
from vulkite.graph import ops
from vulkite.graph.node import FLOAT16, Node, Op
from vulkite.graph.views import replaced
from vulkite.kernels.access.tensors import Index, Placeholder, Tensor, broadcast_index, moved
from vulkite.lang import Value


class Computed(Tensor):
    def __init__(self, node: Node, inputs: Sequence[Tensor]) -> None:
        self.node, self.inputs = node, inputs
        self.shape, self.dtype = node.shape, node.dtype
        self.placeholders = frozenset().union(*(x.placeholders for x in inputs))
        self.computed = frozenset([node]).union(*(x.computed for x in inputs))
        self.stored_type = inputs[0].stored_type if isinstance(node.op, ops.Move) else None

    def at(self, index: Index) -> Value:
        return lang.remembered((self, *index), lambda: self._compute(index))

    @cached_property
    def unclamped(self) -> Tensor:
        if not isinstance(self.node.op, ops.Reshape | ops.Transpose | ops.Narrow):
            return self
        return Computed(self.node, [self.inputs[0].unclamped])

    def given(self, placeholder: Placeholder, source: Tensor) -> Tensor:
        if placeholder not in self.placeholders:
            return self
        return lang.remembered(  # So that a tensor with several readers is still computed once.
            (self, placeholder, source),
            lambda: Computed(self.node, [x.given(placeholder, source) for x in self.inputs]),
        )

    def _compute(self, index: Index) -> Value:
        node = self.node
        if lookup := node.rule_in(_LOOKUPS):
            return lookup(node, index, *self.inputs)
        values = [x.at(broadcast_index(index, x.shape)) for x in self.inputs]
        if special := node.rule_in(_SPECIAL):
            return special(node, *values)
        return _wrapped(node, combined(node.op.name(), *values))


def combined(op: str, *values: Value) -> Value:
    """A primitive, with the NaN that a driver would drop, and so hide an overflow."""
    if values[0].type == lang.FLOAT and op in ("max", "min"):
        return _extreme(op, *values)
    if values[0].type == lang.FLOAT and op in ("mul", "div") and any(map(_is_zero, values)):
        return _with_zero(op, *values)
    return lang.apply(op, *values)


def _is_zero(value: Value) -> bool:
    return value.op == "constant" and value.detail == 0


def _with_zero(op: str, a: Value, b: Value) -> Value:
    """Mesa takes a product with a literal zero to be zero, and a quotient by one to be anything."""
    if op == "div" and _is_zero(b):
        return a * math.copysign(math.inf, b.detail)
    size = lang.apply("abs", b if _is_zero(a) else a)
    sign = (lang.bitcast(a, lang.INT) ^ lang.bitcast(b, lang.INT)) & 0x80000000
    defined = size > 0 if op == "div" else size < math.inf
    return lang.select(defined, lang.bitcast(sign, lang.FLOAT), math.nan)


def _extreme(op: str, a: Value, b: Value) -> Value:
    a, b = (b, a) if a.op == "constant" else (a, b)
    if b.op == "constant" and math.isnan(b.detail):
        return b
    if b.op != "constant":
        return lang.select(
            lang.apply("is_nan", a) | lang.apply("is_nan", b), a + b, lang.apply(op, a, b)
        )
    # The second half of a clamp shares the first half's test.
    guarded = a.op == "select" and a.args[0].op == "is_nan" and a.args[0].args[0] is a.args[1]
    original, plain = cast(tuple[Value, Value], a.args[1:] if guarded else (a, a))
    return lang.select(lang.apply("is_nan", original), original, lang.apply(op, plain, b))


def _wrapped(node: Node, value: Value) -> Value:
    """Registers are 32 bits wide, so narrower integers overflow here."""
    narrow = node.dtype.kind in "iu" and node.dtype.itemsize < 4
    return lang.unpack(value, node.dtype, 0) if narrow else value


def _cast(node: Node, x: Value) -> Value:
    value = lang.convert(x, lang.register_type(node.dtype))
    if node.dtype == FLOAT16 and ops.Cast.of(node).rounds:
        return lang.unpack(lang.splat(value, FLOAT16), FLOAT16, 0)
    return _wrapped(node, value)


def _quantize(node: Node, x: Value, scale: Value, zero_point: Value) -> Value:
    low, high = (
        lang.convert(limit - zero_point, lang.FLOAT) for limit in ops.Quantize.of(node).limits
    )
    return lang.nearest_integer(lang.clamp(x / scale, low, high)) + zero_point


def _dequantize(node: Node, x: Value, scale: Value, zero_point: Value) -> Value:
    return lang.convert(x - zero_point, lang.FLOAT) * scale


_SPECIAL: dict[type[Op], Callable[..., Value]] = {
    ops.Copy: lambda node, *values: values[0],
    ops.Where: lambda node, *values: lang.select(*values),
    ops.Sin: lambda node, *values: lang.sine(*values),
    ops.Cos: lambda node, *values: lang.sine(values[0], quarter_turns=1),
    ops.Fmod: lambda node, *values: lang.remainder(*values),
    ops.NearestQuotient: lambda node, *values: lang.nearest_quotient(*values),
    ops.SortKey: lambda node, *values: lang.sort_key(*values),
    ops.Cast: _cast,
    ops.Quantize: _quantize,
    ops.Dequantize: _dequantize,
}


def reshaped(index: Index, old: sizes.Shape, new: sizes.Shape) -> list[sizes.Size]:
    """The same element's index under another shape. Axes that both shapes keep pass through."""
    for a in range(1, len(old)):
        for b in range(1, len(new)):
            if sizes.product(old[:a]) == sizes.product(new[:b]):
                return reshaped(index[:a], old[:a], new[:b]) + reshaped(index[a:], old[a:], new[b:])
    return sizes.unravel(sizes.cheapest_form(sizes.ravel(index, old)), new)


def _transpose(node: Node, index: Index, x: Tensor) -> Value:
    return x.at([index[ops.Transpose.of(node).order.index(axis)] for axis in range(node.rank)])


def _narrow(node: Node, index: Index, x: Tensor) -> Value:
    op = ops.Narrow.of(node)
    return x.at(replaced(index, op.axis, op.start + index[op.axis] * op.step))


def _concat(node: Node, index: Index, first: Tensor, second: Tensor) -> Value:
    axis = ops.Concat.of(node).axis
    length = first.shape[axis]
    unit = sizes.alignment(length, 16)  # Lanes of one vector then share a test.
    in_first = lang.within(index[axis] // unit, length // unit)
    if isinstance(in_first, bool):
        return first.at(index) if in_first else second.at(moved(index, axis, -length))
    return lang.select(in_first, first.at(index), second.at(moved(index, axis, -length)))


def _pad(node: Node, index: Index, x: Tensor, fill: Tensor) -> Value:
    amounts = ops.Pad.of(node).amounts
    source = [at - before for at, (before, _) in zip(index, amounts)]
    padded = (axis for axis, pair in enumerate(amounts) if pair != (0, 0))
    inside = lang.all_of(*(lang.within(source[axis], x.shape[axis]) for axis in padded))
    return lang.select(inside, x.at(source), fill.at(()))


def _take(node: Node, index: Index, x: Tensor, indices: Tensor) -> Value:
    axis = ops.Take.of(node).axis
    end = axis + len(indices.shape)
    return x.at(
        [*index[:axis], looked_up(indices.at(index[axis:end]), x.shape[axis]), *index[end:]]
    )


def looked_up(given: Value, size: sizes.Size) -> sizes.Size:
    """An index from the model's data: negative from the end, and clamped into the axis."""

    def convert() -> sizes.Size:
        inside = lang.clamp(lang.select(given < 0, given + size, given), 0, size - 1)
        return lang.as_index(lang.convert(inside, lang.INT), size)

    return lang.remembered(("index", given, size), convert)


_LOOKUPS: dict[type[Op], Callable[..., Value]] = {
    ops.Reshape: lambda node, index, x: x.at(reshaped(index, node.shape, x.shape)),
    ops.Expand: lambda node, index, x: x.at(broadcast_index(index, x.shape)),
    ops.Iota: lambda node, index: lang.as_value(index[0]),
    ops.Transpose: _transpose,
    ops.Narrow: _narrow,
    ops.Concat: _concat,
    ops.Pad: _pad,
    ops.Take: _take,
}
