"""Computing a slice of an op's result from slices of its inputs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from vulkite import sizes
from vulkite.graph import ops, views
from vulkite.graph.node import Node, Op, constant, is_numeric
from vulkite.graph.ops import CannotSliceError
from vulkite.sizes import Size

# `part(x, axis, span)` is that much of an input, or with no axis all of it.
Part = Callable[[Node, int | None, range], Node]


def fixed(size: Size) -> int:
    if not isinstance(size, int):
        raise CannotSliceError
    return size


def overlap(span: range, own: range) -> range:
    """The part of `span` that lies in `own`, counted from the start of that."""
    return range(max(span.start - own.start, 0), min(span.stop, own.stop) - own.start)


def slice_of(node: Node, axis: int, span: range, part: Part) -> Node:
    """`node`, only for `span` along `axis`."""
    if (rule := node.rule_in(_RULES)) and (band := rule(node, axis, span, part)):
        return band
    inputs = [part(x, along, span) for x, along in zip(node.inputs, _input_axes(node, axis))]
    return _like(node, axis, span, inputs)


def _like(node: Node, axis: int, span: range, inputs: Sequence[Node]) -> Node:
    return replace(node, inputs=tuple(inputs), shape=views.replaced(node.shape, axis, len(span)))


def _input_axes(node: Node, axis: int) -> ops.InputAxes:
    match op := node.op:
        case ops.Anchor():
            return op.input_axes(node, axis)
        case ops.Transpose():
            return [op.order[axis]]
        case ops.Take():
            return [axis if axis < op.axis else node.inputs[0].rank - node.rank + axis, None]
        case ops.Elementwise() | ops.Input() | ops.Expand() | ops.Concat() | ops.Narrow():
            return ops.aligned(node, axis)
    raise CannotSliceError


def _window(node: Node, axis: int, span: range, part: Part) -> Node | None:
    if axis < 2:
        return None
    x, *others = node.inputs
    op = node.op
    assert isinstance(op, ops.Windowed)
    windows, length = list(op.windows), fixed(x.shape[axis])
    window = windows[axis - 2]
    low, high = window.source(span[0], 0), window.source(span[-1], window.size - 1)
    first, last = (min(max(fixed(end), 0), length - 1) for end in (low, high))
    windows[axis - 2] = replace(window, before=first - low, after=high - last)
    inputs = [part(x, axis, range(first, last + 1)), *(part(y, None, span) for y in others)]
    return _like(replace(node, op=replace(op, windows=tuple(windows))), axis, span, inputs)


def _reshape(node: Node, axis: int, span: range, part: Part) -> Node:
    [x], outer = node.inputs, sizes.product(node.shape[:axis])
    alike = [each for each in range(x.rank) if sizes.product(x.shape[:each]) == outer]
    if not alike:
        raise CannotSliceError
    inner = fixed(sizes.product(node.shape[axis + 1 :]))
    own = fixed(sizes.product(x.shape[alike[-1] + 1 :]))
    covering = range(span.start * inner // own, -(-span.stop * inner // own))
    flat = views.reshape(part(x, alike[-1], covering), [outer, -1])
    flat = views.narrow(flat, 1, span.start * inner - covering.start * own, len(span) * inner)
    return views.reshape(flat, views.replaced(node.shape, axis, len(span)))


def _narrow(node: Node, axis: int, span: range, part: Part) -> Node | None:
    op = ops.Narrow.of(node)
    if axis != op.axis:
        return None
    ends = [fixed(op.start) + at * op.step for at in (span[0], span[-1])]
    x = part(node.inputs[0], axis, range(min(ends), max(ends) + 1))
    return views.narrow(x, axis, ends[0] - min(ends), len(span), op.step)


def _concat(node: Node, axis: int, span: range, part: Part) -> Node | None:
    if axis != ops.Concat.of(node).axis:
        return None
    first = fixed(node.inputs[0].shape[axis])
    shares = (overlap(span, own) for own in (range(first), range(first, span.stop)))
    return views.concat([part(x, axis, s) for x, s in zip(node.inputs, shares) if s], axis)


def _pad(node: Node, axis: int, span: range, part: Part) -> Node:
    (x, fill), amounts = node.inputs, list(ops.Pad.of(node).amounts)
    before, fill = fixed(amounts[axis][0]), part(fill, None, span)
    inside = overlap(span, range(before, before + fixed(x.shape[axis])))
    if not inside:
        return views.expand(fill, views.replaced(node.shape, axis, len(span)))
    amounts[axis] = before + inside.start - span.start, span.stop - before - inside.stop
    return views.pad(part(x, axis, inside), amounts, fill)


def _take(node: Node, axis: int, span: range, part: Part) -> Node | None:
    (x, indices), along = node.inputs, ops.Take.of(node).axis
    if axis - along not in range(indices.rank):
        return None
    indices = part(indices, axis - along, span)
    if not is_numeric(indices):
        return views.take(part(x, None, span), indices, along)
    at = indices.data.astype(int) % fixed(x.shape[along])
    reached = range(int(at.min()), int(at.max()) + 1)
    return views.take(part(x, along, reached), constant(at - reached.start, "int32"), along)


_RULES: dict[type[Op], Callable[[Node, int, range, Part], Node | None]] = {
    ops.Windowed: _window,
    ops.Reshape: _reshape,
    ops.Narrow: _narrow,
    ops.Concat: _concat,
    ops.Pad: _pad,
    ops.Take: _take,
    ops.Iota: lambda node, axis, span, part: views.iota(len(span)) + span.start,
}
