"""ONNX's network layers: convolution, pooling, norms, resizing and attention."""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from vulkite import sizes
from vulkite.errors import ModelError, UnsupportedError
from vulkite.graph import elementwise as ew
from vulkite.graph import indexing, reductions, resize, views, windows
from vulkite.graph.node import BOOL, FLOAT32, Node, constant, require
from vulkite.graph.windows import Window
from vulkite.importers import layers
from vulkite.importers.onnx.known import fixed, known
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
    return ew.where(total > 0, x / power(total, constant(1 / p, FLOAT32)), 0)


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


@lowers("Resize")
def resize_op(
    x: Node,
    roi: Node | None = None,
    scales: Node | None = None,
    lengths: Node | None = None,
    *,
    opset: int,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    axes: Ints = None,
    keep_aspect_ratio_policy: str = "stretch",
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
) -> Node:
    if opset < 11:
        assert roi is not None
        return upsample(x, roi, mode)
    choice("mode", mode, "nearest", "linear", "cubic")
    along = [views.axis_of(x, axis) for axis in axes or range(x.rank)]
    if lengths is not None and lengths.size != 0:
        scalings = _to_lengths(x, along, known(lengths), keep_aspect_ratio_policy)
    elif scales is not None:
        scalings = _by_scales(x, along, fixed(scales))
    else:
        raise ModelError("it has neither scales nor sizes")
    if mode != "nearest" and (antialias or exclude_outside):
        options = cubic_coeff_a, bool(antialias), bool(exclude_outside)
        return resize.filtered(x, scalings, mode, coordinate_transformation_mode, *options)
    return resize.resize(
        x, scalings, mode, coordinate_transformation_mode, nearest_mode, cubic_coeff_a
    )


@lowers("Upsample")
def upsample(x: Node, scales: Node | list[float], mode: str = "nearest") -> Node:
    choice("mode", mode, "nearest", "linear", "bilinear")
    scalings = _by_scales(x, range(x.rank), fixed(scales))
    return resize.resize(x, scalings, mode.removeprefix("bi"), "asymmetric", "simple")


def _by_scales(x: Node, axes: Sequence[int], scales: list[float]) -> dict[int, resize.Scaling]:
    found = {}
    for axis, scale in zip(axes, scales, strict=True):
        found[axis] = resize.Scaling.by(size := x.shape[axis], scale)
        if isinstance(size, int):  # Runtimes take this product in single precision.
            found[axis] = replace(found[axis], length=int(np.float32(size) * np.float32(scale)))
        elif scale * sizes.evaluate(found[axis].down) < sizes.evaluate(found[axis].up) * (
            1 - 2**-25
        ):
            # Where the product is whole, it may then come out just below that.
            require(1, "<=", size * found[axis].up % found[axis].down, "its scale is inexact")
    return found


def _to_lengths(
    x: Node, axes: list[int], lengths: list[Any], policy: str
) -> dict[int, resize.Scaling]:
    if policy == "stretch":
        return {a: resize.Scaling(n, n, x.shape[a]) for a, n in zip(axes, lengths, strict=True)}
    own: list[Any] = [x.shape[axis] for axis in axes]
    scale = (min if policy == "not_larger" else max)(map(Fraction, lengths, own))
    return {
        axis: resize.Scaling(math.floor(size * scale + Fraction(1, 2)), *scale.as_integer_ratio())
        for axis, size in zip(axes, own)
    }


@lowers("GridSample")
def grid_sample(
    x: Node, grid: Node, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Node:
    choice("mode", mode.removeprefix("bi"), "nearest", "linear", "cubic")
    choice("padding_mode", padding_mode, "zeros", "border", "reflection")
    return resize.grid_sample(x, grid, mode.removeprefix("bi"), padding_mode, bool(align_corners))
