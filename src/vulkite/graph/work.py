"""How much arithmetic a node stands for."""

from vulkite.graph import ops
from vulkite.graph.node import Node
from vulkite.sizes import Size


def operations(node: Node) -> Size:
    op = node.op
    return op.operations(node) if isinstance(op, ops.Anchor) else ops.one_for_each_value(node)
