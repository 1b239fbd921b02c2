"""Long sums in two stages. One would leave most of a GPU idle, and outlast a driver's patience."""

import math
from dataclasses import replace

from vulkite import sizes
from vulkite.graph import elementwise as ew
from vulkite.graph import reductions, views
from vulkite.graph.node import Graph, Node, constant
from vulkite.graph.passes.tastes import Tastes
from vulkite.graph.windows import Window

_LONG, _LONG_AXIS, _LONG_PRODUCT, _MANY_TAPS = 1 << 14, 1 << 18, 1 << 15, 256
_BLOCK = 4096


def split_long_reductions(graph: Graph, tastes: Tastes) -> Graph:
    rules = {"reduce": _reduce, "normalize": _normalize, "matmul": _matmul, "pool": _pool}
    return graph.rewrite(lambda node: rules[node.op](node) if node.op in rules else None)


def _is_long(node: Node) -> bool:
    lengths = [size for axis, size in enumerate(node.inputs[0].shape) if axis in node["axes"]]
    several = sum(size != 1 for size in lengths) > 1
    return sizes.evaluate(sizes.product(lengths)) >= (_LONG if several else _LONG_AXIS)


def _in_blocks(x: Node, axis: int, fill: float) -> Node:
    axis = views.axis_of(x, axis)
    count = sizes.ceil_div(x.shape[axis], _BLOCK)
    padded = views.pad_along(x, axis, 0, count * _BLOCK - x.shape[axis], fill)
    return views.reshape(padded, views.replaced(x.shape, axis, count, _BLOCK))


def _total(x: Node, combine: str, axes: tuple[int, ...]) -> Node:
    *others, last = (axis for axis in axes if x.shape[axis] != 1)
    if others:
        return reductions.reduce(reductions.reduce(x, combine, others[-1:]), combine, axes)
    blocks = _in_blocks(x, last, reductions.neutral(combine, x.dtype))
    return reductions.reduce(reductions.reduce(blocks, combine, [last + 1], False), combine, axes)


def _reduce(node: Node) -> Node | None:
    return _total(node.inputs[0], node["combine"], node["axes"]) if _is_long(node) else None


def _normalize(node: Node) -> Node | None:
    if node["kind"] != "standard" or not _is_long(node):
        return None
    x, axes = node.inputs[0], node["axes"]
    count = ew.cast(constant(sizes.product(x.shape[axis] for axis in axes)), x.dtype)
    mean = _total(x, "add", axes) / count
    # Each reader subtracts for itself, so that the difference is never stored.
    variance = _total((x - mean) * (x - mean), "add", axes) / count
    return (x - mean) * (1 / ew.apply("sqrt", variance + node["epsilon"]))


def _matmul(node: Node) -> Node | None:
    a, b = node.inputs
    if sizes.evaluate(a.shape[-1]) <= _LONG_PRODUCT:
        return None
    parts = reductions.matmul(views.swap_axes(_in_blocks(a, -1, 0), -2, -3), _in_blocks(b, -2, 0))
    return reductions.reduce(replace(parts, attributes={"partial": True}), "add", [-3], False)


def _pool(node: Node) -> Node | None:
    """Along the rows, and then down the columns."""
    x, (down, across) = node.inputs[0], node["windows"]
    if math.prod(window.size for window in node["windows"]) <= _MANY_TAPS:
        return None
    rows = replace(
        node,
        shape=(*x.shape[:3], node.shape[3]),
        attributes=node.attributes | {"windows": (Window(), across), "partial": True},
    )
    return replace(node, inputs=(rows,), attributes=node.attributes | {"windows": (down, Window())})
