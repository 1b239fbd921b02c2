"""How much of a layer's rounding error reaches a model's results."""

from collections import defaultdict

from vulkite import sizes
from vulkite.graph import ops
from vulkite.graph.magnitudes import sourceless
from vulkite.graph.node import Graph, Node, is_numeric


def exposures(graph: Graph) -> dict[Node, float]:
    """For each layer with float weights, a rough share of the variance, from 0 to 1.

    Errors are taken to be independent. An average over an image cancels most of them, and a branch
    that joins a residual stream has only its share of that.
    """
    nodes = graph.nodes()
    fixed = sourceless(nodes)
    shares = defaultdict[Node, float](float, {node: 1 for _, node in graph.outputs})
    for node in reversed(nodes):
        operands = [x for x in node.inputs if x not in fixed]
        for x, share in zip(operands, _shares(node, operands)):
            shares[x] = min(shares[x] + shares[node] * share, 1)
    layers = (x for x in nodes if isinstance(x.op, ops.Conv | ops.Matmul) and x.dtype.kind == "f")
    return {layer: shares[layer] for layer in layers if is_numeric(layer.inputs[1])}


def _shares(node: Node, operands: list[Node]) -> list[float]:
    if isinstance(node.op, ops.Reduce | ops.PooledProduct) and _is_a_sum(node):
        return [1 / max(sizes.evaluate(node.op.terms(node)), 1)] * len(operands)
    if isinstance(node.op, ops.Concat):
        return [sizes.evaluate(x.size) / max(sizes.evaluate(node.size), 1) for x in operands]
    if isinstance(node.op, ops.Add):
        powers = [_gain(x) ** 2 for x in operands]
        return [power / sum(powers) for power in powers]
    return [1] * len(operands)


def _is_a_sum(node: Node) -> bool:
    return not isinstance(node.op, ops.Reduce) or node.op.combine == "add"


def _gain(x: Node) -> float:
    """Of a branch that is scaled down before it joins."""
    factors = (y for y in x.inputs if isinstance(x.op, ops.Mul) and is_numeric(y) and y.data.size)
    return min([1, *(max(1e-3, float(abs(y.data).max())) for y in factors)])
