"""Recognising what an exporter repeated, and norms that it spelled out as basic ops."""

from collections.abc import Hashable

from vulkite.graph import reductions
from vulkite.graph.node import Graph, Node, is_finite, is_uniform
from vulkite.graph.passes.tastes import Tastes

_SMALL_CONSTANT = 16


def merge_duplicates(graph: Graph, tastes: Tastes) -> Graph:
    seen: dict[Hashable, Node] = {}

    def rule(node: Node) -> Node | None:
        if node.op == "input" or (node.is_constant and node.data.size > _SMALL_CONSTANT):
            return None
        detail = repr(node.data.tolist()) if node.is_constant else tuple(node.attributes.items())
        return seen.setdefault((node.op, node.inputs, node.shape, node.dtype, detail), node)

    return graph.rewrite(rule)


def recognise_norms(graph: Graph, tastes: Tastes) -> Graph:
    return graph.rewrite(_norm)


def with_scalar(node: Node, op: str) -> tuple[Node, float] | None:
    """`x` and `c`, if `node` is `x op c` for one finite number."""
    if node.op != op or not is_finite(c := node.inputs[1]) or c.size != 1:
        return None
    return (node.inputs[0], c.data.item()) if node.inputs[0].shape == node.shape else None


def _mean(node: Node) -> tuple[Node, tuple[int, ...]] | None:
    """The tensor and axes of which `node` is the mean."""
    total, count = with_scalar(node, "div") or (node, 0)
    if (
        total.op != "reduce"
        or total["combine"] != "add"
        or total.size * int(count) != total.inputs[0].size
    ):
        return None
    return (total.inputs[0], total["axes"]) if count == int(count) else None


def _norm(node: Node) -> Node | None:
    """`d / sqrt(mean(d * d) + epsilon)`, where `d` is `x`, or `x - mean(x)`."""
    if node.op not in ("div", "mul"):
        return None
    centred, root = node.inputs
    if node.op == "mul":
        if root.op != "div" or not is_uniform(root.inputs[0], 1):
            return None
        root = root.inputs[1]
    if root.op != "sqrt" or node.shape != centred.shape:
        return None
    variance, epsilon = with_scalar(root.inputs[0], "add") or (root.inputs[0], 0.0)
    squares, axes = _mean(variance) or (variance, ())
    if not axes or squares.op != "mul" or squares.inputs != (centred, centred):
        return None
    if centred.op == "sub" and _mean(centred.inputs[1]) == (centred.inputs[0], axes):
        return reductions.normalize(centred.inputs[0], "standard", axes, epsilon)
    return reductions.normalize(centred, "rms", axes, epsilon)
