"""One workgroup computes each result of a reduction, so a long one is done in two stages."""

from vulkite import sizes
from vulkite.graph import elementwise as ew
from vulkite.graph import reductions
from vulkite.graph.node import Graph, Node, constant

_LONG = 1 << 14


def split_long_reductions(graph: Graph) -> Graph:
    def rule(node: Node) -> Node | None:
        if node.op not in ("reduce", "normalize"):
            return None
        x = node.inputs[0]
        axes = [axis for axis in node["axes"] if x.shape[axis] != 1]
        length = sizes.product(x.shape[axis] for axis in axes)
        if len(axes) < 2 or sizes.evaluate(length) < _LONG:
            return None

        def total(x: Node, combine: str) -> Node:
            return reductions.reduce(reductions.reduce(x, combine, axes[-2:-1]), combine, axes)

        if node.op == "reduce":
            return total(x, node["combine"])
        if node["kind"] != "standard":
            return None
        count = ew.cast(constant(length), x.dtype)
        mean = total(x, "add") / count
        # Each reader subtracts for itself, so that the difference is never stored.
        variance = total((x - mean) * (x - mean), "add") / count
        return (x - mean) * (1 / ew.apply("sqrt", variance + node["epsilon"]))

    return graph.rewrite(rule)
