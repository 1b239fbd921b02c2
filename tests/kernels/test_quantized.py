"""int8 layers, against exact arithmetic and ONNX Runtime."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import vulkite
from tests.support import (
    assert_matches,
    graph_of,
    integers,
    node,
    onnx_model,
    ops,
    random,
    run_onnx,
    run_onnxruntime,
)
from vulkite import planner, targets
from vulkite.runtime import device

pytestmark = pytest.mark.kernels
X_SCALE, Y_SCALE = np.float32(0.0213), np.float32(0.0517)


def assert_within_a_step(actual, exact_steps, zero):
    """`exact_steps` is the unrounded result in double precision."""
    limits, exact_steps = np.iinfo(actual.dtype), np.asarray(exact_steps)
    expected = np.clip(np.round(exact_steps) + int(zero), limits.min, limits.max)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= 1
    tie = np.abs(exact_steps % 1 - 0.5) < 1e-9
    assert ((actual == expected) | tie).mean() >= 0.999
    assert len(np.unique(expected)) > 8


def real(values, scale, zero):
    return torch.from_numpy((values.astype(np.float64) - zero) * scale)


def between(nodes, x, zero, constants=None, y_scale=Y_SCALE):
    """`nodes` compute "r" from "f", between dequantizing "x" and quantizing "y"."""
    nodes = [node("DequantizeLinear", "x xs z", "f"), *nodes, node("QuantizeLinear", "r ys z")]
    shared = {"xs": X_SCALE, "ys": y_scale, "z": x.dtype.type(zero)}
    return onnx_model(nodes, {"x": x}, shared | (constants or {}))


def layer_case(op, x, w, zero, w_zero=0, axis=0, groups=1, tail=(), **attributes):
    """A QDQ layer with per-channel weights and a bias; the model, and its real operands."""
    channels = w.shape[axis]
    scales = (np.linspace(0.5, 1, channels) / (40 * (w.size / channels) ** 0.5)).astype("f")
    zeros = np.broadcast_to(w_zero, channels).astype(w.dtype)
    bias_scales = np.tile(scales, groups) * X_SCALE
    bias = integers(np.int8, len(bias_scales)).astype(np.int32) * 50
    nodes = [
        node("DequantizeLinear", "w ws wz", "wf", axis=axis),
        node("DequantizeLinear", "b bs", "bf", axis=0),
        node(op, "f wf bf", "t" if tail else "r", **attributes),
        *tail,
    ]
    constants = {"w": w, "ws": scales, "wz": zeros, "b": bias, "bs": bias_scales}
    constants |= {"zero": np.float32(0), "six": np.float32(2)}
    along = [-1 if each == axis else 1 for each in range(w.ndim)]
    operands = (
        real(x, X_SCALE, zero),
        real(w, scales.reshape(along), zeros.reshape(along)),
        real(bias, bias_scales, 0),
    )
    return between(nodes, x, zero, constants), operands


def layer_steps(model):
    return [(step.op, step.dtype) for step in model.steps if step.op != "elementwise"]


@pytest.mark.parametrize(
    ("dtype", "zero", "channels", "stride", "dilation", "groups"),
    [
        (np.int8, -128, 3, (2, 2), 1, 1),
        (np.uint8, 121, 13, (1, 1), 2, 1),
        (np.uint8, 0, 22, (3, 2), 1, 1),
        (np.int8, 5, 32, (1, 3), 1, 2),
        (np.int8, -9, 15, (2, 1), 1, 3),
        (np.uint8, 77, 18, (2, 1), 2, 18),
    ],
)
@pytest.mark.parametrize("asymmetric", [False, True])
def test_convolution(dtype, zero, channels, stride, dilation, groups, asymmetric):
    x = integers(dtype, 2, channels, 13, 15)
    w = integers(np.uint8 if asymmetric else np.int8, 18, channels // groups, 3, 3)
    w_zero = 100 + np.arange(18) if asymmetric else 0
    attributes = {
        "strides": stride,
        "dilations": [dilation] * 2,
        "pads": [2, 1, 2, 1],
        "group": groups,
    }
    proto, operands = layer_case("Conv", x, w, zero, w_zero, **attributes)
    model = vulkite.compile(proto)
    assert_within_a_step(
        model(x), F.conv2d(*operands, stride, (2, 1), dilation, groups) / Y_SCALE, zero
    )
    assert {dtype for _, dtype in layer_steps(model)} == {"int8"}


@pytest.mark.parametrize("w_zero", [0, 9])
def test_transposed_convolution(w_zero):
    x, w = integers(np.uint8, 1, 10, 7, 9), integers(np.int8, 10, 8, 3, 4)
    proto, operands = layer_case(
        "ConvTranspose", x, w, 99, w_zero, axis=1, strides=[2, 3], pads=[1, 0, 1, 0]
    )
    model = vulkite.compile(proto)
    assert_within_a_step(model(x), F.conv_transpose2d(*operands, (2, 3), (1, 0)) / Y_SCALE, 99)
    assert set(layer_steps(model)) == {("conv2d", "int8")}


def test_linear():
    x, w = integers(np.int8, 50, 131), integers(np.int8, 43, 131)
    proto, operands = layer_case("Gemm", x, w, -3, transB=1)
    model = vulkite.compile(proto)
    assert_within_a_step(model(x), F.linear(*operands) / Y_SCALE, -3)
    assert layer_steps(model) == [("matmul", "int8")]


def test_a_product_of_two_activations():
    x = integers(np.uint8, 3, 30, 30)
    model = vulkite.compile(between([node("MatMul", "f f", "r")], x, 131, y_scale=np.float32(0.31)))
    assert_within_a_step(
        model(x), real(x, X_SCALE, 131) @ real(x, X_SCALE, 131) / np.float32(0.31), 131
    )
    assert ("matmul", "int8") in layer_steps(model)


def requantized(x):
    return (x / Y_SCALE).round().clamp(-128 + 20, 127 + 20) * Y_SCALE


ROUNDED = [node("QuantizeLinear", "t ys z", "q"), node("DequantizeLinear", "q ys z", "d")]


@pytest.mark.parametrize(
    ("tail", "function"),
    [
        ([node("Relu", "t", "r")], lambda y, x: y.relu()),
        ([node("Clip", "t zero six", "r")], lambda y, x: y.clamp(0, 2)),
        ([*ROUNDED, node("HardSwish", "d", "r")], lambda y, x: F.hardswish(requantized(y))),
        (
            [*ROUNDED, node("Sigmoid", "d", "s"), node("Mul", "d s", "r")],
            lambda y, x: F.silu(requantized(y)),
        ),
        ([*ROUNDED, node("Add", "d f", "r")], lambda y, x: requantized(y) + x),
    ],
)
def test_epilogues_keep_the_models_rounding(tail, function):
    x, w = integers(np.int8, 2, 16, 12, 12), integers(np.int8, 16, 16, 3, 3)
    proto, operands = layer_case("Conv", x, w, -20, tail=tail, pads=[1] * 4)
    model = vulkite.compile(proto)
    assert_within_a_step(
        model(x), function(F.conv2d(*operands, padding=1), operands[0]) / Y_SCALE, -20
    )
    assert ops(model) == ["elementwise", "conv2d", "elementwise"]


@pytest.mark.parametrize(
    ("nodes", "function"),
    [
        ([node("Mul", "f f", "r")], lambda x: x * x),
        (
            [node("Tanh", "f", "t"), node("Concat", "f t", "r", axis=1)],
            lambda x: torch.cat([x, x.tanh()], 1),
        ),
        (
            [node("AveragePool", "f", "r", kernel_shape=[3, 3], pads=[1] * 4)],
            lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
        ),
        ([node("GlobalAveragePool", "f", "r")], lambda x: x.mean((2, 3), keepdim=True)),
        (
            [node("Resize", "f _ two", "r", mode="linear")],
            lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
        ),
    ],
)
def test_other_ops_dequantize_as_they_load(nodes, function):
    x = integers(np.uint8, 8, 21, 5, 3)
    model = vulkite.compile(between(nodes, x, 90, {"two": np.float32([1, 1, 2, 2])}))
    assert_within_a_step(model(x), function(real(x, X_SCALE, 90)) / Y_SCALE, 90)
    assert {step.dtype for step in model.steps} == {"int8"}


@pytest.mark.parametrize("channels", [3, 4, 64, 68, 128, 256, 1000])
@pytest.mark.parametrize(
    ("size", "padding", "dilation", "ceil"), [(2, 0, 1, True), (3, 1, 2, False)]
)
def test_max_pool_is_exact(channels, size, padding, dilation, ceil):
    x = integers(np.int8, 1, channels, 7, 9) | np.int8(-128)  # All negative.
    attributes = {
        "strides": [2, 2],
        "pads": [padding] * 4,
        "dilations": [dilation] * 2,
        "ceil_mode": ceil,
    }
    model = vulkite.compile(
        between(
            [node("MaxPool", "f", "r", kernel_shape=[size] * 2, **attributes)],
            x,
            3,
            y_scale=X_SCALE,
        )
    )
    np.testing.assert_array_equal(
        model(x), F.max_pool2d(torch.tensor(x).float(), size, 2, padding, dilation, ceil)
    )
    pool = model.steps[1]
    assert (pool.op, pool.dtype, pool.needs.shared_bytes) == ("max_pool2d", "int8", 0)
    assert pool.config["lanes"] <= 16


@pytest.mark.parametrize("groups", [1, 12])
@pytest.mark.parametrize("target", ["baseline", "mali-g610", "adreno-740"])
def test_each_core_needs_only_its_own_features(target, groups):
    x, w = integers(np.uint8, 1, 12, 19, 11), integers(np.int8, 12, 12 // groups, 3, 3)
    proto, operands = layer_case("Conv", x, w, 40, group=groups, pads=[1] * 4)
    program = planner.plan(graph_of(proto), targets.named(target))
    opened = device.open_device()
    if target == "baseline":  # With the features off, the validation layer objects to any use.
        bare = replace(
            opened.physical, info=replace(opened.info, features=()), extensions=(), features=()
        )
        opened = device.Device(bare)
    y = vulkite.Model(program, opened)(x)
    assert_within_a_step(y, F.conv2d(*operands, padding=1, groups=groups) / Y_SCALE, 40)
    if groups == 1:
        assert program.steps[1].config["core"] == ("integer" if target == "baseline" else "dot")


@pytest.mark.parametrize(("dtype", "zero"), [(np.int8, 0), (np.uint8, 119)])
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_weight_only_stays_8_bit(dtype, zero, precision):
    x, w, scales = (
        random(1, 64, 5, 5),
        integers(dtype, 64, 64, 3, 3),
        np.linspace(0.01, 0.02, 64, dtype="f"),
    )
    nodes = [node("DequantizeLinear", "w s z", "f", axis=0), node("Conv", "x f")]
    proto = onnx_model(nodes, {"x": x}, {"w": w, "s": scales, "z": np.full(64, zero, dtype)})
    model = vulkite.compile(proto, precision=precision)
    assert_matches(model(x), run_onnxruntime(proto, {"x": x}), 1.5e-3 if precision else 1e-5)
    assert model.memory["weights"] < 1.3 * w.size


def test_dequantizing_bytes():
    x = np.uint8([0, 1, 99, 100, 101, 200, 255])
    y = run_onnx(
        node("DequantizeLinear", "x s z"), {"x": x}, {"s": np.float32(0.5), "z": np.uint8(100)}
    )
    assert y.tolist() == [-50, -49.5, -0.5, 0, 0.5, 50, 77.5]


@pytest.mark.parametrize("target", [None, "baseline"])
def test_halves_round_to_even(target):
    x, constants = (
        np.float32([0.5, 1.5, 2.5, -0.5, -1.5, 1e9, -1e9]),
        {"s": np.float32(1), "z": np.int8(3)},
    )
    y = run_onnx(node("QuantizeLinear", "x s z"), {"x": x}, constants, target=target)
    assert y.tolist() == [3, 5, 5, 3, 1, 127, -128]


@pytest.mark.parametrize("target", [None, "baseline"])
def test_padding_stands_for_real_zero(target):
    nodes = [
        node("QuantizeLinear", "x half xz", "q"),
        node("DequantizeLinear", "q half xz", "f"),
        node("DequantizeLinear", "w ws", "wf", axis=0),
        node("Conv", "f wf", "t", pads=[1] * 4),
        node("QuantizeLinear", "t half yz", "u"),
        node("DequantizeLinear", "u half yz"),
    ]
    constants = {"half": np.float32(0.5), "xz": np.uint8(128), "yz": np.uint8(10)}
    constants |= {"w": np.full((2, 1, 3, 3), 2, np.int8), "ws": np.float32([0.5, 0.25])}
    x, taps = np.ones((1, 1, 3, 3), "f"), np.array([[4, 6, 4], [6, 9, 6], [4, 6, 4]])
    model = vulkite.compile(onnx_model(nodes, {"x": x}, constants), target=target)
    np.testing.assert_array_equal(model(x)[0], [taps, taps / 2])
    assert layer_steps(model) == [("conv2d", "int8")]


def test_operator_form():
    nodes = [
        node("QLinearConv", "x xs xz w ws wz one mid", "c"),
        node("com.microsoft.QLinearAdd", "c one mid c one mid one mid"),
    ]
    constants = {
        "xs": np.float32(0.5),
        "xz": np.uint8(120),
        "one": np.float32(1),
        "mid": np.uint8(128),
    }
    constants |= {"w": np.full((1, 1, 1, 1), 4, np.int8), "ws": np.float32(0.25), "wz": np.int8(0)}
    conv, total = run_onnx(nodes, {"x": np.uint8([[[[100, 140]]]])}, constants, outputs="c y")
    assert (conv.ravel().tolist(), total.ravel().tolist()) == ([118, 138], [108, 148])


@pytest.mark.parametrize(
    ("scale", "zero", "attributes", "message"),
    [
        (0, np.int8(0), {}, "positive and finite"),
        (np.nan, np.int8(0), {}, "positive and finite"),
        (1, np.int32(300), {}, "does not fit int8"),
        ([1, 1, 1], np.int8([0, 0, 0]), {"axis": 1}, "3 scales do not fit axis 1"),
        ([1, 1], np.int8([0, 0]), {"axis": 5}, "axis 5"),
        ([[1, 1], [1, 1]], np.zeros((2, 2), np.int8), {"block_size": 2}, "grouped scales"),
    ],
)
def test_bad_parameters_are_refused_by_name(scale, zero, attributes, message):
    op = node("DequantizeLinear", "x s z", name="the_culprit", **attributes)
    with pytest.raises(vulkite.ModelError, match=f"{message}.*the_culprit"):
        run_onnx(op, {"x": integers(np.int8, 2, 4)}, {"s": np.float32(scale), "z": zero})


def test_fp16_does_not_round_a_sum_before_it_is_quantized():
    nodes = [
        node("DequantizeLinear", "x step", "a"),
        node("DequantizeLinear", "w step", "b"),
        node("ConvTranspose", "a b", "c", strides=[2, 2]),
        node("QuantizeLinear", "c step zero", "d"),
        node("ConvInteger", "d w2"),
    ]
    constants = {"w": integers(np.int8, 6, 3, 3, 3), "w2": np.ones((1, 3, 1, 1), np.int8)}
    constants |= {"step": np.float32(1 / 256), "zero": np.uint8(128)}
    feeds = {"x": integers(np.int8, 1, 6, 20, 20)}
    proto = onnx_model(nodes, feeds, constants)
    expected = run_onnxruntime(proto, feeds, optimize=False)
    np.testing.assert_array_equal(vulkite.compile(proto, precision="fp16")(**feeds), expected)
