"""Calling `vulkite.compile`, and calling what it returns."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import vulkite
from tests import validation
from tests.support import (
    Function,
    assert_matches,
    check,
    export_onnx,
    node,
    onnx_model,
    random,
)


class Pair(nn.Module):
    def forward(self, left, right):
        return {"sum": left + right, "parts": [left * 2, None]}


def affine(shape=(1, 3, 32, 32)):
    nodes = [node("Mul", "x two", "t"), node("Add", "t one")]
    return onnx_model(nodes, {"x": shape}, {"two": np.float32(2), "one": np.float32(1)})


def run_python(code, **environment):
    env = {**validation.without_layer(), **environment}
    result = subprocess.run(
        [sys.executable, "-c", code],
        env=env,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    return result.stdout + result.stderr


def test_every_kind_of_source(tmp_path):
    module, x = nn.Sequential(nn.Conv2d(3, 5, 3), nn.ReLU()).eval(), torch.randn(2, 3, 6, 6)
    program, proto = torch.export.export(module, (x,)), export_onnx(module, x)
    torch.export.save(program, tmp_path / "m.pt2")
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    for source in program, tmp_path / "m.pt2", str(tmp_path / "m.onnx"), proto:
        assert_matches(vulkite.compile(source)(x), module(x).detach())


def test_results_follow_the_inputs_library_and_the_modules_structure():
    a, b = torch.randn(3), torch.randn(3)
    model = vulkite.compile(Pair(), {"left": a.numpy(), "right": b})
    assert torch.equal(model(a, right=b)["sum"], a + b)
    result = model(right=b.numpy(), left=a.numpy())
    assert isinstance(result["sum"], np.ndarray)
    assert result["parts"][1] is None


def test_a_later_call_or_closing_never_changes_a_result():
    with vulkite.compile(affine([2])) as model:
        first = model(np.float32([1, 2]))
        model(np.float32([5, 6]))
    assert first.tolist() == [3, 5]
    assert model.memory == {}
    with pytest.raises(vulkite.UsageError, match="closed"):
        model(first)


@pytest.mark.parametrize("size", [8, 1024])
def test_unusual_arrays(size):
    x, model = random(size, size), vulkite.compile(affine([size, size]))
    for odd in (
        x.T.copy().T,
        x.astype(">f4"),
        np.broadcast_to(x, x.shape),
        torch.tensor(x, requires_grad=True),
    ):
        np.testing.assert_allclose(model(odd), 2 * x + 1, atol=1e-6)


@pytest.mark.parametrize(
    ("args", "named", "message"),
    [
        ([np.zeros((2, 4), "f")], {}, r"'x' must be float32 \[2, 3\], but it is float32 \[2, 4\]"),
        ([np.zeros((2, 3))], {}, r"must be float32 \[2, 3\], but it is float64"),
        ([torch.zeros(2, 3, dtype=torch.bfloat16)], {}, r"must be float32 \[2, 3\]"),
        (["photo.jpg"], {}, r"must be float32 \[2, 3\]"),
        ([], {"image": 0}, r"takes 'x' \(float32 \[2, 3\]\), but there is no input 'image'"),
        ([0, 0], {}, "2 inputs were given"),
        ([0], {"x": 0}, "given twice"),
    ],
)
def test_a_wrong_input_says_what_was_expected(args, named, message):
    with pytest.raises(vulkite.InputError, match=message):
        vulkite.compile(affine([2, 3]))(*args, **named)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8"}, "already quantized"),
        ({"shapes": {"image": (2, 3)}}, r"no input 'image'. Its inputs are \['x'\]"),
        ({"shapes": {"x": (2, 4)}}, r"is \[2, 3\], so it cannot be \[2, 4\]"),
        ({"shapes": {"x": "2x3"}}, "whole numbers"),
        ({"outputs": ["tt"]}, "no value 'tt'. Similar names are 't'"),
        ({"target": "mali"}, "mali-g610"),
        ({"target": 3}, "device="),
        ({"shapes": (2, 3)}, "by input name"),
        ({"normalize": True}, "mean, std"),
        ({"target": "v3d", "tune": True}, "cannot go with"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(vulkite.UsageError, match=message):
        vulkite.compile(affine([2, 3]), **options)


def test_a_module_needs_example_inputs():
    with pytest.raises(vulkite.UsageError, match="example inputs"):
        vulkite.compile(nn.ReLU())


def test_every_unsupported_onnx_op_is_listed_with_its_node():
    nodes = [
        node("Det", "x", "a", name="first"),
        node("Relu", "a", "b"),
        node("NonZero", "x", "c", name="second"),
    ]
    nodes.append(node("NonMaxSuppression", "b c", name="third"))
    with pytest.raises(vulkite.UnsupportedError) as caught:
        vulkite.compile(onnx_model(nodes, {"x": (3, 3)}))
    assert str(caught.value).splitlines()[1:] == [
        "  Det (float32): this op is unsupported (at first)",
        "  NonZero (float32): this op is unsupported (at second)",
        "  NonMaxSuppression: its result has no fixed size. "
        "Cut the graph before it with `outputs=` (at third)",
    ]


def test_every_unsupported_torch_op_is_listed_with_its_node():
    module = Function(lambda x, layer: layer(x.lgamma()), Function(torch.erfinv))
    with pytest.raises(vulkite.UnsupportedError, match=r"(?s)lgamma.*float32.*erfinv.*at layers.0"):
        vulkite.compile(module, torch.rand(3))


@pytest.mark.parametrize("layer", [nn.BatchNorm2d(3), nn.Dropout(), nn.Dropout2d()], ids=str)
def test_training_mode_is_refused(layer):
    with pytest.raises(vulkite.UnsupportedError, match=r"eval\(\)"):
        vulkite.compile(layer, torch.randn(2, 3, 4, 4))


def test_changing_an_input_or_a_buffer_is_refused():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, x):
            return x * self.calls.add_(1)

    with pytest.raises(vulkite.UnsupportedError, match=r"a change to a buffer.*at calls"):
        vulkite.compile(Counter(), torch.randn(3))
    with pytest.raises(vulkite.UnsupportedError, match="a change to a buffer or an input"):
        vulkite.compile(Function(lambda x: x.add_(1) * 2), torch.randn(3))


def test_outputs_cut_the_graph():
    x = random(3, 3)
    proto = onnx_model([node("Neg", "x", "t"), node("Det", "t")], {"x": x})
    np.testing.assert_array_equal(vulkite.compile(proto, outputs=["t"])(x), -x)
    module = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), Function(torch.erfinv)).requires_grad_(False)
    assert_matches(vulkite.compile(module, (x,), outputs=["1"])(x), module[:2](torch.tensor(x)))


@pytest.mark.parametrize("shared", [True, False])
def test_threads_get_their_own_answers(shared):
    model = vulkite.compile(affine())

    def work(k):
        own, x = model if shared else vulkite.compile(affine()), np.full((1, 3, 32, 32), k, "f")
        return all((own(x) == 2 * k + 1).all() for _ in range(200))

    with ThreadPoolExecutor(12) as pool:
        assert all(pool.map(work, range(12)))


POOLING = """
import io, os, numpy as np, onnx, vulkite
graph = 'g (float[1,3,64,64] x) => (float[] y) {y = MaxPool<kernel_shape=[3,3]>(x)}'
model = vulkite.compile(onnx.parser.parse_model('<ir_version: 8, opset_import: ["" : 17]>' + graph))
x = np.ones((1, 3, 64, 64), "f")
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="needs /proc")
@pytest.mark.parametrize(
    "rounds", [(5000, 200), pytest.param((100_000, 500), marks=pytest.mark.full)]
)
def test_memory_and_handles_level_off(rounds):
    code = f"""{POOLING}
import pickle
from vulkite.runtime.device import Resources
live, defer = set(), Resources.defer  # Every Vulkan object, GPU memory included.
def counted(self, release):
    live.add(release)
    defer(self, lambda: (live.remove(release), release()))
Resources.defer, saved = counted, pickle.dumps(model)
def use(calls, loads):
    for _ in range(calls): model(x)
    for _ in range(loads): pickle.loads(saved)(x)
    resident = int(open("/proc/self/statm").read().split()[1]) * 4096
    return np.array([resident, len(os.listdir("/proc/self/fd")), len(live)])
before = use(500, 40)
print("grew by", *use{rounds} - before)
"""
    memory, *handles = map(int, run_python(code).partition("grew by")[2].split()[:3])
    assert memory < 12 << 20
    assert handles[0] == 0
    assert handles[1] <= 0


def test_exit_is_clean_whatever_holds_the_model():
    code = f"""{POOLING}
import threading, time
frame, frames, model.cycle = model.frame(x), model.map([x] * 9), model
next(frames)
def forever():
    while True: model(x)
threading.Thread(target=forever, daemon=True).start()
time.sleep(0.2)
"""
    environment = validation.without_layer() | {"VULKITE_DEVICE": "0"}
    result = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, timeout=60
    )
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_told_to_spawn():
    code = """
import os, numpy as np, onnx, vulkite
text = '<ir_version: 8, opset_import: ["" : 17]> g (float[1] x) => (float[1] y) {y = Neg(x)}'
model = vulkite.compile(onnx.parser.parse_model(text))
if (child := os.fork()) == 0:
    try: model(np.ones(1, "f"))
    except vulkite.DeviceError as error: print(error, flush=True)
    model.close()
    os._exit(0)
os.waitpid(child, 0)
print("parent", model(np.ones(1, "f")))
"""
    output = run_python(code)
    assert '"spawn"' in output
    assert "parent [-1.]" in output


def test_importing_loads_no_framework_compiler_or_driver():
    code = "import sys, vulkite; print({'torch', 'onnx', 'vulkite.lang'} & {*sys.modules})"
    assert run_python(code, VULKITE_LOADER="/missing").strip() == "set()"


def test_timing_covers_every_step():
    x = torch.randn(1, 3, 32, 32)
    model = check(nn.Conv2d(3, 8, 3), x)
    timing = model.time(x)
    assert len(timing.steps) == len(model.steps)
    assert min(timing.total, *timing.steps) > 0


def test_synchronisation_checking_notices_a_missing_barrier(monkeypatch):
    if not validation.installed():
        pytest.skip("the Khronos validation layer is not installed")
    monkeypatch.setattr(
        "vulkite.runtime.dispatches.barriers", lambda steps, _: [False] * len(steps)
    )
    x = torch.randn(1, 3, 8, 8)
    vulkite.compile(nn.Conv2d(3, 8, 3), x)(x)
    assert "READ_AFTER_WRITE" in validation.new_messages().replace("-", "_")
