"""Sliding-window ops on NCHW tensors: convolution and pooling. 1-D forms become 2-D ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from vulkite import sizes
from vulkite.errors import ModelError, UnsupportedError
from vulkite.graph import elementwise as ew
from vulkite.graph import views
from vulkite.graph.node import INT32, Node, constant, make, require
from vulkite.sizes import Size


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


Windows = Sequence[Window]


def _in_2d(op: Callable[..., Node], windows: Windows, *tensors: Node) -> Node:
    if any(x.rank != len(windows) + 2 for x in tensors):
        shapes = " and ".join(str(list(x.shape)) for x in tensors)
        raise ModelError(f"a {len(windows)}-D window does not suit {shapes}")
    if len(windows) == 1:
        lifted = (views.unsqueeze(x, [2]) for x in tensors)
        return views.squeeze(op((Window(), *windows), *lifted), [2])
    if len(windows) != 2:
        raise UnsupportedError(f"{len(windows)}-D windows are unsupported; 1-D and 2-D ones run")
    return op(tuple(windows), *tensors)


def conv(x: Node, weight: Node, windows: Windows, groups: int, fill: Node | None = None) -> Node:
    """`weight` is [outputs, inputs of a group, ...], and padding reads as the scalar `fill`."""

    def build(windows: Windows, x: Node, weight: Node) -> Node:
        outputs, group_inputs = weight.shape[:2]
        mismatch = f"weights {list(weight.shape)} in {groups} group(s) do not fit {list(x.shape)}"
        require(x.shape[1], "==", group_inputs * groups, mismatch)
        if (
            groups < 1
            or outputs % groups != 0
            or weight.shape[2:] != tuple(w.size for w in windows)
        ):
            raise ModelError(mismatch)
        shape = x.shape[0], outputs, *map(Window.outputs, windows, x.shape[2:])
        dtype = x.dtype if x.dtype.kind == "f" else INT32
        inputs = x, weight, fill or constant(0, x.dtype)
        return make("conv", inputs, shape, dtype, windows=windows, groups=groups)

    return _in_2d(build, windows, x, weight)


def conv_transpose(x: Node, weight: Node, windows: Windows, groups: int) -> Node:
    """`weight` is [inputs, outputs of a group, ...]. A window's padding crops the output.

    Outputs at the same position within a stride use the same taps. So this is an ordinary
    convolution with one set of channels for each such phase, which are then interleaved.
    """

    def build(windows: Windows, x: Node, weight: Node) -> Node:
        inputs, outputs = weight.shape[:2]
        taps, plain, lengths = [], [], []
        for axis, window in enumerate(windows, 2):
            count = -(-window.reach // window.stride)
            weight = _spread(weight, axis, window, count * window.stride)
            length = (x.shape[axis] - 1) * window.stride + window.reach
            lengths.append(length - window.before - window.after)
            require(1, "<=", lengths[-1], "padding crops the whole output")
            first = window.before // window.stride
            last = (window.before + lengths[-1] - 1) // window.stride
            plain.append(Window(count, before=count - 1 - first, after=last + 1 - x.shape[axis]))
            taps += [count, window.stride]
        weight = views.reshape(weight, [groups, inputs // groups, outputs, *taps])
        weight = views.transpose(views.flip(views.flip(weight, 3), 5), [0, 4, 6, 2, 1, 3, 5])
        y = conv(x, views.reshape(weight, [-1, *weight.shape[4:]]), plain, groups)
        batch, _, height, width = y.shape
        y = views.reshape(y, [batch, groups, taps[1], taps[3], outputs, height, width])
        y = views.transpose(y, [0, 1, 4, 5, 2, 6, 3])
        y = views.reshape(y, [batch, groups * outputs, height * taps[1], width * taps[3]])
        for axis, window in enumerate(windows, 2):
            y = views.narrow(y, axis, window.before % window.stride, lengths[axis - 2])
        return y

    return _in_2d(build, windows, x, weight)


def _spread(weight: Node, axis: int, window: Window, length: int) -> Node:
    """Write a dilated kernel's gaps out as zeros, and pad it to `length`."""

    def pad_after(x: Node, axis: int, amount: int) -> Node:
        return views.pad(x, [(0, amount * (i == axis)) for i in range(x.rank)])

    spread = pad_after(views.unsqueeze(weight, [axis + 1]), axis + 1, window.dilation - 1)
    spread = views.reshape(spread, views.replaced(weight.shape, axis, -1))
    return pad_after(views.narrow(spread, axis, 0, window.reach), axis, length - window.reach)


def pool(x: Node, combine: str, windows: Windows, ceil_mode: bool = False) -> Node:
    """`combine` ("max" or "add") over the part of each window that lies inside `x`."""

    if len(windows) == 3 and x.rank == 5:  # Each plane first, then across the planes.
        batch, channels, depth, *area = x.shape
        planes = pool(views.reshape(x, [batch, -1, *area]), combine, windows[1:], ceil_mode)
        stack = views.reshape(planes, [batch, channels, depth, -1])
        pooled = pool(stack, combine, [windows[0], Window()], ceil_mode)
        return views.reshape(pooled, [*pooled.shape[:3], *planes.shape[2:]])

    def build(windows: Windows, x: Node) -> Node:
        lengths = (w.outputs(length, ceil_mode) for w, length in zip(windows, x.shape[2:]))
        return make(
            "pool", [x], [*x.shape[:2], *lengths], x.dtype, combine=combine, windows=windows
        )

    return _in_2d(build, windows, x)


def average_pool(x: Node, windows: Windows, ceil_mode: bool, count_padding: bool) -> Node:
    total = pool(x, "add", windows, ceil_mode)
    for axis, window in enumerate(windows, 2):
        low = 0 if count_padding else window.before
        high = window.before + x.shape[axis] + (window.after if count_padding else 0)
        start = views.iota(total.shape[axis]) * window.stride

        def taps_below(limit: Size, start: Node = start, window: Window = window) -> Node:
            reached = (limit + window.dilation - 1 - start) / window.dilation
            return ew.clamp(reached, 0, window.size)

        count = ew.cast(taps_below(high) - taps_below(low), x.dtype)
        total = total * views.along(1 / count, axis, x.rank)
    return total
