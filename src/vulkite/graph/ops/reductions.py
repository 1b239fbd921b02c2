"""Ops that sum or search along whole axes."""

from collections.abc import Sequence
from dataclasses import dataclass

from vulkite import sizes
from vulkite.graph.node import Node
from vulkite.graph.ops.anchor import (
    Anchor,
    CannotSliceError,
    InputAxes,
    Layer,
    aligned,
    one_for_each_value,
    when_large,
)
from vulkite.sizes import Shape, Size


@dataclass(frozen=True)
class AlongAxes(Anchor):
    """Each result depends on all that its first input has along `axes`."""

    axes: tuple[int, ...]

    def terms(self, node: Node) -> Size:
        return sizes.product(node.inputs[0].shape[axis] for axis in self.axes)

    def input_axes(self, node: Node, axis: int) -> InputAxes:
        if axis in self.axes:
            raise CannotSliceError
        return aligned(node, axis)

    def operations(self, node: Node) -> Size:
        return one_for_each_value(node)


@dataclass(frozen=True)
class Accumulation(AlongAxes):
    combine: str  # The primitive "add", "mul", "max" or "min".

    reads, writes, rereads = (), None, False

    def magnitude(self, node: Node, operands: Sequence[float]) -> float:
        return operands[0] * (when_large(self.terms(node)) if self.combine == "add" else 1)


class Reduce(Accumulation):
    is_wide = True

    def shape(self, *inputs: Node) -> Shape:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(inputs[0].shape))


class Scan(Accumulation):
    """A running total along one axis."""

    is_wide = False

    @property
    def axis(self) -> int:
        return self.axes[0]

    def shape(self, *inputs: Node) -> Shape:
        return inputs[0].shape


@dataclass(frozen=True)
class Normalize(AlongAxes):
    kind: str  # "softmax", "log_softmax", "standard" (as in layer norm) or "rms".
    epsilon: float

    reads, writes, rereads, is_wide = (), None, False, False

    def shape(self, *inputs: Node) -> Shape:
        return inputs[0].shape

    def magnitude(self, node: Node, operands: Sequence[float]) -> float:
        return 1 / max(when_large(self.terms(node)), 1) if self.kind == "softmax" else 1.0


@dataclass(frozen=True)
class PooledProduct(AlongAxes, Layer):
    """The squeeze of a squeeze-and-excite: an image's sums times `factor`, times weights.

    Each of the `slices` of the channels gives a partial result, which the next layer adds up.
    """

    factor: float
    slices: int

    reads, writes, rereads, is_wide = (1,), 1, True, True

    def shape(self, *inputs: Node) -> Shape:
        x, weight = inputs
        return x.shape[0], weight.shape[0], self.slices, 1

    def input_axes(self, node: Node, axis: int) -> InputAxes:
        if axis != 0:
            raise CannotSliceError
        return [0, None]

    def magnitude(self, node: Node, operands: Sequence[float]) -> float:
        return 1.0
