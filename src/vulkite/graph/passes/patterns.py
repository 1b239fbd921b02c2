"""Recognising what an exporter repeated, and norms that it spelled out as basic ops."""

from collections.abc import Hashable

from vulkite.graph import ops, reductions
from vulkite.graph.node import Graph, Node, is_finite, is_uniform
from vulkite.graph.passes.tastes import Tastes

_SMALL_CONSTANT = 16


def merge_duplicates(graph: Graph, tastes: Tastes) -> Graph:
    seen: dict[Hashable, Node] = {}

    def rule(node: Node, original: Node) -> Node | None:
        if isinstance(node.op, ops.Input) or (
            node.is_constant and node.data.size > _SMALL_CONSTANT
        ):
            return None
        what = repr(node.data.tolist()) if node.is_constant else (node.op, node.proved_range)
        return seen.setdefault((what, node.inputs, node.shape, node.dtype), node)

    return graph.rewrite(rule)


def recognise_norms(graph: Graph, tastes: Tastes) -> Graph:
    return graph.rewrite(lambda node, original: _norm(node))


def with_scalar(node: Node, op: type[ops.Primitive]) -> tuple[Node, float] | None:
    """`x` and `c`, if `node` is `x op c` for one finite number."""
    if not isinstance(node.op, op) or not is_finite(c := node.inputs[1]) or c.size != 1:
        return None
    return (node.inputs[0], c.data.item()) if node.inputs[0].shape == node.shape else None


def _mean(node: Node) -> tuple[Node, tuple[int, ...]] | None:
    """The tensor and axes of which `node` is the mean."""
    total, count = with_scalar(node, ops.Div) or (node, 0)
    if (
        not isinstance(total.op, ops.Reduce)
        or total.op.combine != "add"
        or total.size * int(count) != total.inputs[0].size
    ):
        return None
    return (total.inputs[0], total.op.axes) if count == int(count) else None


def _norm(node: Node) -> Node | None:
    """`d / sqrt(mean(d * d) + epsilon)`, where `d` is `x`, or `x - mean(x)`."""
    if not isinstance(node.op, ops.Div | ops.Mul):
        return None
    centred, root = node.inputs
    if isinstance(node.op, ops.Mul):
        if not isinstance(root.op, ops.Div) or not is_uniform(root.inputs[0], 1):
            return None
        root = root.inputs[1]
    if not isinstance(root.op, ops.Sqrt) or node.shape != centred.shape:
        return None
    variance, epsilon = with_scalar(root.inputs[0], ops.Add) or (root.inputs[0], 0.0)
    squares, axes = _mean(variance) or (variance, ())
    if not axes or not isinstance(squares.op, ops.Mul) or squares.inputs != (centred, centred):
        return None
    if isinstance(centred.op, ops.Sub) and _mean(centred.inputs[1]) == (centred.inputs[0], axes):
        return reductions.normalize(centred.inputs[0], "standard", axes, epsilon)
    return reductions.normalize(centred, "rms", axes, epsilon)
