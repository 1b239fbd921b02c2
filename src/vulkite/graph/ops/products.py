"""Matrix products, and attention."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from vulkite import sizes
from vulkite.graph.node import Node
from vulkite.graph.ops.anchor import CannotSliceError, InputAxes, Layer, aligned, when_large
from vulkite.graph.ops.elementwise import broadcast
from vulkite.sizes import Shape, Size

# Which rows have weights of zero where softmax gives NaN: "none", those that are wholly "masked"
# with minus infinity, or "all".
Zeroed = Literal["none", "masked", "all"]


@dataclass(frozen=True)
class Matmul(Layer):
    is_wide: bool = field(default=False, kw_only=True)  # So is one part of a long product.

    reads, writes, rereads = (-1, -2), -1, True

    def shape(self, *inputs: Node) -> Shape:
        a, b = inputs
        return *broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]

    def input_axes(self, node: Node, axis: int) -> InputAxes:
        left, right = aligned(node, axis)
        from_end = node.rank - axis
        return [None if from_end == 1 else left, None if from_end == 2 else right]

    def operations(self, node: Node) -> Size:
        return 2 * node.size * node.inputs[0].shape[-1]

    def magnitude(self, node: Node, operands: Sequence[float]) -> float:
        """At worst, as in linear attention, all its terms have one sign."""
        return operands[0] * operands[1] * when_large(node.inputs[0].shape[-1])


@dataclass(frozen=True)
class NormedMatmul(Matmul):
    """A product in which each left row is divided by `sqrt(its variance + epsilon)`."""

    epsilon: float


@dataclass(frozen=True)
class Attention(Layer):
    """`softmax(where(kept, query @ key.T * scale, 0) + bias) @ value`.

    Its inputs are the query, key, value, bias and kept.
    """

    scale: float
    zeroed: Zeroed

    reads, writes, rereads, is_wide = (-1, -1, -1), -1, True, False

    def shape(self, *inputs: Node) -> Shape:
        query, _, value, *_ = inputs
        return *broadcast(*(x.shape[:-2] for x in inputs)), query.shape[-2], value.shape[-1]

    def input_axes(self, node: Node, axis: int) -> InputAxes:
        if axis == node.rank - 1:
            raise CannotSliceError
        query, _, _, *masks = axes = aligned(node, axis)
        return [query, None, None, *masks] if axis == node.rank - 2 else axes

    def operations(self, node: Node) -> Size:
        query, key, *_ = node.inputs
        scores = sizes.product(node.shape[:-1]) * key.shape[-2]
        return 2 * scores * (query.shape[-1] + node.shape[-1])

    def magnitude(self, node: Node, operands: Sequence[float]) -> float:
        return operands[2]
