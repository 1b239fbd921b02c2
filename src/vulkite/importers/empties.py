"""Tensors without elements. No kernel has to read one, since what comes of it is known."""

from vulkite.graph import ops, views
from vulkite.graph.node import Graph, Node, constant
from vulkite.graph.reductions import neutral


def fold_empties(graph: Graph) -> Graph:
    return graph.rewrite(_known)


def _known(node: Node, original: Node) -> Node | None:
    if isinstance(node.op, ops.Input) or all(x.size != 0 for x in (node, *node.inputs)):
        return None
    if node.size != 0 and isinstance(node.op, ops.Pad):
        return views.expand(node.inputs[1], node.shape)
    combine = "add"  # Products are sums.
    if node.size != 0 and isinstance(node.op, ops.Accumulation | ops.Pool):
        combine = node.op.combine
    return views.expand(constant(neutral(combine, node.dtype), node.dtype), node.shape)
