"""Which axis of each tensor lies innermost, and the copies needed where neighbours disagree."""

from dataclasses import replace
from functools import cache

from vulkite import sizes
from vulkite.graph import views
from vulkite.graph.elementwise import ELEMENTWISE
from vulkite.graph.node import Graph, Node, make, source
from vulkite.kernels.access.tensors import VECTOR

# The axis along which each op reads each input, and writes its result, in whole vectors.
_READS = {
    "conv": (1, 1),
    "pool": (1,),
    "squeeze": (1,),
    "transform": (1,),
    "matmul": (-1, -2),
    "attention": (-1, -1, -1),
}
_WRITES = {"conv": 1, "pool": 1, "squeeze": 1, "transform": 1, "matmul": -1, "attention": -1}

Axes = dict[Node, int | None]


def carried_axis(view: Node, axis: int) -> int | None:
    """Where a view puts its input's `axis`, if vectors along that axis stay whole."""
    x = view.inputs[0]
    if view.op == "transpose":
        return int(view["order"].index(axis))
    if view.op == "reshape":
        size, inner = x.shape[axis], sizes.product(x.shape[axis + 1 :])
        for new, new_size in reversed([*enumerate(view.shape)]):
            keeps_vectors = new_size == size or (_aligned(size) and _aligned(new_size))
            if keeps_vectors and sizes.product(view.shape[new + 1 :]) == inner:
                return new
        return None
    if view.op == "expand":
        return axis + view.rank - x.rank if x.shape[axis] == view.shape[axis - x.rank] else None
    if view.op == "narrow" and view["axis"] == axis:
        return axis if view["step"] == 1 and _aligned(view["start"]) else None
    if view.op == "take" and view["axis"] <= axis:
        return None if view["axis"] == axis else axis + view.rank - x.rank
    return axis


def _aligned(size: sizes.Size) -> bool:
    return sizes.alignment(size, VECTOR) == VECTOR


def _innermost(node: Node, axes: Axes) -> int | None:
    """None for what has no layout of ours: inputs, constants, and views that scatter vectors."""
    if node.op == "copy":
        return int(node["axis"])
    if node.op in _WRITES:
        return _WRITES[node.op] % node.rank
    if node.op in ELEMENTWISE or node.op == "concat":
        for x in sorted(node.inputs, key=lambda x: x.shape != node.shape):
            if (axis := axes[x]) is not None and (node.op == "concat" or x.shape == node.shape):
                return axis
        return None
    inner = axes[node.inputs[0]] if node.inputs else None
    if node.op in ("reduce", "normalize", "scan"):
        return node.rank - 1 if inner is None else inner
    return None if inner is None else carried_axis(node, inner)


def lay_out(graph: Graph) -> tuple[Graph, Axes]:
    """Each output becomes a flat copy of its own, which is row-major however it is stored."""
    axes: Axes = {}

    def noted(node: Node) -> Node:
        for operand in node.inputs:
            if operand not in axes:
                noted(operand)
        axes[node] = _innermost(node, axes)
        return node

    def copy(x: Node, axis: int) -> Node:
        return noted(make("copy", [x], x.shape, x.dtype, axis=axis))

    shared_copy = cache(copy)

    def rule(node: Node) -> Node:
        wanted = _READS.get(node.op, ())
        inputs = list(node.inputs)
        for position, axis in enumerate(wanted):
            x = inputs[position]
            if axes[x] != axis % x.rank and not (x.is_constant and position):
                inputs[position] = shared_copy(x, axis % x.rank)
        return noted(replace(node, inputs=tuple(inputs)) if wanted else node)

    graph = graph.rewrite(rule)
    outputs = []
    for name, node in graph.outputs:
        with source(node.name):
            outputs.append((name, copy(views.reshape(node, [node.size]), 0)))
    return replace(graph, outputs=tuple(outputs)), axes
