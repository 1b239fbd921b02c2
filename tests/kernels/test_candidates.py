"""Every configuration of every kernel, on sizes just off its tiles' edges."""

import itertools
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests import checked
from tests.support import (
    TOLERANCE,
    Function,
    assert_matches,
    candidates_of,
    graph_of,
    integers,
    needs,
    node,
    onnx_model,
    random,
    run_onnxruntime,
    sampled,
    tensors,
    with_config,
)
from vulkite.kernels import attention
from vulkite.kernels.gemm import lean

pytestmark = pytest.mark.kernels


def float_case(module, *inputs):
    inputs = tensors(*inputs)
    with torch.no_grad():
        return graph_of(module.eval(), *inputs), inputs, module(*inputs)


def integer_case(op, x, w, **attributes):
    """Integer sums are exact, so any slip shows."""
    constants = {"w": w, "zero": np.array(7, x.dtype)}
    model = onnx_model(node(op, "x w zero", **attributes), {"x": x}, constants)
    return graph_of(model), (x,), run_onnxruntime(model, {"x": x})


def residual(x, conv):
    return F.relu(conv(x) + x[:, :1, ::2, 1:-1])


@cache
def gemm_cases(dtype):
    if dtype == "int8":
        x, w = integers(np.uint8, 2, 21, 9, 7), integers(np.int8, 37, 21, 3, 2)
        return [
            ("conv", integer_case("ConvInteger", x, w, strides=[2, 1], pads=[1, 0, 2, 1])),
            (
                "conv",
                integer_case(
                    "ConvInteger", integers(np.uint8, 1, 80, 5, 7), integers(np.int8, 72, 80, 1, 1)
                ),
            ),
            (
                "matmul",
                integer_case(
                    "MatMulInteger", integers(np.uint8, 3, 11, 131), integers(np.int8, 131, 19)
                ),
            ),
        ]
    return [
        (
            "conv",
            float_case(Function(residual, nn.Conv2d(21, 37, 3, (2, 1), (1, 0))), (2, 21, 9, 7)),
        ),
        ("conv", float_case(nn.Conv2d(136, 72, 1), (1, 136, 5, 7))),
        ("matmul", float_case(Function(torch.matmul), (2, 3, 17, 67), (3, 67, 13))),
    ]


def core_of(config):
    return "lean" if isinstance(config, lean.Config | attention.lean.Config) else config.core


def check_each(configs, cases, precision):
    """Configurations take the cases in turn."""
    for number, config in enumerate(configs):
        op, (graph, inputs, expected) = cases[number % len(cases)]
        print(op, config)
        model = with_config(graph, op, config, precision)
        assert_matches(model(*inputs), expected, TOLERANCE[precision])


SHARDS = 8
CORES = [
    ("fp32", "fma"),
    ("fp16", "fma"),
    ("fp32", "staged"),
    ("fp16", "staged"),
    ("fp16", "matrix"),
    ("fp16", "direct"),
]
CORES += [("int8", "integer"), ("int8", "dot"), ("int8", "matrix")]


@pytest.mark.parametrize(
    "shard", [0, *(pytest.param(n, marks=pytest.mark.full) for n in range(1, SHARDS))]
)
@pytest.mark.parametrize(("dtype", "core"), CORES)
def test_gemm(dtype, core, shard, request):
    precision, cases = "fp16" if dtype == "fp16" else None, gemm_cases(dtype)
    offered = candidates_of(cases[0][1][0], "conv", precision)
    configs = sampled(
        needs([c for c in offered if core_of(c) == core], f"{dtype} {core} core"), request
    )
    if core == "direct":  # It packs the weights, so they must be constant.
        cases = [case for case in cases if len(case[1][1]) == 1]
    check_each(
        configs[shard::SHARDS] if request.config.getoption("--full") else configs, cases, precision
    )


LEAN_LAYERS = {  # Channels in and out, the window, and the input's size.
    "padded": (48, 37, {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 2, 1]}, (9, 7)),
    "dilated": (21, 8, {"kernel_shape": [2, 3], "dilations": [3, 2], "pads": [2] * 4}, (2, 6)),
    "stem": (3, 20, {"kernel_shape": [7, 7], "strides": [2, 2], "pads": [3] * 4}, (13, 18)),
    "grouped": (32, 24, {"kernel_shape": [3, 3], "group": 2, "pads": [1] * 4}, (4, 4)),
    "pointwise": (148, 13, {"kernel_shape": [1, 1]}, (5, 7)),
    "deep": (1088, 9, {"kernel_shape": [1, 1]}, (1, 3)),
}


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("layer", LEAN_LAYERS)
def test_lean_gemm(layer, dtype, request):
    """Which of its configurations there are depends on the layer."""
    inputs, outputs, window, area = LEAN_LAYERS[layer]
    shapes = (
        (2, inputs, *area),
        (outputs, inputs // window.get("group", 1), *window["kernel_shape"]),
    )
    if dtype == "int8":
        x, w = integers(np.uint8, *shapes[0]), integers(np.int8, *shapes[1])
        case = integer_case("ConvInteger", x, w, **window)
    else:
        x, w = (random(*shape) for shape in shapes)
        model = onnx_model(node("Conv", "x w", **window), {"x": x}, {"w": w})
        case = graph_of(model), (x,), run_onnxruntime(model, {"x": x})
    precision = "fp16" if dtype == "fp16" else None
    offered = [c for c in candidates_of(case[0], "conv", precision) if core_of(c) == "lean"]
    # The arrangement of threads follows from the rest.
    configs = sampled(offered, request, extra=0, ignored={"threads"})
    assert configs
    check_each(configs, [("conv", case)], precision)


@pytest.mark.parametrize("core", ["fma", "staged", "matrix", "direct", "lean"])
def test_int8_weights_with_fp16_activations(core):
    x, constants = (
        random(1, 24, 5, 5),
        {"w": integers(np.int8, 20, 24, 3, 3), "s": np.float32(0.01)},
    )
    nodes = [node("DequantizeLinear", "w s", "f"), node("Conv", "x f")]
    graph = graph_of(proto := onnx_model(nodes, {"x": x}, constants))
    configs = needs([c for c in candidates_of(graph, "conv", "fp16") if core_of(c) == core], core)
    check_each(configs[:1], [("conv", (graph, (x,), run_onnxruntime(proto, {"x": x})))], "fp16")


def check_all_of(op, case, precision, request, most=None):
    configs = sampled(candidates_of(case[0], op, precision), request)
    check_each(
        configs if request.config.getoption("--full") else configs[:most], [(op, case)], precision
    )


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize(("channels", "size", "stride"), [(24, 3, 1), (13, (5, 3), (2, 1))])
def test_depthwise(channels, size, stride, precision, request):
    conv = nn.Conv2d(channels, channels, size, stride, 1, groups=channels)
    check_all_of("conv", float_case(conv, (2, channels, 11, 9)), precision, request)


def test_depthwise_int8(request):
    x, w = integers(np.uint8, 2, 24, 11, 9), integers(np.int8, 24, 1, 3, 3)
    case = integer_case("ConvInteger", x, w, group=24, strides=[1, 2], pads=[1, 1, 1, 1])
    check_all_of("conv", case, None, request)


@pytest.mark.parametrize(("precision", "size", "stride"), [(None, 5, 1), ("fp16", 3, 2)])
def test_pointwise_with_depthwise(precision, size, stride, request):
    layers = (
        nn.Conv2d(21, 38, 1),
        nn.SiLU(),
        nn.Conv2d(38, 38, size, stride, size // 2, groups=38),
        nn.ReLU(),
    )
    check_all_of(
        "pair", float_case(nn.Sequential(*layers), (2, 21, 19, 11)), precision, request, most=5
    )


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("shape", [(2, 333, 5, 7), (1, 37, 24, 25)])
def test_squeeze(precision, shape, request):
    layers = nn.AdaptiveAvgPool2d(1), nn.Conv2d(shape[1], 37, 1), nn.SiLU(), nn.Conv2d(37, 50, 1)
    check_all_of("pooled_product", float_case(nn.Sequential(*layers), shape), precision, request)


def test_pointwise_with_depthwise_int8(request):
    x = integers(np.uint8, 1, 40, 9, 13)
    nodes = [node("ConvInteger", "x a zero", "sums"), node("Cast", "sums", "t", to=1)]
    nodes += [
        node("QuantizeLinear", "t scale zero", "q"),
        node("ConvInteger", "q b zero", group=24, pads=[1] * 4),
    ]
    constants = {"a": integers(np.int8, 24, 40, 1, 1), "b": integers(np.int8, 24, 1, 3, 3)}
    model = onnx_model(
        nodes, {"x": x}, constants | {"zero": np.uint8(99), "scale": np.float32(512)}
    )
    case = graph_of(model), (x,), run_onnxruntime(model, {"x": x})
    check_all_of("pair", case, None, request, most=3)


@pytest.mark.parametrize("layer", [nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(5, 1, 2)], ids=str)
def test_pool(layer, request):
    check_all_of("pool", float_case(layer, (2, 24, 9, 7)), None, request)


@pytest.mark.parametrize("axes", [(1,), (2,), (0, 2)])
def test_reduce(axes, request):
    check_all_of("reduce", float_case(Function(lambda x: x.sum(axes)), (3, 133, 71)), None, request)


@pytest.mark.parametrize("function", [lambda x: x.softmax(1), lambda x: F.layer_norm(x, (71,))])
def test_normalize(function, request):
    check_all_of("normalize", float_case(Function(function), (3, 133, 71)), None, request)


def test_elementwise(request):
    case = float_case(Function(lambda a, b: (a * b).half()), (3, 8, 7), (8, 1))
    check_each(sampled(candidates_of(case[0], "copy"), request), [("copy", case)], "fp16")


@pytest.mark.parametrize(
    ("precision", "core"),
    [*itertools.product([None, "fp16"], ["fma", "lean"]), ("fp16", "matrix"), ("fp16", "direct")],
)
def test_attention(precision, core, request):
    inputs = (2, 3, 37, 20), (2, 3, 71, 20), (2, 3, 71, 26), (3, 1, 71)
    case = float_case(Function(F.scaled_dot_product_attention), *inputs)
    configs = [c for c in candidates_of(case[0], "attention", precision) if core_of(c) == core]
    check_each(sampled(needs(configs, f"{core} core"), request), [("attention", case)], precision)


@pytest.mark.parametrize("memory", ["shared", "read", "written"])
def test_checked_mode_notices_a_stray_access(memory, monkeypatch):
    x = torch.randn(3, 500)
    graph = graph_of(Function(lambda x: x.softmax(1)), x)
    reach = checked.reach

    def one_word_longer(access):
        (unit, span), of = reach(access), access.detail
        kind = "shared" if of.shared_words else "written" if of.written else "read"
        return unit, span + (kind == memory)

    monkeypatch.setattr(checked, "reach", one_word_longer)
    with pytest.raises(AssertionError, match="out of range"):
        with_config(graph, "normalize", candidates_of(graph, "normalize")[0])(x)


@pytest.mark.parametrize("core", ["staged", "matrix", "direct"])
def test_a_norm_inside_a_product(core, request):
    module = nn.Sequential(nn.Linear(8, 139), nn.LayerNorm(139), nn.Linear(139, 37))
    for parameter in module[1].parameters():
        nn.init.normal_(parameter)
    graph, inputs, expected = float_case(module, (3, 15, 8))
    offered = [c for c in candidates_of(graph, "normed_matmul", "fp16") if c.core == core]
    configs = sampled(needs(offered, f"fp16 {core} core"), request, extra=0, every=23)
    if core == "direct" and not request.config.getoption("--full"):
        configs = [configs[0], configs[-1]]
    check_each(configs, [("normed_matmul", (graph, inputs, expected))], "fp16")


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_pointwise_with_a_global_pool(precision, request):
    layers = nn.Conv2d(21, 38, 1), nn.Hardswish(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    case = float_case(nn.Sequential(*layers), (2, 21, 5, 7))
    check_all_of("pair", case, precision, request, most=3)


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_gate_inside_the_convolution_that_it_scales(precision, request):
    def block(x, grow, squeeze, excite, project):
        x = grow(x)
        return project(x * excite(F.silu(squeeze(x.mean((2, 3), keepdim=True)))).sigmoid())

    layers = (
        nn.Conv2d(3, 150, 1),
        nn.Conv2d(150, 11, 1),
        nn.Conv2d(11, 150, 1),
        nn.Conv2d(150, 21, 1),
    )
    case = float_case(Function(block, *layers), (1, 3, 5, 3))
    check_all_of("pair", case, precision, request, most=4)


@pytest.mark.parametrize(("precision", "size", "stride"), [(None, 5, 2), ("fp16", 3, 1)])
def test_inverted_residual(precision, size, stride, request):
    def block(x, expand, depthwise, project):
        y = project(depthwise(F.silu(expand(x))).relu())
        return y + x[:, :, ::stride, ::stride]

    layers = nn.Conv2d(21, 48, 1), nn.Conv2d(48, 48, size, stride, size // 2, groups=48)
    case = float_case(Function(block, *layers, nn.Conv2d(48, 21, 1)), (2, 21, 19, 11))
    check_all_of("block", case, precision, request, most=5)
