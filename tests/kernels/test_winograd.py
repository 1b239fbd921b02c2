from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import vulkite
from tests.support import (
    Function,
    assert_matches,
    error,
    export_onnx,
    graph_of,
    ops,
    planned_for,
    roomy_target,
)
from vulkite import lang, planner, targets
from vulkite.kernels.common.arithmetic import Packed
from vulkite.lang import packing

pytestmark = pytest.mark.kernels

# In fp16, what is rounded between the transforms comes out 1.6 and 4.3 times as large.
TOLERANCE = {(2, False): 1e-5, (4, False): 1e-5, (2, True): 2e-3, (4, True): 6e-3}


def by_tiles(target, module, x, side, half=False):
    module = module.requires_grad_(False)
    model = planned_for(target, module, x, half=half, winner=str(side))
    assert ops(model).count("winograd_transform") == 2
    return model


def with_a_tail(x, conv):
    return conv(x).relu() + x.mean((1, 2, 3), keepdim=True)


@pytest.mark.parametrize("side", [2, 4])
@pytest.mark.parametrize(
    ("shape", "padding"), [((1, 8, 10, 10), 1), ((3, 13, 7, 9), (2, 3)), ((40, 5, 3, 3), 0)]
)
def test_on_this_device(shape, padding, side):
    module, x = Function(with_a_tail, nn.Conv2d(shape[1], 10, 3, 1, padding)), torch.randn(shape)
    target = replace(roomy_target(), winograd_from=(1, 1))
    assert_matches(by_tiles(target, module, x, side)(x), module(x))


@pytest.mark.parametrize(("side", "half"), TOLERANCE)
@pytest.mark.parametrize("target", ["mali-g610", "adreno-740", "v3d"])
def test_on_small_gpus_with_open_sizes(target, side, half):
    def block(x, conv, last):
        return last(F.silu(conv(x)) + x)

    module = Function(block, nn.Conv2d(14, 14, 3, 1, 1), nn.Conv2d(14, 3, 1))
    axes = {"x": {0: "batch", 2: "height", 3: "width"}}
    source = export_onnx(module.requires_grad_(False), torch.randn(2, 14, 9, 9), dynamic_axes=axes)
    model = planned_for(target, source, half=half, winner=str(side))
    assert ops(model).count("winograd_transform") == 2
    assert ops(model)[-3] == "winograd_transform"  # The tail is inside it.
    for shape in (2, 14, 9, 9), (3, 14, 2, 23), (1, 14, 16, 1):
        assert_matches(model(x := torch.randn(shape)), module(x), TOLERANCE[side, half])


@pytest.mark.parametrize("target", ["this device", "adreno-740"])
@pytest.mark.parametrize("place", [(4, 4), (4, 5), (5, 5), (0, 8)])
def test_the_smaller_tile_keeps_a_nan_within_its_windows(place, target):
    conv, x = nn.Conv2d(4, 4, 3, 1, 1), torch.randn(1, 4, 9, 9)
    x[(0, 1, *place)] = torch.nan
    expected = F.max_pool2d(x[:, 1:2].isnan().float(), 3, 1, 1).bool()
    if half := target != "this device":
        model = by_tiles(target, conv, x, 2, half)
    else:
        model = by_tiles(replace(roomy_target(), winograd_from=(1, 1)), conv, x, 2)
    assert torch.equal(model(x).isnan(), expected.expand(1, 4, 9, 9))


def test_the_larger_tile_keeps_a_nan_within_the_tiles_that_read_it():
    conv, x = nn.Conv2d(8, 8, 3, 1, 1), torch.randn(2, 8, 12, 12)
    x[0, 1, 5, 6] = torch.nan
    y = by_tiles("adreno-740", conv, x, 4, half=True)(x)
    assert y[conv(x).isnan()].isnan().all()
    y[0, :, 4:8, 4:8] = conv(x.nan_to_num())[0, :, 4:8, 4:8]
    assert_matches(y, conv(x.nan_to_num()), TOLERANCE[4, True])


@pytest.mark.parametrize("side", [2, 4])
@pytest.mark.parametrize("target", ["mali-g610", "adreno-740"])
def test_the_largest_inputs_stay_finite(target, side):
    """Signs that alternate are the worst for the transform, and equal channels for the sums."""
    signs = torch.tensor([1.0, 1, -1, -1] * 3)
    x = (60_000 * signs[:, None] * signs).expand(1, 64, 12, 12).contiguous()
    conv = nn.Conv2d(64, 8, 3, 1, 1, bias=False)
    nn.init.uniform_(conv.weight, 0.5, 1)
    module = nn.Sequential(conv, Function(lambda x: (x / 2**16).tanh()), nn.Conv2d(8, 4, 1))
    assert_matches(by_tiles(target, module, x, side, half=True)(x), module(x), 2e-2)


def test_a_faint_smooth_image_keeps_its_digits_where_subnormals_are_flushed(monkeypatch):
    def flushed(word):
        low = lang.select(lang.apply("equal", word & 0x7C00, 0), word & 0xFFFF0000, word)
        return lang.select(lang.apply("equal", low & 0x7C000000, 0), low & 0xFFFF, low)

    def multiply_add(self, *operands):
        return lang.as_half2(flushed(lang.bitcast(lang.multiply_add(*operands), lang.INT)))

    def pack(values, dtype):
        return [flushed(x) if dtype == np.float16 else x for x in packing.pack(values, dtype)]

    monkeypatch.setattr(Packed, "multiply_add", multiply_add)
    monkeypatch.setattr(lang.memory, "pack", pack)
    x = 0.01 * F.interpolate(torch.rand(1, 32, 3, 3) + 1, (24, 24), mode="bilinear")
    conv = nn.Conv2d(32, 8, 3)
    assert_matches(by_tiles("adreno-740", conv, x, 4, half=True)(x), conv(x), TOLERANCE[4, True])
    assert error(by_tiles("amd-rdna2", conv, x, 4, half=True)(x), conv(x)) > 1e-2  # Unstretched.


@pytest.mark.parametrize(("bias", "is_stretched"), [(None, True), (1e-4, True), (0.02, False)])
@pytest.mark.parametrize("target", ["mali-g610", "baseline"])
def test_a_faint_input_keeps_its_digits(target, bias, is_stretched):
    conv, x = nn.Conv2d(64, 8, 3, bias=bool(bias)), torch.randn(2, 64, 10, 10)
    if bias:
        nn.init.constant_(conv.bias, bias)
    module = nn.Sequential(conv, nn.Conv2d(8, 4, 1, bias=False))
    model = by_tiles(target, module, x, 4, half=True)
    assert ("reduce" in ops(model)) == is_stretched
    for scale in 1e4, 1e-2, 1e-3:
        assert_matches(model(scale * x), module(scale * x), TOLERANCE[4, True])


def sides(module, shape, target="mali-g610", half=True, keep_fp32=(), **rules):
    """The rules' choice for each convolution that has one, in the model's order."""
    graph = graph_of(module.eval(), torch.randn(shape))
    plan = planner.prepare(graph, replace(targets.named(target), **rules), half, keep_fp32)
    transforms = (x.op for x in plan.graph.nodes() if x.op.name() == "winograd_transform")
    return [op.patches[0].stride for op in transforms][::2]


@pytest.mark.parametrize(
    ("channels", "side", "expected"), [(64, 56, [4]), (512, 7, [2]), (8, 56, []), (512, 2, [])]
)
def test_bytes_count_beside_products(channels, side, expected):
    assert sides(nn.Conv2d(channels, channels, 3, 1, 1), (1, channels, side, side)) == expected


def stack(count):
    return [layer for _ in range(count) for layer in (nn.Conv2d(64, 64, 3, 1, 1), nn.ReLU())]


def test_the_larger_tile_needs_its_error_to_be_averaged_away():
    shape, pool = (1, 64, 56, 56), nn.AdaptiveAvgPool2d(1)
    assert sides(nn.Sequential(*stack(6), pool), shape) == [4] * 6
    assert 4 not in sides(nn.Sequential(*stack(6)), shape)
    assert sides(nn.Sequential(*stack(6)), shape, half=False) == [4] * 6


def test_a_user_can_rule_out_what_costs_digits():
    module, shape = nn.Sequential(*stack(2), nn.AdaptiveAvgPool2d(1)), (1, 64, 56, 56)
    assert sides(module, shape, accumulates_in_fp32=True) == []
    assert sides(module, shape, half=False, accumulates_in_fp32=True) == [2, 2]
    assert sides(module, shape, keep_fp32=["0*"]) == []


def test_tiles_that_would_not_fit_a_binding_leave_the_others_alone():
    module = nn.Sequential(*stack(1), nn.MaxPool2d(2), *stack(1), nn.AdaptiveAvgPool2d(1))
    device = replace(targets.PROFILES["mali-g610"], max_binding_bytes=3_400_000)
    assert sides(module, (1, 64, 112, 112), device=device) == [4]


def test_each_way_to_share_a_patch():
    conv, x = nn.Conv2d(6, 5, 3, 1, 1).requires_grad_(False), torch.randn(2, 6, 7, 9)
    plan = planner.prepare(
        graph_of(conv, x), targets.named("baseline"), False, winners=lambda _: "4"
    )
    for rank in range(4):
        drafts = map(plan.draft, plan.groups)
        steps = [draft.trace(draft.candidates()[: rank + 1][-1]) for draft in drafts]
        assert_matches(vulkite.Model(plan.program(steps))(x), conv(x))
