import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import vulkite
from bench import architectures, models
from tests.support import (
    Function,
    assert_matches,
    export_onnx,
    graph_of,
    node,
    onnx_model,
    random,
    roomy_target,
    run_onnxruntime,
)
from vulkite import planner
from vulkite.runtime.device import Resources, open_device

pytestmark = pytest.mark.kernels


def conv(shape):
    return onnx_model(node("Conv", "x w", pads=[1] * 4), {"x": shape}, {"w": random(4, 3, 3, 3)})


@pytest.mark.parametrize("declared", [["N", 3, "H", "W"], ["?", 3, "?", "?"], [-1, 3, None, -1]])
def test_one_model_takes_any_size(declared):
    model = vulkite.compile(conv(declared))
    for shape in (1, 3, 8, 8), (2, 3, 11, 5), (1, 3, 1, 1), (1, 3, 8, 8):
        x = random(*shape)
        assert_matches(model(x), run_onnxruntime(conv(shape), {"x": x}))


def test_shapes_fix_some_dimensions_and_open_others():
    assert vulkite.compile(conv(["N", 3, "H", "W"]), shapes={"x": (2, 3, 5, 6)}).outputs[
        0
    ].shape == (2, 4, 5, 6)
    model = vulkite.compile(conv([1, 3, 5, 6]), shapes={"x": (None, 3, 5, 6)})
    assert model(random(7, 3, 5, 6)).shape == (7, 4, 5, 6)


def test_padding_to_a_multiple():
    def padded(x, layer):
        height, width = x.shape[2:]
        return layer(F.pad(x, (0, -width % 8, 0, -height % 8), "replicate"))[..., :height, :width]

    module = Function(padded, nn.Conv2d(3, 4, 3, padding=1)).requires_grad_(False)
    shapes = {"input": (1, 3, None, None)}
    model = vulkite.compile(nn.Sequential(module), torch.randn(1, 3, 21, 30), shapes=shapes)
    for x in torch.randn(1, 3, 13, 50), torch.randn(1, 3, 42, 9):
        assert_matches(model(x), module(x))


def test_the_top_of_an_open_axis():
    module = nn.Sequential(Function(lambda x: (*x.flatten().topk(9),)))
    model = vulkite.compile(module, torch.randn(60, 70), shapes={"input": (None, None)})
    for x in torch.randn(3, 4), torch.randn(99, 101):
        assert_matches(model(x), module(x))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.depthwise = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 5, 1, 2, groups=8)
        self.up, self.linear = nn.ConvTranspose2d(8, 4, 2, 2), nn.Linear(8, 8)

    def forward(self, x):
        y = self.depthwise(self.down(x))
        y = y * y.mean((2, 3), keepdim=True) + F.avg_pool2d(y, 3, 1, 1, count_include_pad=False)
        tokens = F.layer_norm(self.linear(y.flatten(2).transpose(1, 2)), (8,))[:, None]
        y = (
            F.scaled_dot_product_attention(tokens, tokens, tokens)[:, 0]
            .transpose(1, 2)
            .reshape(y.shape)
        )
        grown = F.interpolate(self.up(y), x.shape[2:], mode="bilinear")
        return torch.cat([grown, F.pad(x[..., 1:], (1, 0, 0, 0), "replicate")], 1).softmax(1)


@pytest.mark.parametrize("importer", ["module", "file", "onnx"])
def test_many_kinds_of_layer(importer, tmp_path):
    module, example = Mixed().eval().requires_grad_(False), torch.randn(2, 3, 12, 16)
    if importer == "module":
        model = vulkite.compile(module, example[:1], shapes={"x": (None, 3, None, None)})
    elif importer == "file":
        dynamic = [dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)]
        torch.export.save(
            torch.export.export(module, (example,), dynamic_shapes=dynamic), tmp_path / "m.pt2"
        )
        model = vulkite.compile(tmp_path / "m.pt2")
    else:
        model = vulkite.compile(
            export_onnx(module, example, dynamic_axes={"x": {0: "N", 2: "H", 3: "W"}})
        )
    for shape in (1, 3, 9, 7), (3, 3, 20, 31):
        x = torch.randn(shape)
        assert_matches(model(x), module(x))


def test_a_size_that_the_model_cannot_take_is_named():
    module = models.with_real_statistics(architectures.UNet(width=4), (3, 32, 32))
    proto = export_onnx(module, torch.randn(1, 3, 32, 32), dynamic_axes={"x": {2: "H", 3: "W"}})
    model, x = vulkite.compile(proto), torch.randn(1, 3, 48, 16)
    assert_matches(model(x), module(x), 1e-4)
    with pytest.raises(vulkite.InputError, match=r"cannot take H = 40, W = 16: .*Concat"):
        model(torch.randn(1, 3, 40, 16))


def test_large_inputs_take_other_variants_of_the_same_steps():
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=8)).requires_grad_(False)
    graph = graph_of(module, torch.randn(1, 3, 16, 16), shapes={"input": (1, 3, None, None)})
    model = vulkite.Model(
        planner.plan(graph, replace(roomy_target(), cores=9, depthwise_tile=(4, 2))), open_device()
    )
    assert 0 < max(len(step.variants) for step in model.steps) <= 2
    for side in 12, 40, 120:
        x = torch.randn(1, 3, side, side + 1)
        assert_matches(model(x), module(x))


def test_a_derived_dimension():
    size = 4 * torch.export.Dim("quarter", max=10)
    module = nn.Sequential(nn.PixelUnshuffle(4))
    model = vulkite.compile(
        torch.export.export(module, (torch.randn(1, 1, 8, 8),), dynamic_shapes=[{2: size}])
    )
    x = torch.randn(1, 1, 20, 8)
    assert_matches(model(x), module(x))
    for height in 18, 44:
        with pytest.raises(vulkite.InputError, match=f"= {height}"):
            model(torch.randn(1, 1, height, 8))


def test_inputs_must_agree_on_a_shared_dimension():
    model = vulkite.compile(onnx_model(node("Add", "a b"), {"a": ["n"], "b": ["n"]}))
    with pytest.raises(vulkite.InputError, match=r"'b' must be float32 \[n\] \(with n = 2\)"):
        model(random(2), random(3))


def test_new_sizes_compile_nothing_and_memory_stays_bounded(monkeypatch):
    create, created = Resources.create, []

    def noting(resources, kind, **fields):
        created.append(kind)
        return create(resources, kind, **fields)

    monkeypatch.setattr(Resources, "create", noting)
    model = vulkite.compile(conv(["N", 3, "H", "W"]))
    model(random(1, 3, 40, 40))
    held, shaders = model.memory, created.count("ShaderModule")
    for size in range(100):
        x = random(1, 3, 1 + size % 37, 1 + size % 31)
        assert_matches(model(x), run_onnxruntime(conv(x.shape), {"x": x}))
    assert model.memory == held
    assert created.count("ShaderModule") == shaders > 0


def padded_to_windows(x):
    height, width = x.shape[2:]
    x = F.pad(x, (0, (4 - width % 4) % 4, 0, (4 - height % 4) % 4))
    return x.unflatten(3, (-1, 4)).mean(4)


def padded_as_tensorflow_does(x):
    extra = max((math.ceil(x.shape[3] / 2) - 1) * 2 + 3 - x.shape[3], 0)
    return F.avg_pool2d(F.pad(x, (extra // 2, extra - extra // 2)), (1, 3), (1, 2))


@pytest.mark.parametrize(
    ("function", "dynamo"),
    [
        (padded_to_windows, False),
        (padded_as_tensorflow_does, True),
        (lambda x: x.roll((-2, 3), (2, 3)), True),
        (lambda x: F.interpolate(x, scale_factor=1.5, recompute_scale_factor=True), False),
        (lambda x: F.pad(x, ((x.shape[3] - 16) // 2, 0)), False),
    ],
)
def test_arithmetic_on_sizes_as_exporters_write_it(function, dynamo):
    module, x = nn.Sequential(Function(function)).eval(), torch.randn(1, 2, 18, 22)
    if dynamo:
        dynamic = [dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC)]
        proto = torch.onnx.export(
            module, (x,), dynamic_shapes=dynamic, input_names=["x"], verbose=False
        ).model_proto
    else:
        proto = export_onnx(module, x, dynamic_axes={"x": {2: "H", 3: "W"}})
    model = vulkite.compile(proto)
    for x in random(1, 2, 13, 11), random(1, 2, 8, 20):
        assert_matches(model(x), run_onnxruntime(proto, {"x": x}))


def test_a_size_beyond_32_bits_is_never_truncated():
    model = vulkite.compile(
        onnx_model([node("Shape", "x", "n"), node("Mul", "n big")], {"x": ["n"]}, {"big": 2**30})
    )
    assert model(random(1)).tolist() == [2**30]
    with pytest.raises(vulkite.InputError, match="n = 4"):
        model(random(4))
