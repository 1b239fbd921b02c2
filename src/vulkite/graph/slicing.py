"""Computing a slice of an op's result from slices of its inputs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from vulkite import sizes
from vulkite.graph import elementwise as ew
from vulkite.graph import views
from vulkite.graph.node import Node, constant, is_numeric
from vulkite.sizes import Size

# `part(x, axis, span)` is that much of an input, or with no axis all of it.
Part = Callable[[Node, int | None, range], Node]


class CannotSliceError(Exception):
    pass


def fixed(size: Size) -> int:
    if not isinstance(size, int):
        raise CannotSliceError
    return size


def overlap(span: range, own: range) -> range:
    """The part of `span` that lies in `own`, counted from the start of that."""
    return range(max(span.start - own.start, 0), min(span.stop, own.stop) - own.start)


def slice_of(node: Node, axis: int, span: range, part: Part) -> Node:
    """`node`, only for `span` along `axis`."""
    if node.op in _RULES and (band := _RULES[node.op](node, axis, span, part)):
        return band
    inputs = [part(x, along, span) for x, along in zip(node.inputs, _input_axes(node, axis))]
    return _like(node, axis, span, inputs)


def _like(node: Node, axis: int, span: range, inputs: Sequence[Node], **changed: object) -> Node:
    shape = views.replaced(node.shape, axis, len(span))
    return replace(node, inputs=tuple(inputs), shape=shape, attributes=node.attributes | changed)


def _input_axes(node: Node, axis: int) -> list[int | None]:
    """The axis of each input that runs alongside the result's `axis`, or None if it has none."""
    op, from_end = node.op, node.rank - axis

    def broadcast(x: Node) -> int | None:
        return x.rank - from_end if x.rank >= from_end and x.shape[-from_end] != 1 else None

    aligned = [*map(broadcast, node.inputs)]
    if op in ew.ELEMENTWISE or op in ("input", "expand", "concat", "pad", "narrow"):
        return aligned
    if op == "transpose":
        return [node["order"][axis]]
    if op in ("reduce", "normalize") and axis not in node["axes"]:
        return aligned
    if (op == "scan" and axis != node["axis"]) or op == "pool":
        return aligned
    if op == "conv" and (axis == 0 or node["groups"] == 1):
        used = 0 if node.inputs[3].rank else None
        return [0, None, None, None] if axis == 0 else [None, 0, None, used]
    if op == "squeeze" and axis == 0:
        return [0, None]
    if op == "matmul":
        return [None if from_end == 1 else aligned[0], None if from_end == 2 else aligned[1]]
    if op == "attention" and from_end > 1:
        return [aligned[0], None, None, *aligned[3:]] if from_end == 2 else aligned
    if op == "take":
        return [axis if axis < node["axis"] else node.inputs[0].rank - from_end, None]
    raise CannotSliceError


def _window(node: Node, axis: int, span: range, part: Part) -> Node | None:
    if axis < 2:
        return None
    x, *others = node.inputs
    windows, length = list(node["windows"]), fixed(x.shape[axis])
    window = windows[axis - 2]
    low, high = window.source(span[0], 0), window.source(span[-1], window.size - 1)
    first, last = (min(max(fixed(end), 0), length - 1) for end in (low, high))
    windows[axis - 2] = replace(window, before=first - low, after=high - last)
    inputs = [part(x, axis, range(first, last + 1)), *(part(y, None, span) for y in others)]
    return _like(node, axis, span, inputs, windows=tuple(windows))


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
    if axis != node["axis"]:
        return None
    ends = [fixed(node["start"]) + at * node["step"] for at in (span[0], span[-1])]
    x = part(node.inputs[0], axis, range(min(ends), max(ends) + 1))
    return views.narrow(x, axis, ends[0] - min(ends), len(span), node["step"])


def _concat(node: Node, axis: int, span: range, part: Part) -> Node | None:
    if axis != node["axis"]:
        return None
    first = fixed(node.inputs[0].shape[axis])
    shares = (overlap(span, own) for own in (range(first), range(first, span.stop)))
    return views.concat([part(x, axis, s) for x, s in zip(node.inputs, shares) if s], axis)


def _pad(node: Node, axis: int, span: range, part: Part) -> Node:
    (x, fill), amounts = node.inputs, list(node["amounts"])
    before, fill = fixed(amounts[axis][0]), part(fill, None, span)
    inside = overlap(span, range(before, before + fixed(x.shape[axis])))
    if not inside:
        return views.expand(fill, views.replaced(node.shape, axis, len(span)))
    amounts[axis] = before + inside.start - span.start, span.stop - before - inside.stop
    return views.pad(part(x, axis, inside), amounts, fill)


def _take(node: Node, axis: int, span: range, part: Part) -> Node | None:
    (x, indices), along = node.inputs, node["axis"]
    if axis - along not in range(indices.rank):
        return None
    indices = part(indices, axis - along, span)
    if not is_numeric(indices):
        return views.take(part(x, None, span), indices, along)
    at = indices.data.astype(int) % fixed(x.shape[along])
    reached = range(int(at.min()), int(at.max()) + 1)
    return views.take(part(x, along, reached), constant(at - reached.start, "int32"), along)


_RULES: dict[str, Callable[[Node, int, range, Part], Node | None]] = {
    "conv": _window,
    "pool": _window,
    "reshape": _reshape,
    "narrow": _narrow,
    "concat": _concat,
    "pad": _pad,
    "take": _take,
    "iota": lambda node, axis, span, part: views.iota(len(span)) + span.start,
}
