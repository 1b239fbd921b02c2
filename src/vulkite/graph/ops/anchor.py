"""What an op with a kernel of its own must say about itself. None of it has a default."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence

from vulkite import sizes
from vulkite.graph.node import Node, Op
from vulkite.sizes import Shape, Size

InputAxes = Sequence[int | None]
_LARGE_DIMENSIONS: dict[str, int] = defaultdict(lambda: 4096)


class CannotSliceError(Exception):
    pass


class Anchor(Op, ABC):
    @property
    @abstractmethod
    def reads(self) -> tuple[int, ...]:
        """For its first inputs, the axis that must lie innermost. Any will do for the rest."""

    @property
    @abstractmethod
    def writes(self) -> int | None:
        """The result's innermost axis. With None, it follows the first input."""

    @property
    @abstractmethod
    def rereads(self) -> bool:
        """Whether it loads a value so often that an operand is better stored than computed."""

    @property
    @abstractmethod
    def is_wide(self) -> bool:
        """Whether its results are sums that stay in fp32 among fp16 layers."""

    @abstractmethod
    def shape(self, *inputs: Node) -> Shape: ...

    @abstractmethod
    def input_axes(self, node: Node, axis: int) -> InputAxes:
        """The axis of each input that runs alongside the result's, or None if it has none.

        It raises `CannotSliceError` where a slice of the result needs more than those slices.
        """

    @abstractmethod
    def operations(self, node: Node) -> Size:
        """A multiply-add counts as two."""

    @abstractmethod
    def magnitude(self, node: Node, operands: Sequence[float]) -> float:
        """A rough size of its results, from those of its operands."""


class Layer(Anchor):
    """An anchor that multiplies, and so runs in fp16 when that is asked for."""


def aligned(node: Node, axis: int) -> list[int | None]:
    """The input axes of an op that broadcasts."""
    from_end = node.rank - axis
    return [
        x.rank - from_end if x.rank >= from_end and x.shape[-from_end] != 1 else None
        for x in node.inputs
    ]


def one_for_each_value(node: Node) -> Size:
    """The operations of an op that does little with each value that it takes in or gives."""
    return sizes.maximum((node.inputs[0] if node.inputs else node).size, node.size)


def when_large(size: Size) -> int:
    """`size` with each open dimension large, which is when sums overflow."""
    return sizes.evaluate(size, _LARGE_DIMENSIONS)
