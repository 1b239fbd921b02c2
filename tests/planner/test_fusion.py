"""What the planner puts into one step, and how it uses memory."""

import itertools
from dataclasses import replace

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

import vulkite
from bench.architectures import DenseBlock, SplitStage
from bench.models import with_real_statistics
from tests.support import Function, assert_matches, check, export_onnx, graph_of, ops, roomy_target
from vulkite import planner
from vulkite.program import placement


def inner(model):
    """The steps between the input's and the output's changes of layout."""
    return ops(model)[1:-1]


def test_batch_norm_residual_and_activations_join_the_convolution():
    def block(x, first, second, norm):
        x = first(x)
        return F.hardswish(F.silu(norm(second(x))) + x).clamp(max=1) * 2

    module = Function(block, nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 3, 1, 1), nn.BatchNorm2d(8))
    model = check(with_real_statistics(module, (3, 6, 6)), (2, 3, 6, 6))
    assert inner(model) == ["pointwise_conv2d", "conv2d"]
    assert {"layers.1", "silu"} <= set(model.steps[2].nodes)


def test_a_value_used_twice_is_not_rescaled():
    def block(x, conv):
        y = conv(x)
        return y * 3 + 1, y

    check(Function(block, nn.Conv2d(3, 8, 1)), (1, 3, 4, 4))


def test_a_shortcut_runs_beside_the_longer_branch():
    def block(x, a, b, shortcut):
        return b(a(x).relu()) + shortcut(x)

    model = check(
        Function(block, nn.Conv2d(8, 8, 3, 2, 1), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1, 2)),
        (1, 8, 8, 8),
    )
    blocks = {block: block.nbytes for block in model.program.blocks("activation")}
    ranges = placement.place(blocks, placement.lifetimes(model.steps)).ranges
    assert placement.barriers(model.steps, ranges) == [False, True, False, True, True]


def test_a_channel_gate_costs_no_step():
    def block(x, first, gate, last):
        x = first(x)
        return last(x * gate(x.mean((2, 3), keepdim=True)).sigmoid())

    model = check(Function(block, *(nn.Conv2d(8, 8, 1) for _ in range(3))), (2, 8, 5, 5))
    assert "elementwise" not in inner(model)


@pytest.mark.parametrize("block", [lambda: DenseBlock(8, 4), lambda: SplitStage(8, 16, 2)])
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_concatenated_channels_are_written_in_place(block, precision):
    module = nn.Sequential(nn.Conv2d(3, 8, 1), block()).eval()
    assert "elementwise" not in inner(check(module, (2, 3, 5, 6), precision=precision))


def test_views_around_layers_cost_no_step():
    def block(x, grow, linear, conv):
        tokens = grow(x).flatten(2).transpose(1, 2)
        mixed = (tokens + F.gelu(linear(tokens))).transpose(1, 2).unflatten(2, (8, 10))
        return conv(F.interpolate(mixed[:, 4:], scale_factor=2))

    module = Function(block, nn.ConvTranspose2d(3, 8, 4, 2, 1), nn.Linear(8, 8), nn.Conv2d(4, 4, 3))
    assert inner(check(module, (1, 3, 4, 5))) == ["conv2d", "matmul", "conv2d"]


def test_fusion_stops_at_the_binding_limit():
    model = check(lambda *xs: (sum(xs), torch.cat(xs)), *[(2, 3)] * 20, target="baseline")
    assert max(len(step.bindings) for step in model.steps) <= 8


def test_a_very_long_chain():
    def chain(x):
        for _ in range(300):
            x = (x * 0.9 + 0.1).abs()
        return x

    check(chain, (5,))


def attend(q, k, v, mask):
    scores = (q @ k.transpose(-1, -2) / 4).masked_fill(mask < -1, -torch.inf)
    return (scores + mask).softmax(-1) @ v


def spelled_norm(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()


def test_attention_is_recognised():
    model = check(attend, (2, 3, 9, 16), (2, 3, 11, 16), (2, 3, 11, 8), (2, 1, 9, 11))
    assert set(ops(model)) == {"elementwise", "attention"}


def test_norms_are_recognised():
    assert ops(check(spelled_norm, (3, 5, 16))) == ["layer_norm"]
    assert ops(check(lambda x: x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt(), (3, 16))) == [
        "rms_norm"
    ]


def test_an_early_opset_transformer_block():
    layer = nn.Sequential(timm.models.vision_transformer.Block(32, 2)).eval()
    x = torch.randn(2, 7, 32)
    model = vulkite.compile(export_onnx(layer, x, opset_version=14))
    assert_matches(model(x), layer(x).detach())
    counts = [ops(model).count(op) for op in ("attention", "layer_norm", "matmul", "reduce")]
    assert counts == [1, 2, 4, 0]


def test_a_fused_norm_ignores_the_mean_of_a_flat_row():
    layers = nn.LayerNorm(200), nn.Linear(200, 9)
    module = Function(lambda x, norm, linear: linear(norm(x + x)), *layers).requires_grad_(False)
    x = torch.arange(-10.0, 10)[:, None].expand(20, 200)
    target = replace(roomy_target(), pairs_layers=True)
    model = vulkite.Model(planner.plan(graph_of(module, x), target, half=True))
    assert "layer_norm" not in ops(model)
    assert (model(x) - module(x)).abs().max() < 1e-2


def test_weights_are_prefetched_beside_the_step_before():
    module = nn.Sequential(*(nn.Conv2d(64, 64, 3, padding=1) for _ in range(9)))
    x, target = torch.randn(1, 64, 4, 4), replace(roomy_target(), cache_bytes=1 << 20)
    model = vulkite.Model(planner.plan(graph_of(module, x), target))
    assert ops(model)[:5] == ["elementwise", "prefetch", "conv2d", "prefetch", "conv2d"]
    assert_matches(model(x), module(x).detach())
    [recording] = model._pool.idle[0].recordings.values()
    assert not any(
        itertools.compress(recording.dispatches._waits, map("prefetch".__eq__, ops(model)))
    )
