"""How much arithmetic a node stands for."""

from vulkite import sizes
from vulkite.graph.node import Node
from vulkite.sizes import Size


def operations(node: Node) -> Size:
    """A multiply-add counts as two. Other steps count one for each value that they take in."""
    x = node.inputs[0] if node.inputs else node
    if node.op == "conv":
        return 2 * node.size * sizes.product(node.inputs[1].shape[1:])
    if node.op == "matmul":
        return 2 * node.size * x.shape[-1]
    if node.op == "attention":
        return (
            2
            * sizes.product(node.shape[:-1])
            * node.inputs[1].shape[-2]
            * (x.shape[-1] + node.shape[-1])
        )
    return sizes.maximum(x.size, node.size)
