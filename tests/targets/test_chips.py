"""What the plans for small GPUs keep to. None of these runs a kernel."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bench import fit
from tests.support import Function, graph_of, integers, node, onnx_model
from vulkite import hardware, lang, planner, targets
from vulkite.kernels.gemm import counts
from vulkite.kernels.gemm.problems import problem_of
from vulkite.lang import ir
from vulkite.targets import chips


def draft_of(layer, shape, target, half=True, **request):
    graph = graph_of(layer, torch.randn(shape), **request)
    target = targets.named(target) if isinstance(target, str) else target
    plan = planner.prepare(graph, target, half, winners=lambda key: "0")
    return plan.draft(next(group for group in plan.groups if group.anchor))


def inner_loop(draft):
    """The ops of the loop that holds the products."""
    with lang.recording() as shaders:
        draft.trace(draft.candidates()[0])
    loops = (item.detail for item in ir.walk(shaders[0].body) if item.op == "loop")
    bodies = ([item.op for item in loop.body] for loop in loops)
    return max(bodies, key=lambda body: body.count("fma"))


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("shapes", [{}, {"input": (None, 64, None, None)}], ids=["fixed", "open"])
@pytest.mark.parametrize("size", [1, 3])
def test_the_inner_loop_only_loads_multiplies_and_steps(size, shapes, half):
    layer = nn.Conv2d(64, 48, size, 1, size // 2)
    body = inner_loop(draft_of(layer, (2, 64, 27, 27), "mali-g610", half, shapes=shapes))
    moves = {"get", "set", "extract", "bitcast", "swizzle"}
    assert set(body) - moves <= {"load", "fma", "add", "mul"}
    assert body.count("add") + body.count("mul") <= body.count("load") + 4


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("size", [1, 3])
def test_mali_has_a_gemm_that_keeps_all_its_threads(size, half):
    draft = draft_of(nn.Conv2d(64, 64, size, padding=size // 2), (1, 64, 56, 56), "mali-g610", half)
    product = counts.product_of(problem_of(draft.job))
    assert min(counts.work(product, c, draft.target).registers for c in draft.candidates()) <= 32


def test_a_deep_layer_on_adreno_leaves_room_for_other_workgroups():
    draft = draft_of(nn.Conv2d(960, 160, 1), (1, 960, 7, 7), "adreno-740")
    assert draft.trace(draft.candidates()[0]).needs.shared_bytes <= 8 << 10


@pytest.mark.parametrize("profile", targets.PROFILES)
def test_timings_of_a_large_gpu_rank_no_small_ones_tiles(profile):
    target, layer = targets.named(profile), nn.Conv2d(96, 144, 1)
    blank = fit.with_weights(target, dict.fromkeys(target.costs.gemm, ({}, {})))
    ranked = [draft_of(layer, (1, 96, 14, 14), each).candidates() for each in (target, blank)]
    assert ranked[0] == ranked[1]


def test_a_chips_own_facts_do():
    target, layer = targets.named("amd-rdna2"), nn.Conv2d(96, 144, 1)
    cramped = replace(target, chip=replace(chips.AMD, residency=((32, 2048),)))
    tiles = [draft_of(layer, (1, 96, 56, 56), x).candidates()[0].tile for x in (target, cramped)]
    assert tiles == [(8, 4), (4, 2)]


@pytest.mark.parametrize(
    ("vendor", "kind", "name", "chip"),
    [
        (hardware.INTEL, "integrated", "Intel(R) UHD Graphics 620", chips.INTEL),
        (hardware.AMD, "integrated", "AMD Radeon 780M", chips.AMD),
        (hardware.AMD, "discrete", "AMD Radeon RX 7900", None),
        (hardware.ARM, "integrated", "Mali-G76 MC4", chips.OLD_MALI),
        (hardware.ARM, "integrated", "Mali-G57", chips.MALI),
        (hardware.ARM, "integrated", "Mali-G715-Immortalis MC11", chips.MALI),
    ],
)
def test_each_family_has_its_own_chip(vendor, kind, name, chip):
    assert targets.for_device(hardware.DeviceInfo(name, kind, vendor)).chip is chip


@pytest.mark.parametrize("profile", ["mali-g610", "mali-g52", "v3d"])
def test_attention_uses_no_shared_memory_that_is_off_the_chip(profile):
    layer = Function(lambda x: F.scaled_dot_product_attention(x, x, x))
    draft = draft_of(layer, (1, 3, 197, 64), profile)
    step = draft.trace(draft.candidates()[0])
    assert (step.op, step.needs.shared_bytes) == ("attention", 0)


@pytest.mark.parametrize(
    ("profile", "channels", "side", "is_fused"),
    [("amd-rdna2", 16, 112, True), ("amd-rdna2", 96, 14, False), ("mali-g610", 16, 112, False)],
)
def test_a_mobile_block_is_fused_where_that_pays(profile, channels, side, is_fused):
    wide = 6 * channels
    layers = nn.Conv2d(channels, wide, 1), nn.Conv2d(wide, wide, 3, 1, 1, groups=wide)
    module = nn.Sequential(*layers, nn.Conv2d(wide, channels, 1))
    graph = graph_of(module, torch.randn(1, channels, side, side))
    program = planner.plan(graph, targets.named(profile), half=True)
    assert ("inverted_residual" in [step.op for step in program.steps]) == is_fused


@pytest.mark.parametrize("profile", targets.PROFILES)
def test_a_product_of_two_integer_inputs_has_a_plan(profile):
    inputs = {"a": integers(np.uint8, 9, 20), "b": integers(np.int8, 20, 7)}
    graph = graph_of(onnx_model(node("MatMulInteger", "a b"), inputs))
    assert "matmul" in [step.op for step in planner.plan(graph, targets.named(profile)).steps]
