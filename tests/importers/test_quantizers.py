"""Models as the quantizers of ONNX Runtime and torchao really write them."""

import pytest
import torch
import torch.nn.functional as F
from onnxruntime import quantization
from torch import nn

import vulkite
from bench import models
from tests.support import Function, error, run_onnxruntime

X = torch.randn(4, 3, 12, 12, generator=torch.Generator().manual_seed(0))


def every_layer(x, first, depthwise, gate, linear):
    x = F.max_pool2d(F.leaky_relu(first(x)), 2)
    y = F.relu6(depthwise(x)) + x
    y = torch.cat([y * gate(F.adaptive_avg_pool2d(y, 1)).sigmoid(), F.avg_pool2d(x, 3, 1, 1)], 1)
    return linear(F.interpolate(y, scale_factor=2).flatten(1)).softmax(1)


@pytest.fixture
def module():
    layers = (
        nn.Conv2d(3, 8, 3),
        nn.Conv2d(8, 8, 3, 1, 1, groups=8),
        nn.Conv2d(8, 8, 1),
        nn.Linear(1600, 200),
    )
    return models.with_real_statistics(Function(every_layer, *layers), X.shape[1:])


def check_against(reference, model, exact):
    assert error(model(X), exact) <= 1.1 * error(reference, exact)
    layers = [step for step in model.steps if "conv" in step.op or step.op == "matmul"]
    assert {step.dtype for step in layers} == {"int8"}


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize(
    ("activations", "weights", "per_channel"),
    [("QInt8", "QInt8", True), ("QUInt8", "QUInt8", False)],
)
def test_static(module, form, activations, weights, per_channel, tmp_path):
    models.export_onnx(module, X, tmp_path / "float.onnx")
    models.quantize_onnx(
        tmp_path / "float.onnx",
        tmp_path / "int8.onnx",
        [X],
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType[activations],
        weight_type=quantization.QuantType[weights],
        per_channel=per_channel,
    )
    # Its optimizer would turn a signed QGemm into one that it has no kernel for.
    reference = run_onnxruntime(tmp_path / "int8.onnx", {"x": X.numpy()}, optimize=form == "QDQ")
    check_against(reference, vulkite.compile(tmp_path / "int8.onnx"), module(X))


def test_dynamic(module, tmp_path):
    models.export_onnx(module, X, tmp_path / "float.onnx")
    quantization.quantize_dynamic(
        tmp_path / "float.onnx", tmp_path / "int8.onnx", weight_type=quantization.QuantType.QUInt8
    )
    reference = run_onnxruntime(tmp_path / "int8.onnx", {"x": X.numpy()})
    check_against(reference, vulkite.compile(tmp_path / "int8.onnx"), module(X))


def test_pt2e(module):
    pytest.importorskip("torchao")
    from examples.quantize_pt2e import quantize

    program = quantize(module, [X])
    check_against(program.module()(X), vulkite.compile(program), module(X))


def affine(make_config):
    ao = pytest.importorskip("torchao.quantization")
    module = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64)).eval()
    ao.quantize_(module, make_config(ao))
    return module, torch.randn(2, 5, 64)


@pytest.mark.parametrize(
    ("make_config", "dtype"),
    [
        (lambda ao: ao.Int8WeightOnlyConfig(), "fp32"),
        (lambda ao: ao.IntxWeightOnlyConfig(torch.int8, ao.PerAxis(0)), "fp32"),
        (lambda ao: ao.Int8DynamicActivationInt8WeightConfig(), "int8"),
        (lambda ao: ao.Int8DynamicActivationIntxWeightConfig(torch.int8, ao.PerAxis(0)), "int8"),
    ],
)
def test_torchao_affine(make_config, dtype, tmp_path):
    module, x = affine(make_config)
    torch.export.save(torch.export.export(module, (x,)).run_decompositions({}), tmp_path / "m.pt2")
    for model in vulkite.compile(module, x), vulkite.compile(tmp_path / "m.pt2"):
        # One activation that rounds the other way moves a dynamic layer by about 1e-3.
        assert error(model(x), module(x).detach()) < (2e-3 if dtype == "int8" else 1e-5)
        assert {step.dtype for step in model.steps if step.op == "matmul"} == {dtype}
        assert model.memory["weights"] < 0.3 * 4 * 2 * 64 * 256


@pytest.mark.parametrize(
    ("make_config", "message"),
    [
        (lambda ao: ao.IntxWeightOnlyConfig(torch.int4, ao.PerAxis(0)), "4-bit"),
        (lambda ao: ao.IntxWeightOnlyConfig(torch.int8, ao.PerGroup(32)), "grouped scales"),
    ],
)
def test_four_bits_and_groups_are_refused_by_name(make_config, message):
    with pytest.raises(vulkite.UnsupportedError, match=message):
        vulkite.compile(*affine(make_config))
