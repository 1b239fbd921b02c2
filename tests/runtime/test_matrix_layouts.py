"""Which lane holds which element of a matrix: finding out, relying on it, and checking it."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import vulkite
from bench.fingerprint import H100
from tests.support import TOLERANCE, assert_matches, graph_of, needs, random, roomy_target
from vulkite import planner, targets
from vulkite.api import compiler
from vulkite.hardware import DeviceInfo, FragmentLayout, MatrixLayouts
from vulkite.kernels.common.fragments import RelabelledLayout
from vulkite.runtime import probe
from vulkite.runtime.device import open_device

NVIDIA = FragmentLayout((1, 8, 128, 2, 4, 16, 32, 64))
IN_ANOTHER_ORDER = FragmentLayout((1, 128, 8, 2, 4, 16, 32, 64))
BY_COLUMNS = FragmentLayout((32, 64, 128, 1, 2, 4, 8, 16))


@pytest.mark.parametrize("run", [4, 8])
@pytest.mark.parametrize(
    "layouts", [[NVIDIA] * 2, [IN_ANOTHER_ORDER, BY_COLUMNS], [BY_COLUMNS] * 2]
)
def test_relabelled_fragments_give_the_product(layouts, run):
    """With NumPy as the matrix unit, for layouts that this device does not have."""
    left, total = RelabelledLayout(layouts[0], 16, 32, 8), RelabelledLayout(layouts[1], 16, 32, run)
    a, b = random(16, left.order.size), random(total.order.size, left.order.size, seed=1)
    lefts = np.zeros((left.count, 256))
    for lane, places in enumerate(np.reshape(layouts[0].positions(), (32, -1))):
        line, start = left.corner(lane)
        runs = [a[line + y, start : start + left.run] for y in left.lines]
        lefts[:, places] = left.elements(runs)
    sums = [
        sum(x.reshape(16, 16) @ b[columns][:, ks].T for x, ks in zip(lefts, left.order))
        for columns in total.order
    ]
    result = np.full((16, len(b)), np.nan)
    for lane, places in enumerate(np.reshape(layouts[1].positions(), (32, -1))):
        line, start = total.corner(lane)
        for y, values in zip(total.lines, total.runs([[*x.flat[places]] for x in sums])):
            result[line + y, start : start + total.run] = values
    np.testing.assert_allclose(result, a @ b.T, atol=1e-4)


def test_only_a_regular_layout_is_trusted():
    holders = np.argsort(NVIDIA.positions())
    assert probe.as_layout(holders) == NVIDIA
    assert probe.as_layout(holders % 128) is None
    holders[[3, 77]] = holders[[77, 3]]
    assert probe.as_layout(holders) is None


def test_layouts_keep_the_name_that_saved_programs_know():
    name = (
        "fp16 cooperative matrix 16x16x16 held as "
        "1.8.128.2.4.16.32.64 1.128.8.2.4.16.32.64 32.64.128.1.2.4.8.16"
    )
    layouts = MatrixLayouts(NVIDIA, IN_ANOTHER_ORDER, BY_COLUMNS)
    assert layouts.feature((16, 16, 16)) == name
    device = DeviceInfo("GPU", features=("fp16 cooperative matrix 16x16x16", name))
    assert targets.for_device(device).layouts == layouts
    assert targets.named(H100).layouts == (NVIDIA, NVIDIA, NVIDIA)


def test_compiling_for_a_device_uses_the_layouts_that_were_probed(monkeypatch):
    known = targets.named(H100).device
    reported = replace(known, features=tuple(x for x in known.features if "held as" not in x))
    monkeypatch.setattr(compiler, "probed", lambda device: known)
    options = compiler.Options((torch.randn(196, 768),), precision="fp16")
    built = compiler.build(nn.Linear(768, 768), options, SimpleNamespace(info=reported))
    assert "direct" in [step.config.get("core") for step in built.program.steps]


@pytest.mark.parametrize("damaged", ["as 1.8.8.2", "as 1.8.x.2", "as 1 1.8.128.2", "as 8.128.2"])
def test_a_target_with_impossible_layouts_is_refused(damaged, tmp_path):
    (path := tmp_path / "gpu.json").write_text(H100.read_text().replace("as 1.8.128.2", damaged))
    with pytest.raises(vulkite.UsageError, match=r"gpu\.json"):
        targets.named(path)


@pytest.mark.kernels
def test_a_saved_program_is_refused_where_the_layout_differs(tmp_path, monkeypatch):
    target = replace(roomy_target(), counts_instructions=False, use_matrices=True)
    needs(target.layouts, "known matrix layout")
    module, x = nn.Linear(32, 32), torch.randn(8, 32)
    program = planner.plan(graph_of(module, x), target, half=True)
    vulkite.Model(program).save(path := tmp_path / "direct.vulkite")
    assert_matches(vulkite.load(path)(x), module(x).detach(), TOLERANCE["fp16"])
    monkeypatch.setattr(vulkite.api.needs, "probed", lambda _: open_device().info)
    with pytest.raises(vulkite.DeviceError, match=r"held as .* Compile it for this device"):
        vulkite.load(path)
