"""ONNX's network layers: convolution, pooling, norms and softmax."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vulkite import sizes
from vulkite.errors import UnsupportedError
from vulkite.graph import elementwise as ew
from vulkite.graph import indexing, reductions, views, windows
from vulkite.graph.node import BOOL, FLOAT32, Node, constant
from vulkite.graph.ops import Window
from vulkite.importers import layers
from vulkite.importers.onnx.known import fixed
from vulkite.importers.onnx.table import choice, lowers
from vulkite.importers.pointwise import absolute, power

Ints = Sequence[int] | None


def _windows(
    x: Node,
    kernel_shape: Sequence[Any],
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
) -> list[Window]:
    choice("auto_pad", auto_pad or "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    count = len(kernel_shape)
    pads = pads if pads and auto_pad != "VALID" else [0] * 2 * count
    columns = (
        kernel_shape,
        strides or [1] * count,
        dilations or [1] * count,
        pads[:count],
        pads[count:],
    )
    found = [Window(*values) for values in zip(*columns, strict=True)]
    if auto_pad.startswith("SAME"):
        return [w.same(size, auto_pad == "SAME_LOWER") for w, size in zip(found, x.shape[2:])]
    return found


@lowers("Conv")
def conv(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    group: int = 1,
    kernel_shape: Ints = None,
    **sliding: Any,
) -> Node:
    y = windows.conv(x, weight, _windows(x, weight.shape[2:], **sliding), group)
    return layers.scale_and_shift(y, None, bias)


@lowers("ConvTranspose")
def conv_transpose(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    auto_pad: str = "NOTSET",
    **sliding: Any,
) -> Node:
    found = _windows(x, weight.shape[2:], **sliding)
    for axis, (window, size) in enumerate(zip(found, x.shape[2:])):
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - len(found)] if output_shape else size * window.stride
            extra = output_padding[axis] if output_padding else 0
            total = (size - 1) * window.stride + window.reach + extra - wanted
            before = sizes.maximum(
                total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0
            )
            window = replace(window, before=before, after=total - before)
        found[axis] = replace(
            window, after=window.after - (output_padding[axis] if output_padding else 0)
        )
    return layers.scale_and_shift(windows.conv_transpose(x, weight, found, group), None, bias)


@lowers("MaxPool")
def max_pool(x: Node, ceil_mode: int = 0, storage_order: int = 0, **sliding: Any) -> Node:
    return windows.pool(x, "max", _windows(x, **sliding), bool(ceil_mode))


@lowers("AveragePool")
def average_pool(x: Node, ceil_mode: int = 0, count_include_pad: int = 0, **sliding: Any) -> Node:
    if ceil_mode and count_include_pad and max(sliding.get("dilations", [1])) > 1:
        raise UnsupportedError("runtimes disagree on dilation with ceil_mode and count_include_pad")
    return windows.average_pool(x, _windows(x, **sliding), bool(ceil_mode), bool(count_include_pad))


@lowers("LpPool")
def lp_pool(x: Node, p: int = 2, ceil_mode: int = 0, **sliding: Any) -> Node:
    total = windows.pool(
        power(absolute(x), constant(p)), "add", _windows(x, **sliding), bool(ceil_mode)
    )
    return power(total, constant(1 / p, FLOAT32))


@lowers("GlobalAveragePool")
def global_average_pool(x: Node) -> Node:
    return reductions.mean(x, range(2, x.rank))


lowers("GlobalMaxPool")(lambda x: reductions.reduce(x, "max", range(2, x.rank)))


@lowers("Dropout")
def dropout(
    x: Node, ratio: Any = None, training_mode: Node | None = None, seed: int = 0, *, opset: int
) -> list[Node]:
    if training_mode and not (training_mode.is_constant and not fixed(training_mode)[0]):
        raise UnsupportedError("training mode is unsupported")
    return [x, views.expand(constant(1, BOOL if opset >= 10 else x.dtype), x.shape)]


@lowers("BatchNormalization")
def batch_norm(
    x: Node,
    scale: Node,
    shift: Node,
    mean: Node,
    variance: Node,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Node:
    choice("training_mode", training_mode, 0)
    choice("spatial", spatial, 1)
    return layers.batch_norm(x, scale, shift, mean, variance, epsilon)


@lowers("InstanceNormalization")
def instance_norm(x: Node, scale: Node, shift: Node, epsilon: float = 1e-5) -> Node:
    return layers.scale_and_shift(layers.group_norm(x, x.shape[1], epsilon), scale, shift)


@lowers("GroupNormalization")
def group_norm(
    x: Node, scale: Node, shift: Node, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Node:
    # Before opset 21, the scale and shift are per group.
    owner = views.iota(x.shape[1]) / (x.shape[1] // scale.size)
    scale, shift = (views.take(vector, owner, 0) for vector in (scale, shift))
    return layers.scale_and_shift(layers.group_norm(x, num_groups, epsilon), scale, shift)


@lowers("LayerNormalization")
def layer_norm(
    x: Node,
    scale: Node,
    shift: Node | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Node]:
    axes = range(views.axis_of(x, axis), x.rank)
    y = layers.scale_and_shift(
        reductions.normalize(x, "standard", axes, epsilon), scale, shift, None
    )
    return [y, *layers.mean_and_inverse_deviation(ew.cast(x, FLOAT32), axes, epsilon)]


@lowers("RMSNormalization")
def rms_norm(
    x: Node, scale: Node, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Node:
    normal = reductions.normalize(x, "rms", range(views.axis_of(x, axis), x.rank), epsilon)
    return ew.cast(normal, scale.dtype) * scale


@lowers("LpNormalization")
def lp_normalization(x: Node, axis: int = -1, p: int = 2) -> Node:
    total = reductions.reduce(power(absolute(x), constant(p)), "add", [axis])
    return ew.where(total <= 0, 0, x / power(total, constant(1 / p, FLOAT32)))


@lowers("LRN")
def local_response_norm(
    x: Node, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Node:
    planes = views.reshape(x * x, [x.shape[0], 1, x.shape[1], -1])
    window = Window(size, before=(size - 1) // 2, after=size // 2)
    squares = views.reshape(windows.pool(planes, "add", [window, Window()]), x.shape)
    return x * power(squares * (alpha / size) + bias, constant(-beta, FLOAT32))


def _softmax_axes(x: Node, axis: int | None, opset: int) -> range:
    """Before opset 13, all the axes from `axis` on are merged."""
    first = views.axis_of(x, (1 if opset < 13 else -1) if axis is None else axis)
    return range(first, x.rank if opset < 13 else first + 1)


@lowers("Softmax")
def softmax(x: Node, axis: int | None = None, *, opset: int) -> Node:
    return reductions.normalize(x, "softmax", _softmax_axes(x, axis, opset))


@lowers("LogSoftmax")
def log_softmax(x: Node, axis: int | None = None, *, opset: int) -> Node:
    return reductions.normalize(x, "log_softmax", _softmax_axes(x, axis, opset))


@lowers("Hardmax")
def hardmax(x: Node, axis: int | None = None, *, opset: int) -> Node:
    axes = _softmax_axes(x, axis, opset)
    merged = views.reshape(x, [*x.shape[: axes.start], -1, *x.shape[axes.stop :]])
    best = indexing.arg_extreme(merged, "max", axes.start, keep=True)
    hot = ew.apply("equal", best, ew.cast(indexing.positions(merged.shape, axes.start), best.dtype))
    return views.reshape(ew.cast(hot, x.dtype), x.shape)
