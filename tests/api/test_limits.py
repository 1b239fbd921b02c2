"""Work beyond one binding, dispatch, loop or submit, and devices that fail."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import vulkite
from tests.api.test_api import affine
from tests.support import (
    Function,
    assert_matches,
    check,
    graph_of,
    node,
    onnx_model,
    random,
    run_onnxruntime,
    target_with_bindings_of,
)
from vulkite import planner
from vulkite.runtime import device, pacing
from vulkite.runtime import vulkan as vk
from vulkite.runtime.commands import Commands
from vulkite.runtime.device import open_device


def largest_block(program):
    return max(block.nbytes for step in program.steps for block in step.bindings)


def upscaler():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.PReLU(8),
        nn.Conv2d(8, 12, 3, padding=1),
        nn.PixelShuffle(2),
    ).requires_grad_(False)


BANDED = {
    "upscaler": upscaler(),
    "classifier": nn.Sequential(
        nn.Conv2d(3, 16, 5, 1, 4, 2),
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        nn.Conv2d(16, 48, 3, groups=16),
        nn.AdaptiveAvgPool2d(3),
        nn.Flatten(),
        nn.Linear(432, 50),
    ),
    "decoder": Function(
        lambda x, up: torch.cat([up(x), F.interpolate(x, None, 2, "bilinear")], 1).softmax(1),
        nn.ConvTranspose2d(3, 5, 4, 2, 1),
    ),
    "norms": Function(lambda x: F.instance_norm(F.pad(x, (2, 1, 30, -3)).flip(2)).cumsum(3)),
    "tokens": Function(
        lambda x, table: F.scaled_dot_product_attention(*[table(x[:, 0, :, :9].abs().long())] * 3),
        nn.Embedding(500, 24),
    ),
}


@pytest.mark.parametrize("name", BANDED)
def test_tensors_beyond_one_binding(name, tmp_path):
    module, x = BANDED[name].eval().requires_grad_(False), torch.randn(1, 3, 61, 50)
    program = planner.plan(graph_of(module, x), target_with_bindings_of(30_000))
    assert largest_block(program) <= 30_000
    vulkite.Model(program, now=False).save(tmp_path / "m")
    assert_matches(vulkite.load(tmp_path / "m")(x), module(x))


@pytest.mark.parametrize(
    ("module", "shape"),
    [
        pytest.param(upscaler(), (1, 3, 2160, 3840), id="4K", marks=pytest.mark.full),
        pytest.param(
            nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 3, 3)),
            (1, 3, 3000, 3000),
            id="1.1 GB in the middle",
            marks=pytest.mark.full,
        ),
        pytest.param(upscaler(), (1, 3, 1500, 2000), id="3 megapixels"),
    ],
)
def test_a_large_frame_within_the_baseline_limits(module, shape):
    model = check(module, shape, target="baseline")
    assert largest_block(model.program) <= 128 << 20


def test_tiles_shrink_to_fit(monkeypatch):
    module, x = upscaler(), torch.randn(1, 3, 300, 200)
    model = vulkite.compile(module, x, shapes={"input": (1, 3, None, None)})
    monkeypatch.setattr("vulkite.api.tiling.MOST_BYTES", 2_500_000)
    assert_matches(vulkite.run_tiled(model, x.numpy()), module(x))
    assert model.memory["activation"] + model.memory["output"] <= 2_500_000


def test_more_workgroups_than_one_dispatch_holds():
    x = np.arange(70_000 * 64 * 4, dtype="f") % 1000
    model = vulkite.compile(affine(x.shape), target="baseline")
    assert model.steps[0].groups > 65_535
    np.testing.assert_array_equal(model(x), 2 * x + 1)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x @ x.T, (3, 300_001)),
        (lambda x: F.avg_pool2d(x, 300, 20), (1, 2, 330, 300)),
        (lambda x: F.max_pool2d(x, 300), (1, 2, 300, 300)),
        (
            lambda x: (x.mean(1), x.amin(1), x.softmax(1), F.layer_norm(x, x.shape[1:])),
            (2, 300_001),
        ),
        (lambda x: x.cumsum(0), (300_001,)),
    ],
)
def test_sums_longer_than_lavapipes_loops(function, shape):
    x = torch.rand(shape)
    expected = torch.utils._pytree.tree_map(torch.Tensor.float, function(x.double()))
    assert_matches(vulkite.compile(Function(function), x)(x), expected)


def test_a_long_sum_of_products_does_not_overflow_fp16():
    check(lambda x: (x @ x.T / 40_000) @ x[:, :2], 9 + torch.rand(4, 40_000), precision="fp16")


def test_a_loop_that_the_driver_would_cut_short_is_refused():
    proto = onnx_model(node("CumSum", "x axis"), {"x": ["n"]}, {"axis": 0})
    model, x = vulkite.compile(proto), np.ones(300_000, "f")
    if "llvmpipe" in model.device.name:
        with pytest.raises(vulkite.DeviceError, match=r"75,001 times.*65,535.*shapes="):
            model(x)
        x = x[:262_000]
    assert_matches(model(x), run_onnxruntime(proto, {"x": x}))


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (["n", 1], r"takes 4,800,000,000 bytes.*at most.*shapes="),
        ([40_000, 1], r"activations take [\d,]+ bytes, but .* has 1,000,000\."),
    ],
)
def test_what_cannot_fit_is_refused_before_allocating(shape, message, monkeypatch):
    monkeypatch.setattr(open_device(), "memory_bytes", 10**6)
    nodes = [node("Expand", "x n", "t"), node("Softmax", "t", "u"), node("ReduceMax", "u")]
    model = vulkite.compile(onnx_model(nodes, {"x": shape}, {"n": [1, 30_000]}))
    with pytest.raises(vulkite.DeviceError, match=message):
        model(np.ones((40_000, 1), "f"))
    assert set(model.memory.values()) <= {0, model.memory["weights"]}
    assert vulkite.compile(affine([1]))(np.ones(1, "f")) == 3


def test_pacing_learns_which_step_is_slow():
    paced, real = pacing.Pacing([5000] * 3, [(10**6, 0)] * 3, "discrete"), [1e-6, 1e-3, 1e-5]

    def run():
        return [sum(len(groups) * real[step] for step, groups in each) for each in paced.submits]

    for _ in range(3):
        paced.correct(run())
    assert not paced.correct(run())
    assert max(run()) < 0.2
    assert len(run()) < 110
    for step in range(3):
        done = [g for each in paced.submits for s, groups in each if s == step for g in groups]
        assert done == [*range(5000)]
    real = [1e-6] * 3
    assert paced.correct(run())
    assert len(run()) == 1


@pytest.fixture
def submits(monkeypatch):
    """Counts them, with a limit so short that any run takes many."""
    made, submit = [], Commands.submit
    monkeypatch.setattr(pacing, "SECONDS", 1e-7)
    monkeypatch.setattr(Commands, "submit", lambda self: made.append(self) or submit(self))
    return made


@pytest.mark.kernels
def test_a_run_in_many_submits(submits):
    module, x = upscaler(), torch.randn(1, 3, 200, 300)
    model = check(module, x)
    submits.clear()
    for y in [model(-x), *model.map([-x, -x])]:
        assert_matches(y, module(-x))
    assert len(submits) > 3 * 2 * len(model.steps)
    assert min(model.time(x).steps) > 0


def test_ctrl_c_stops_between_submits(submits, monkeypatch):
    module, x = upscaler(), torch.randn(1, 3, 200, 300)
    model, wait = check(module, x), Commands.wait
    submits.clear()

    def interrupted(commands):
        if len(submits) == 3:
            raise KeyboardInterrupt
        return wait(commands)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Commands, "wait", interrupted)
        model(-x)
    assert len(submits) == 3
    assert_matches(model(2 * x), module(2 * x))


class Failing:
    """Vulkan, with one function that returns `result` after its first `after` calls."""

    def __init__(self):
        self.function = None

    def __getattr__(self, name):
        def call(*args):
            if name == self.function:
                self.after -= 1
                if self.after < 0:
                    return self.result
            return getattr(vk.library(), name)(*args)

        return call

    def fail(self, function, result, after=0):
        self.function, self.result, self.after = function, result, after


@pytest.fixture
def failing(monkeypatch):
    monkeypatch.setattr(device, "open_devices", {})
    open_device().lib = lib = Failing()
    return lib


@pytest.mark.parametrize("function", ["vkQueueSubmit", "vkGetFenceStatus"])
def test_a_lost_device(failing, function):
    model, other, x = vulkite.compile(affine([4])), vulkite.compile(affine([4])), random(4)
    frame = other.frame(x)
    assert_matches(model(x), 2 * x + 1)
    failing.fail(function, vk.DEVICE_LOST)
    with pytest.raises(vulkite.DeviceError, match="lost"):
        model(-x)
    failing.fail(None, 0)
    for call in lambda: model(-x), lambda: other(-x), lambda: next(other.map([x])), frame:
        with pytest.raises(vulkite.DeviceError, match=r"lost.*again"):
            call()
    assert_matches(vulkite.compile(affine([4]))(-x), 1 - 2 * x)


@pytest.mark.parametrize(
    "function",
    [
        "vkAllocateMemory",
        "vkCreateBuffer",
        "vkCreateComputePipelines",
        "vkAllocateDescriptorSets",
        "vkEndCommandBuffer",
        "vkQueueSubmit",
    ],
)
def test_running_out_of_memory_at_any_point(failing, function):
    proto = onnx_model(node("Conv", "x w"), {"x": (1, 3, 5, 5)}, {"w": random(4, 3, 3, 3)})
    program, x = vulkite.compile(proto).program, random(1, 3, 5, 5)
    expected, failures = run_onnxruntime(proto, {"x": x}), 0
    for after in range(12):
        model = vulkite.Model(program, now=False)
        failing.fail(function, -2, after)
        try:
            assert_matches(model(x), expected)
        except vulkite.DeviceError as error:
            assert "out of memory" in str(error)
            failures += 1
        failing.fail(None, 0)
        assert_matches(model(x), expected)
    assert failures
