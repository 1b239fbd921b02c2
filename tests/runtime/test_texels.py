"""Reading weights and activations through texel buffers."""

import io
import json
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import vulkite
from tests.api.test_saving import WEIGHTS, X, conv
from tests.support import Function, assert_matches, graph_of, planned_for, roomy_target
from vulkite import hardware, planner, targets
from vulkite.program import file
from vulkite.runtime.device import Device, open_device

pytestmark = pytest.mark.kernels

# `conv()`, planned in fp32 for an Adreno with Qualcomm's driver.
FIXTURE = Path(__file__).parent.parent / "fixtures" / "format-2-texels.vulkite"
EXPECTED = F.conv2d(torch.tensor(X), torch.tensor(WEIGHTS), padding=1).relu().numpy()


def block(x, first, second):
    y = first(x)
    return (second(y) + y[:, :1]).softmax(1).transpose(1, 3)


@pytest.mark.parametrize("half", [False, True])
def test_every_read_may_be_a_texel(half):
    module = Function(block, nn.Conv2d(3, 24, 3), nn.Conv2d(24, 24, 3, 1, 1, groups=24))
    x, target = torch.randn(2, 3, 9, 7), replace(roomy_target(), reads_texels=True)
    model = planned_for(target, module.requires_grad_(False), x, half=half)
    for step in model.steps:
        assert [n == 0 for n in step.texels] == [b is step.writes for b in step.bindings]
    plain = planned_for(roomy_target(), module, x, half=half)
    np.testing.assert_array_equal(model(x), plain(x))
    assert_matches(model(x), module(x), 1.5e-3 if half else 1e-5)


@pytest.mark.parametrize(("driver", "expected"), [(hardware.QUALCOMM_DRIVER, True), (18, False)])
def test_it_is_the_default_on_qualcomms_own_driver(driver, expected):
    target = targets.for_device(replace(targets.PROFILES["adreno-android"], driver_id=driver))
    program = planner.plan(graph_of(conv()), target)
    assert {bool(step.texels) for step in program.steps} == {expected}


@pytest.mark.parametrize(("side", "is_texels"), [(8, True), (9, False), (None, False)])
def test_a_tensor_that_may_pass_the_limit_stays_in_storage(side, is_texels):
    target = targets.for_device(replace(targets.PROFILES["adreno-android"], max_texels=64))
    model = planned_for(target, conv(), half=False, shapes={"x": (1, 3, 8, side)})
    [step] = (step for step in model.steps if step.op == "conv2d")
    read = {block.role: bool(n) for block, n in zip(step.bindings, step.texels)}
    assert read["weights"]
    assert any(n for b, n in zip(step.bindings, step.texels) if b.role == "activation") == is_texels


def test_a_device_with_fewer_texels_refuses_the_call():
    physical = open_device().physical
    device = Device(replace(physical, info=replace(physical.info, max_texels=16)))
    with pytest.raises(vulkite.DeviceError, match=r"texels, but .* allows 16"):
        vulkite.Model(file.read(FIXTURE), device)(X)


def test_they_are_saved_as_format_2():
    assert_matches(vulkite.load(FIXTURE)(X), EXPECTED)
    file.write(
        planner.plan(graph_of(conv()), targets.named("adreno-android")), saved := io.BytesIO()
    )
    assert json.loads(zipfile.ZipFile(saved).read("program.json"))["version"] == 2
    assert_matches(vulkite.Model(file.read(saved))(X), EXPECTED)


@pytest.mark.parametrize("texels", [[3, 0], [4], [4, 4]])
def test_texels_that_make_no_sense_are_refused(texels):
    program = file.read(FIXTURE)
    steps = replace(program.steps[0], texels=tuple(texels)), *program.steps[1:]
    file.write(replace(program, steps=steps), saved := io.BytesIO())
    with pytest.raises(vulkite.ModelError, match="damaged"):
        file.read(saved)
