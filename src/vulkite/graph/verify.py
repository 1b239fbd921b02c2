"""Checking that a graph is well formed, so that a faulty pass fails where it is."""

from vulkite import sizes
from vulkite.errors import ModelError
from vulkite.graph import ops
from vulkite.graph.node import BOOL, Graph, Node, source
from vulkite.graph.views import replaced
from vulkite.sizes import Shape, Size


class MalformedGraphError(Exception):
    """A fault of the compiler's, not of the model's."""


def verify(graph: Graph) -> None:
    for node in graph.nodes():
        try:
            with source(node.name):
                fault = _fault(node, graph)
        except ModelError as error:
            fault = str(error)
        if fault:
            raise MalformedGraphError(f"{node} of {list(node.inputs)}: {fault}")


def _fault(node: Node, graph: Graph) -> str | None:
    if isinstance(node.op, ops.Input) and node not in graph.inputs:
        return "it is not one of the graph's inputs"
    if isinstance(node.op, ops.Reshape) and _differ(node.size, node.inputs[0].size):
        return "it changes the number of elements"
    shape = _shape(node)
    if len(shape) != node.rank or any(map(_differ, shape, node.shape)):
        return f"its shape should be {list(shape)}"
    if len({x.dtype for x in _of_one_type(node)}) > 1:
        return "it mixes types"
    if isinstance(node.op, ops.Where) and node.inputs[0].dtype != BOOL:
        return "its condition is not boolean"
    return None


def _differ(a: Size, b: Size) -> bool:
    """Open sizes that may be equal pass, since a call is checked for that."""
    low, high = sizes.bounds(a - b)
    return low > 0 or high < 0


def _shape(node: Node) -> Shape:
    """What its op and inputs make it, as far as they decide that."""
    shapes = [x.shape for x in node.inputs]
    match op := node.op:
        case ops.Constant():
            return op.data.shape
        case ops.Anchor():
            return op.shape(*node.inputs)
        case ops.Elementwise():
            return ops.broadcast(*shapes)
        case ops.Expand():
            return ops.broadcast(*shapes, node.shape)
        case ops.Transpose():
            return tuple(shapes[0][axis] for axis in op.order)
        case ops.Narrow():
            return replaced(shapes[0], op.axis, node.shape[op.axis])
        case ops.Take():
            return replaced(shapes[0], op.axis, *shapes[1])
        case ops.Concat():
            return replaced(shapes[0], op.axis, shapes[0][op.axis] + shapes[1][op.axis])
        case ops.Pad():
            return tuple(size + sum(pair) for size, pair in zip(shapes[0], op.amounts))
    return node.shape


def _of_one_type(node: Node) -> tuple[Node, ...]:
    match node.op:
        case ops.Primitive():
            return node.inputs
        case ops.Where():
            return node, *node.inputs[1:]
        case ops.Concat() | ops.Pad() | ops.Copy():
            return node, *node.inputs
        case ops.Move():
            return node, node.inputs[0]
    return ()
