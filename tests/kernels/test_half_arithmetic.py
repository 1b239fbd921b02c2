"""Partial sums in fp16: where they are used, and that they keep results finite and close."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import vulkite
from bench import architectures, models
from tests.support import (
    TOLERANCE,
    Function,
    arithmetics,
    assert_matches,
    error,
    export_onnx,
    ops,
    planned_for,
)
from vulkite import hardware, lang, targets
from vulkite.runtime import probe
from vulkite.runtime.device import Device, open_device

pytestmark = pytest.mark.kernels

LARGEST = {"mali-g610": 65504, "amd-rdna2": 65504, "adreno-740": 16384}


def attention(x):
    return F.scaled_dot_product_attention(x, x, x)


LAYERS = {
    "pointwise": lambda: nn.Conv2d(64, 16, 1, bias=False),
    "strided": lambda: nn.Conv2d(64, 16, 3, 2, 1, bias=False),
    "depthwise": lambda: nn.Conv2d(64, 64, 5, 1, 2, groups=64, bias=False),
    "linear": lambda: nn.Linear(64, 16, bias=False),
    "attention": lambda: Function(attention),
}
SHAPE = 1, 64, 24, 64


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("target", LARGEST)
def test_no_input_makes_a_partial_sum_overflow(target, layer):
    """Every term of every sum has the same sign."""
    shape = (1, 3, 197, 64) if layer == "attention" else SHAPE
    module, x = LAYERS[layer]().requires_grad_(False), torch.full(shape, float(LARGEST[target]))
    for weight in module.parameters():
        weight.uniform_(100, 128)
    model = planned_for(target, module, x)
    assert arithmetics(model) == ["fp16"]
    for each in x, -x, torch.randn(shape):
        assert_matches(model(each), module(each), TOLERANCE["fp16"])


@pytest.mark.parametrize("layer", ["pointwise", "depthwise"])
def test_each_channel_keeps_its_own_digits(layer):
    module, x = LAYERS[layer]().requires_grad_(False), torch.randn(SHAPE)
    module.weight *= torch.logspace(-9, 4, len(module.weight))[:, None, None, None]
    module.weight[3] = 0
    y, expected = planned_for("mali-g610", module, x)(x), module(x)
    assert_matches(y.unbind(1), expected.unbind(1), TOLERANCE["fp16"])


@pytest.mark.parametrize("layer", ["strided", "depthwise"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_read_in_place_of_padding_does_not_count(layer, value):
    module, x = LAYERS[layer]().requires_grad_(False), torch.randn(SHAPE)
    x[0, 5, -1, -1] = x[0, 9, 0, -1] = x[0, 2, -1, 7] = value
    y, expected = planned_for("mali-g610", module, x)(x), module(x)
    assert torch.equal(y.isnan(), expected.isnan())
    assert torch.equal(y.isinf(), expected.isinf())


@pytest.mark.parametrize(("low", "high"), [(0, 6), (-0.1, None), (None, 0.3), (-1e5, 1e5), (2, 1)])
def test_a_clamp_on_pairs_keeps_nan(low, high):
    def block(x, first, last):
        return last(first(x).clamp(low, high))

    first, last = (nn.Conv2d(8, 8, 1, groups=8) for _ in range(2))
    module, x = Function(block, first, last).requires_grad_(False), 9 * torch.randn(1, 8, 5, 5)
    x[0, 3, 2, 2] = torch.nan
    y, expected = planned_for("mali-g610", module, x)(x), module(x)
    assert torch.equal(y.isnan(), expected.isnan())
    assert_matches(y.nan_to_num(), expected.nan_to_num(), TOLERANCE["fp16"])


@pytest.mark.parametrize("target", LARGEST)
def test_attention_with_large_scores_and_open_lengths(target):
    module = Function(lambda x: F.scaled_dot_product_attention(x, x, x - 5))
    axes = {"x": {2: "length"}}
    source = export_onnx(module, torch.randn(1, 3, 197, 64), dynamic_axes=axes)
    model = planned_for(target, source, shapes={"x": (1, 3, None, 64)})
    assert "attention" in ops(model)
    for length in 1, 7, 64, 75:
        x = (torch.randn(1, 3, length, 64) / 4 + 5).half().float()
        assert_matches(model(x), module(x), TOLERANCE["fp16"])


def test_accumulate_rules_them_out():
    module = nn.Sequential(LAYERS["depthwise"](), LAYERS["pointwise"](), Function(attention))
    x, options = torch.randn(SHAPE), {"precision": "fp16", "target": "mali-g610"}
    assert arithmetics(vulkite.compile(module, x, **options)) == ["fp16"] * 3
    assert arithmetics(vulkite.compile(module, x, accumulate="fp32", **options)) == ["fp32"] * 3
    with pytest.raises(vulkite.UsageError, match='accumulate must be None or "fp32"'):
        vulkite.compile(module, x, accumulate="fp16", **options)


def test_an_input_that_is_kept_in_fp32_is_not_rounded():
    module = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)).requires_grad_(False)
    module[0].weight *= 1e6
    x = torch.randn(1, 8, 9, 9)
    model = vulkite.compile(module, x, precision="fp16", target="baseline", keep_fp32=["0*"])
    packing = vulkite.compile(module, x, precision="fp16", target="mali-g610", keep_fp32=["0*"])
    assert arithmetics(packing) == arithmetics(model) == ["fp32"] * 2
    assert_matches(model(x), module(x), TOLERANCE["fp16"])


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ((hardware.HALF_FLOATS,), "fp32"),
        ((hardware.FP16,), "fp16"),
        ((hardware.PROBED_FP16,), "fp16"),
    ],
)
def test_they_need_a_device_that_rounds_to_nearest(features, expected):
    target = targets.for_device(replace(targets.PROFILES["mali-g610"], features=features))
    assert arithmetics(planned_for(target, LAYERS["pointwise"](), torch.randn(SHAPE))) == [expected]


def test_a_device_that_truncates_refuses_them(monkeypatch, tmp_path):
    model = planned_for("adreno-740", LAYERS["pointwise"](), torch.randn(SHAPE))

    def truncating(*operands):
        exact = [a * b + c for a, b, c in zip(*map(lang.widened, operands))]
        cut = [lang.bitcast(lang.bitcast(x, lang.INT) & -8192, lang.FLOAT) for x in exact]
        return lang.as_half2(*lang.pack(cut, np.dtype("float16")))

    monkeypatch.setenv("VULKITE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(lang, "multiply_add", truncating)
    device = Device(open_device().physical)
    assert hardware.PROBED_FP16 not in probe.probed(device).features
    with pytest.raises(vulkite.DeviceError, match="rounds to nearest"):
        vulkite.Model(model.program, device)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (architectures.Detector, (3, 128, 128)),
        (lambda: architectures.Upscaler(blocks=1), (3, 20, 20)),
        pytest.param(architectures.UNet, (3, 128, 128), marks=pytest.mark.full),
    ],
    ids=["detector", "upscaler", "unet"],
)
def test_dense_results_stay_within_twice_pytorchs_error(make, shape):
    module, x = models.with_real_statistics(make(), shape), torch.rand(1, *shape)
    model, expected = planned_for("mali-g610", module, x), module(x)
    assert "fp16" in arithmetics(model)
    assert error(model(x), expected) <= 2 * error(copy.deepcopy(module).half()(x.half()), expected)
