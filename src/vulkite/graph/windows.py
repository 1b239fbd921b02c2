"""Sliding-window ops on NCHW tensors: convolution and pooling. Other ranks become 2-D."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from vulkite import sizes
from vulkite.errors import ModelError, UnsupportedError
from vulkite.graph import elementwise as ew
from vulkite.graph import ops, views
from vulkite.graph.indexing import arg_extreme, positions
from vulkite.graph.node import (
    BOOL,
    INT32,
    INT64,
    Node,
    constant,
    is_uniform,
    make_anchor,
    require,
)
from vulkite.graph.ops import Window
from vulkite.graph.ranges import known_within
from vulkite.graph.reductions import neutral
from vulkite.sizes import Size

Windows = Sequence[Window]


def _in_2d(op: Callable[..., Node], windows: Windows, *tensors: Node) -> Node:
    if any(x.rank != len(windows) + 2 for x in tensors):
        shapes = " and ".join(str(list(x.shape)) for x in tensors)
        raise ModelError(f"a {len(windows)}-D window does not suit {shapes}")
    if len(windows) == 1:
        lifted = (views.unsqueeze(x, [2]) for x in tensors)
        return views.squeeze(op((Window(), *windows), *lifted), [2])
    if len(windows) != 2:
        raise UnsupportedError(f"its {len(windows)}-D form is unsupported")
    return op(tuple(windows), *tensors)


def taps_of(x: Node, axis: int, window: Window, fill: ew.Operand, ceil_mode: bool = False) -> Node:
    """`axis` replaced by two: the window's place, and its taps. Padding reads as `fill`."""
    grid = window.outputs(x.shape[axis], ceil_mode), window.size
    padded = views.pad_along(x, axis, window.before, window.after + window.stride * ceil_mode, fill)
    at = positions(grid, 0) * window.stride + positions(grid, 1) * window.dilation
    return views.take(padded, at, axis)


def conv(
    x: Node,
    weight: Node,
    windows: Windows,
    groups: int,
    fill: Node | None = None,
    used: Node | None = None,
) -> Node:
    """`weight` is [outputs, inputs of a group, ...], and padding reads as the scalar `fill`.

    A 2-D weight is a gap where it is not `used`: a zero that not even a NaN gets through.
    """
    if x.dtype.kind != "f" and (x.dtype.itemsize > 1 or x.dtype == BOOL):
        raise UnsupportedError(f"convolving {x.dtype} is unsupported; use floats or 8-bit integers")
    if len(windows) == 3 and x.rank == weight.rank == 5:  # Taps across planes become channels.
        planes = views.transpose(taps_of(x, 2, windows[0], fill or 0), [0, 2, 1, 3, 4, 5])
        batch, depth, channels, taps, *area = planes.shape
        planes = views.reshape(planes, [batch * depth, channels * taps, *area])
        weight = views.reshape(weight, [weight.shape[0], -1, *weight.shape[3:]])
        y = conv(planes, weight, windows[1:], groups, fill)
        return views.swap_axes(views.reshape(y, [batch, depth, *y.shape[1:]]), 1, 2)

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
        dtype = x.dtype if x.dtype.kind == "f" else INT32
        gaps = used if used and x.dtype.kind == "f" and not is_uniform(used, True) else None
        inputs = x, weight, fill or constant(0, x.dtype), gaps or constant(True)
        return make_anchor(ops.Conv(tuple(windows), groups), inputs, dtype)

    return _in_2d(build, windows, x, weight)


def has_gaps(conv: Node) -> bool:
    return not is_uniform(conv.inputs[3], True)


def conv_transpose(x: Node, weight: Node, windows: Windows, groups: int) -> Node:
    """`weight` is [inputs, outputs of a group, ...]. A window's padding crops the output.

    Outputs at the same position within a stride use the same taps. So this is an ordinary
    convolution with one set of channels for each such phase, which are then interleaved.
    """

    def build(windows: Windows, x: Node, weight: Node) -> Node:
        inputs, outputs = weight.shape[:2]
        taps, plain, lengths = [], [], []
        used = constant(np.ones([1, 1, *(window.size for window in windows)], bool))
        for axis, window in enumerate(windows, 2):
            count = -(-window.reach // window.stride)
            weight, used = (_spread(w, axis, window, count * window.stride) for w in (weight, used))
            length = (x.shape[axis] - 1) * window.stride + window.reach
            lengths.append(length - window.before - window.after)
            require(1, "<=", lengths[-1], "padding crops the whole output")
            first = window.before // window.stride
            last = (window.before + lengths[-1] - 1) // window.stride
            plain.append(Window(count, before=count - 1 - first, after=last + 1 - x.shape[axis]))
            taps += [count, window.stride]

        def by_phase(weight: Node, group_inputs: Size) -> Node:
            weight = views.reshape(weight, [groups, group_inputs, outputs, *taps])
            weight = views.transpose(views.flip(views.flip(weight, 3), 5), [0, 4, 6, 2, 1, 3, 5])
            return views.reshape(weight, [-1, *weight.shape[4:]])

        used = by_phase(views.expand(used, [groups, outputs, *used.shape[2:]]), 1)
        y = conv(x, by_phase(weight, inputs // groups), plain, groups, used=used)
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
    spread = views.pad_along(views.unsqueeze(weight, [axis + 1]), axis + 1, 0, window.dilation - 1)
    spread = views.reshape(spread, views.replaced(weight.shape, axis, -1))
    return views.pad_along(
        views.narrow(spread, axis, 0, window.reach), axis, 0, length - window.reach
    )


def pool(x: Node, combine: str, windows: Windows, ceil_mode: bool = False) -> Node:
    """`combine` ("max" or "add") over the part of each window that lies inside `x`."""

    if len(windows) == 3 and x.rank == 5:  # Each plane first, then across the planes.
        batch, channels, depth, *area = x.shape
        planes = pool(views.reshape(x, [batch, -1, *area]), combine, windows[1:], ceil_mode)
        stack = views.reshape(planes, [batch, channels, depth, -1])
        pooled = pool(stack, combine, [windows[0], Window()], ceil_mode)
        return views.reshape(pooled, [*pooled.shape[:3], *planes.shape[2:]])

    def build(windows: Windows, x: Node) -> Node:
        return make_anchor(ops.Pool(tuple(windows), combine, bool(ceil_mode)), [x], x.dtype)

    return _in_2d(build, windows, x)


def max_pool_indices(x: Node, windows: Windows, ceil_mode: bool) -> Node:
    """Where each window's first maximum lies in its flattened channel."""
    area = x.shape[2:]
    for axis, window in reversed([*enumerate(windows, 2)]):
        x = taps_of(x, axis, window, neutral("max", x.dtype), ceil_mode)
    x = views.transpose(x, [0, 1, *range(2, x.rank, 2), *range(3, x.rank, 2)])
    shape, count = x.shape[: 2 + len(area)], math.prod(window.size for window in windows)
    tap = ew.cast(arg_extreme(views.reshape(x, [*shape, count]), "max", -1, keep=False), INT32)
    flat = constant(0, INT32)
    for axis, (window, size) in enumerate(zip(windows, area), 2):
        count //= window.size
        start = positions(shape, axis) * window.stride - window.before
        # Padding wins only a tie, in which the first real tap has the same value.
        first_real = ew.maximum(window.dilation - 1 - start, 0) / window.dilation
        flat = flat * size + start + ew.maximum(tap / count, first_real) * window.dilation
        tap = tap - tap / count * count
    return known_within(ew.cast(flat, INT64), 0, sizes.product(area) - 1)


def average_pool(x: Node, windows: Windows, ceil_mode: bool, count_padding: bool) -> Node:
    total, counts = pool(x, "add", windows, ceil_mode), []
    for axis, window in enumerate(windows, 2):
        low = 0 if count_padding else window.before
        high = window.before + x.shape[axis] + (window.after if count_padding else 0)
        start = views.iota(total.shape[axis]) * window.stride

        def taps_below(limit: Size, start: Node = start, window: Window = window) -> Node:
            reached = (limit + window.dilation - 1 - start) / window.dilation
            return ew.clamp(reached, 0, window.size)

        count = ew.cast(taps_below(high) - taps_below(low), x.dtype)
        counts.append(views.along(count, axis, x.rank))
    if x.dtype.kind != "f":
        return reduce(ew.div, counts, total)
    return reduce(ew.mul, (1 / count for count in counts), total)


def always_has_pixels(conv: Node) -> bool:
    """Whether its image is never empty, so that a kernel may read a pixel in place of padding."""
    return all(
        sizes.surely_at_most(1, size) or sizes.surely_at_most(w.before + w.after, w.reach - 1)
        for w, size in zip(ops.Conv.of(conv).windows, conv.inputs[0].shape[2:])
    )
