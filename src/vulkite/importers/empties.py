"""Tensors without elements. No kernel has to read one, since what comes of it is known."""

from vulkite.graph import views
from vulkite.graph.node import Graph, Node, constant
from vulkite.graph.reductions import neutral


def fold_empties(graph: Graph) -> Graph:
    return graph.rewrite(_known)


def _known(node: Node) -> Node | None:
    if node.op == "input" or all(x.size != 0 for x in (node, *node.inputs)):
        return None
    if node.size != 0 and node.op == "pad":
        return views.expand(node.inputs[1], node.shape)
    # Products are sums.
    combine = node.attributes.get("combine", "add") if node.size != 0 else "add"
    return views.expand(constant(neutral(combine, node.dtype), node.dtype), node.shape)
