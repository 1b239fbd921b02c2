"""Which axis of each tensor lies innermost, and the copies needed where neighbours disagree."""

from dataclasses import replace
from functools import cache

from vulkite import sizes
from vulkite.graph import ops, views
from vulkite.graph.node import Graph, Node, make, source
from vulkite.kernels.access.tensors import VECTOR

Axes = dict[Node, int | None]


def carried_axis(view: Node, axis: int) -> int | None:
    """Where a view puts its input's `axis`, if vectors along that axis stay whole."""
    x = view.inputs[0]
    if isinstance(view.op, ops.Transpose):
        return view.op.order.index(axis)
    if isinstance(view.op, ops.Reshape):
        size, inner = x.shape[axis], sizes.product(x.shape[axis + 1 :])
        for new, new_size in reversed([*enumerate(view.shape)]):
            keeps_vectors = new_size == size or (_aligned(size) and _aligned(new_size))
            if keeps_vectors and sizes.product(view.shape[new + 1 :]) == inner:
                return new
        return None
    if isinstance(view.op, ops.Expand):
        return axis + view.rank - x.rank if x.shape[axis] == view.shape[axis - x.rank] else None
    if isinstance(view.op, ops.Narrow) and view.op.axis == axis:
        return axis if view.op.step == 1 and _aligned(view.op.start) else None
    if isinstance(view.op, ops.Take) and view.op.axis <= axis:
        return None if view.op.axis == axis else axis + view.rank - x.rank
    return axis


def _aligned(size: sizes.Size) -> bool:
    return sizes.alignment(size, VECTOR) == VECTOR


def _innermost(node: Node, axes: Axes) -> int | None:
    """None for what has no layout of ours: inputs, constants, and views that scatter vectors."""
    if isinstance(node.op, ops.Copy):
        return node.op.axis
    if isinstance(node.op, ops.Anchor) and node.op.writes is not None:
        return node.op.writes % node.rank
    if isinstance(node.op, ops.Elementwise | ops.Concat):
        for x in sorted(node.inputs, key=lambda x: x.shape != node.shape):
            if (axis := axes[x]) is not None and (
                isinstance(node.op, ops.Concat) or x.shape == node.shape
            ):
                return axis
        return None
    inner = axes[node.inputs[0]] if node.inputs else None
    if isinstance(node.op, ops.Anchor):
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
        return noted(make(ops.Copy(axis), [x], x.shape, x.dtype))

    shared_copy = cache(copy)

    def rule(node: Node, original: Node) -> Node:
        wanted = node.op.reads if isinstance(node.op, ops.Anchor) else ()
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
