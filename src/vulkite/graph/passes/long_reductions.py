"""Long sums in two stages. One would leave most of a GPU idle, and outlast a driver's patience."""

from dataclasses import replace

from vulkite import sizes
from vulkite.graph import elementwise as ew
from vulkite.graph import ops, reductions, views
from vulkite.graph.node import Graph, Node, constant
from vulkite.graph.ops import Window
from vulkite.graph.passes.tastes import Tastes

_LONG, _LONG_AXIS, _LONG_PRODUCT, _MANY_TAPS = 1 << 14, 1 << 18, 1 << 15, 256
_BLOCK = 4096


def split_long_reductions(graph: Graph, tastes: Tastes) -> Graph:
    def rule(node: Node, original: Node) -> Node | None:
        match node.op:
            case ops.Reduce() if _is_long(node, node.op.axes):
                return _total(node.inputs[0], node.op.combine, node.op.axes)
            case ops.Normalize(kind="standard") if _is_long(node, node.op.axes):
                return _standardized(node.inputs[0], node.op.axes, node.op.epsilon)
            case ops.Matmul():
                return _matmul(node)
            case ops.Pool():
                return _pool(node, node.op)
        return None

    return graph.rewrite(rule)


def _is_long(node: Node, axes: tuple[int, ...]) -> bool:
    lengths = [size for axis, size in enumerate(node.inputs[0].shape) if axis in axes]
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


def _standardized(x: Node, axes: tuple[int, ...], epsilon: float) -> Node:
    count = ew.cast(constant(sizes.product(x.shape[axis] for axis in axes)), x.dtype)
    mean = _total(x, "add", axes) / count
    # Each reader subtracts for itself, so that the difference is never stored.
    variance = _total((x - mean) * (x - mean), "add", axes) / count
    return (x - mean) * (1 / ew.apply("sqrt", variance + epsilon))


def _matmul(node: Node) -> Node | None:
    a, b = node.inputs
    if sizes.evaluate(a.shape[-1]) <= _LONG_PRODUCT:
        return None
    parts = reductions.matmul(views.swap_axes(_in_blocks(a, -1, 0), -2, -3), _in_blocks(b, -2, 0))
    return reductions.reduce(replace(parts, op=ops.Matmul(is_wide=True)), "add", [-3], False)


def _pool(node: Node, op: ops.Pool) -> Node | None:
    """Along the rows, and then down the columns."""
    x, (down, across) = node.inputs[0], op.windows
    if op.taps <= _MANY_TAPS:
        return None
    rows = replace(
        node,
        shape=(*x.shape[:3], node.shape[3]),
        op=replace(op, windows=(Window(), across), is_wide=True),
    )
    return replace(node, inputs=(rows,), op=replace(op, windows=(down, Window())))
