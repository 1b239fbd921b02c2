"""Ops that slide a window over the last two axes of an NCHW tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from vulkite import sizes
from vulkite.errors import ModelError
from vulkite.graph.node import Node, require
from vulkite.graph.ops.anchor import (
    Anchor,
    CannotSliceError,
    InputAxes,
    Layer,
    aligned,
    one_for_each_value,
)
from vulkite.sizes import Shape, Size

_LONGEST = 1 << 20

Matrix = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Window:
    """How a window slides along one axis."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: Size = 0
    after: Size = 0

    def __post_init__(self) -> None:
        if min(self.size, self.stride, self.dilation) < 1:
            raise ModelError("a kernel size, stride or dilation is below 1")
        if max(self.reach, self.stride) > _LONGEST:
            raise ModelError(f"a window or its stride spans more than {_LONGEST:,} values")

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def source(self, output: Size, tap: Size) -> Size:
        return output * self.stride + tap * self.dilation - self.before

    def outputs(self, length: Size, ceil_mode: bool = False) -> Size:
        room = length + self.before + self.after - self.reach
        count = room // self.stride + 1
        if ceil_mode:  # A window may hang over the end, but must start before the end padding.
            starts = sizes.ceil_div(length + self.before, self.stride)
            count = sizes.minimum(sizes.ceil_div(room, self.stride) + 1, starts)
        require(1, "<=", count, f"a window of {self.reach} does not fit an input of {length}")
        return count

    def same(self, length: Size, more_before: bool = False) -> "Window":
        """Padded to give `ceil(length / stride)` outputs."""
        covered = (sizes.ceil_div(length, self.stride) - 1) * self.stride + self.reach
        total = sizes.maximum(covered - length, 0)
        before = total - total // 2 if more_before else total // 2
        return replace(self, before=before, after=total - before)


@dataclass(frozen=True)
class Windowed(Anchor):
    """`graph.slicing` cuts rows and columns by narrowing the windows' padding."""

    windows: tuple[Window, ...]

    writes, rereads = 1, True

    @property
    def taps(self) -> int:
        return math.prod(window.size for window in self.windows)


@dataclass(frozen=True)
class Conv(Windowed, Layer):
    """Its inputs are the image, the weights, the padding's value, and which weights are used."""

    groups: int
    surplus: Size = 0  # Outputs of the weights that are left out, where groups were merged.

    reads, is_wide = (1, 1), False

    def shape(self, *inputs: Node) -> Shape:
        x, weight, *_ = inputs
        area = map(Window.outputs, self.windows, x.shape[2:])
        return x.shape[0], weight.shape[0] - self.surplus, *area

    def input_axes(self, node: Node, axis: int) -> InputAxes:
        if axis == 0:
            return [0, None, None, None]
        if axis != 1 or self.groups != 1:
            raise CannotSliceError
        return [None, 0, None, 0 if node.inputs[3].rank else None]

    def operations(self, node: Node) -> Size:
        return 2 * node.size * sizes.product(node.inputs[1].shape[1:])

    def magnitude(self, node: Node, operands: Sequence[float]) -> float:
        return 1.0


@dataclass(frozen=True)
class Pool(Windowed):
    combine: str  # "max" or "add", over the part of each window that lies inside the image.
    ceil_mode: bool
    is_wide: bool = False  # So is the first half of a pool in two steps.

    reads = (1,)

    def shape(self, *inputs: Node) -> Shape:
        [x] = inputs
        area = (w.outputs(length, self.ceil_mode) for w, length in zip(self.windows, x.shape[2:]))
        return *x.shape[:2], *area

    def input_axes(self, node: Node, axis: int) -> InputAxes:
        return _for_each_plane(node, axis)

    def operations(self, node: Node) -> Size:
        return one_for_each_value(node)

    def magnitude(self, node: Node, operands: Sequence[float]) -> float:
        return operands[0] * (self.taps if self.combine == "add" else 1)


@dataclass(frozen=True)
class WinogradTransform(Anchor):
    """`matrix @ patch @ matrix.T` for each patch of an image, side by side and cut to `area`.

    Its inputs are the image, and what to multiply each image's or channel's results by.
    """

    patches: tuple[Window, ...]
    factors: tuple[Matrix, ...]  # Sparse matrices, in the order that they apply, which make it up.
    area: Shape

    reads, writes, rereads, is_wide = (1,), 1, True, False

    def shape(self, *inputs: Node) -> Shape:
        return *inputs[0].shape[:2], *self.area

    def input_axes(self, node: Node, axis: int) -> InputAxes:
        return _for_each_plane(node, axis)

    def operations(self, node: Node) -> Size:
        return one_for_each_value(node)

    def magnitude(self, node: Node, operands: Sequence[float]) -> float:
        return 1.0


def _for_each_plane(node: Node, axis: int) -> InputAxes:
    if axis >= 2:
        raise CannotSliceError
    return aligned(node, axis)
