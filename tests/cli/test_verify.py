"""`vulkite verify` with several samples, and with ops that rank."""

import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import vulkite
from tests.cli.test_cli import save_identity, strict_json
from tests.support import Function, error, node, onnx_model, random

HALF = "--precision", "fp16"


def test_every_sample_is_checked_and_recorded(command):
    nodes = [node("MatMul", "x w", "t"), node("MatMul", "t w")]
    onnx.save(onnx_model(nodes, {"x": (1, 4)}, {"w": np.eye(4, dtype="f")}), "m.onnx")
    Path("in").mkdir()
    np.save("in/a.npy", random(1, 4))
    np.save("in/b.npy", 1e6 * random(1, 4))
    assert "Within" in command("verify", "m.onnx", "in", "--record", "r.npz")
    for inputs in ["in"], ["in/a.npy", "in/b.npy"], ["--against", "r.npz"]:
        report = strict_json(command("verify", "m.onnx", *inputs, *HALF, "--json", status=1))
        assert [sample["passed"] for sample in report["samples"]] == [True, False]
        assert report["errors"] == {"y": None}


def test_no_input_is_ignored(command):
    save_identity((1, 4))
    np.save("a.npy", random(1, 4))
    command("verify", "same.onnx", "a.npy", "--record", "r.npz")
    recorded = Path("r.npz").read_bytes()
    printed = command("verify", "same.onnx", "a.npy", "gone.npy", "--record", "r.npz", status=1)
    assert "gone.npy: It cannot be read" in printed
    assert Path("r.npz").read_bytes() == recorded
    assert "no INPUT" in command("verify", "same.onnx", "a.npy", "--against", "r.npz", status=1)


def save_overflow(name):
    nodes = [
        node("Conv", "x a", "t", name=name),
        node("Mul", "t gain", "scaled"),
        node("Identity", "scaled", "same"),
        node("Relu", "same", "r"),
        node("Conv", "r b", "u", name="second"),
        node("Tanh", "u", "v"),
        node("Conv", "v c", name="third"),
    ]
    weights = {"a": random(8, 3, 1, 1), "b": random(8, 8, 1, 1), "c": random(4, 8, 3, 3)}
    weights |= {"b": weights["b"] / 1e5, "gain": np.float32(1e5)}
    onnx.save(onnx_model(nodes, {"x": (1, 3, 6, 6)}, weights), "m.onnx")
    np.save("x.npy", random(1, 3, 6, 6))


def advice(command, *args):
    return shlex.split(command("verify", *args, *HALF, status=1).splitlines()[-1])


@pytest.mark.parametrize("name", ["/stem/Conv", "-a[0] *?'\"$HOME;\\", "d\xe9j\xe0\n\x1b[2J"])
def test_the_advice_cures_an_overflow(command, name):
    save_overflow(name)
    words = advice(command, "m.onnx", "x.npy")
    assert "Within 0.05" in command("verify", "m.onnx", "x.npy", *HALF, *words)
    steps = strict_json(command("inspect", "m.onnx", *HALF, *words, "--json"))["steps"]
    layers = [step["dtype"] for step in steps if "conv" in step["op"]]
    assert layers == ["fp32", "fp32", "fp16"]


def test_an_overflow_of_partial_sums_is_cured(command):
    """Each product is beyond fp16, but they cancel."""
    weights = {"w": np.float32([[8] * 32, [-8] * 32] * 32) + random(64, 32) / 100}
    onnx.save(onnx_model(node("MatMul", "x w"), {"x": (32, 64)}, weights), "m.onnx")
    np.save("x.npy", np.full((32, 64), 1e4, "f"))
    if "fp16 arithmetic" not in vulkite.devices()[0].features:
        pytest.skip("this device has no fp16 arithmetic")
    arguments = "m.onnx", "x.npy", "--target", "mali-g52"
    assert "Within" in command("verify", *arguments, *HALF, *advice(command, *arguments))


def test_every_command_keeps_nodes_in_fp32(command):
    save_overflow("first")
    words = advice(command, "m.onnx", "x.npy", "--record", "r.npz")
    command("compile", "m.onnx", *HALF, *words)
    assert "Within" in command("verify", "m.vulkite", "--against", "r.npz")
    command("run", "m.onnx", "x.npy", *HALF, *words, "-o", "out")
    assert error(np.load("out/x.npy.npy"), np.load("r.npz")["arr_0"]) < 2e-3
    for name in "bench", "profile":
        assert "matches no node" in command(name, "m.onnx", *HALF, "--keep-fp32", "no", status=1)


def test_an_error_that_is_no_overflow_gets_no_advice(command):
    save_overflow("first")
    printed = command("verify", "m.onnx", *HALF, "--tolerance", "1e-12", status=1)
    assert "--keep-fp32" not in printed


def test_a_recording_from_the_first_release(command):
    save_identity((1, 4))
    np.savez("r.npz", random(1, 4), **{"input:x": random(1, 4)})
    assert "Within" in command("verify", "same.onnx", "--against", "r.npz")


# In fp16 the values near 3 become equal, and so do those near 1, of which the top 4 hold one.
SCORES = np.float32([[0.1, 3.0, 1.0, 3.0001, 2.0, 1.0001, -1.0, 0.5]])
RANKERS = {
    "values and indices": ([], "v i"),
    "indices": ([], "i"),
    "rows": ([node("Gather", "table i", "rows")], "rows"),
    "rows and indices": ([node("Gather", "table i", "rows")], "rows i"),
    "indices beside other scores": ([node("Slice", "s start k one", "few")], "i few"),
    "argmax": ([node("ArgMax", "s", "best", axis=1, keepdims=0)], "best"),
    "argmin": ([node("Neg", "s", "n"), node("ArgMin", "n", "best", axis=1)], "best"),
}


def save_ranker(nodes, outputs, **attributes):
    first = [node("MatMul", "x w", "s"), node("TopK", "s k", "v i", **attributes)]
    constants = {
        "w": np.eye(8, dtype="f"),
        "k": [4],
        "start": [0],
        "one": [1],
        "table": random(8, 3),
    }
    onnx.save(onnx_model(first + nodes, {"x": SCORES}, constants, outputs), "m.onnx")
    np.save("x.npy", SCORES)


@pytest.mark.parametrize("case", RANKERS)
def test_near_ties_may_rank_either_way(command, case):
    save_ranker(*RANKERS[case])
    assert "near ties" not in command("verify", "m.onnx", "x.npy", "--record", "r.npz")
    assert "near ties" in command("verify", "m.onnx", "x.npy", *HALF)
    command("compile", "m.onnx", *HALF)
    assert "near ties" in command("verify", "m.vulkite", "--against", "r.npz")


def test_layers_after_a_near_tie_are_still_checked(command):
    nodes = [node("Gather", "table i", "r"), node("Flatten", "r", "f"), node("Tanh", "f")]
    save_ranker(nodes, "y", sorted=0)
    assert "near ties" in command("verify", "m.onnx", "x.npy", *HALF)
    printed = command("verify", "m.onnx", "x.npy", *HALF, "--tolerance", "1e-9", status=1)
    assert "diverge is s (MatMul)" in printed


def test_near_ties_in_pytorch(command):
    def rank(x, eye, table):
        s = x @ eye
        low = (-s).topk(4, largest=False).indices
        return table[s.topk(4).indices], low, s.argmax(), s.max(1)[1], s.argsort(descending=True)

    module = Function(rank, torch.eye(8), torch.randn(8, 3))
    torch.export.save(torch.export.export(module, (torch.tensor(SCORES),)), "m.pt2")
    np.save("x.npy", SCORES)
    assert "near ties" in command("verify", "m.pt2", "x.npy", *HALF)


@pytest.mark.parametrize("outputs", ["v i", "i", "rows"])
@pytest.mark.parametrize(
    "indices",
    [[3, 4, 1, 5], [3, 3, 4, 5], [3, 1, 0, 5], [3, 1, 5, 2]],
    ids=["out of order", "repeated", "a low score", "one missed"],
)
def test_wrong_indices_are_caught(command, outputs, indices):
    nodes = [node("Gather", "table i", "rows")]
    save_ranker(nodes, outputs)
    command("verify", "m.onnx", "x.npy", "--record", "r.npz")
    wrong = onnx.load("m.onnx")
    wrong.graph.node[1].output[1] = "unused"
    wrong.graph.initializer.append(onnx.numpy_helper.from_array(np.int64([indices]), "given"))
    wrong.graph.node.insert(2, node("Identity", "given", "i"))
    onnx.save(wrong, "wrong.onnx")
    assert "Beyond" in command("verify", "wrong.onnx", "--against", "r.npz", *HALF, status=1)


@pytest.mark.parametrize("spoiled", ["v", "rows"])
def test_a_tie_excuses_no_other_error(command, spoiled):
    """The last of the top 4 ties with the next, but the model chooses as the reference does."""
    save_ranker([node("Gather", "table i", "rows")], f"{spoiled} i")
    command("verify", "m.onnx", "x.npy", "--record", "r.npz")
    with np.load("r.npz") as saved:
        arrays = dict(saved)
    arrays["arr_0"][0, -1] += 1
    np.savez("r.npz", **arrays)
    assert "Beyond" in command("verify", "m.onnx", "--against", "r.npz", status=1)


def test_an_index_that_is_off_by_one_is_wrong(command):
    x = np.zeros((1, 5000), "f")
    x[0, 4000] = 1
    np.save("x.npy", x)
    search = node("ArgMax", "x", "i", axis=1)
    onnx.save(onnx_model(search, {"x": x}, outputs="i"), "m.onnx")
    onnx.save(onnx_model([search, node("Add", "i one")], {"x": x}, {"one": [1]}), "wrong.onnx")
    command("verify", "m.onnx", "x.npy", "--record", "r.npz")
    assert "1 of the indices" in command("verify", "wrong.onnx", "--against", "r.npz", status=1)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_pytorch_gets_inputs_in_the_memory_order_that_it_exported(command, axes):
    example = torch.zeros(2, 3, 8, 8).permute(axes).contiguous().permute(*np.argsort(axes))
    module = Function(lambda x: x.permute(axes).view(x.shape[0], -1).relu())
    sizes = torch.export.ShapesCollection()
    sizes[example] = {0: torch.export.Dim.AUTO}
    torch.export.save(torch.export.export(module, (example,), dynamic_shapes=sizes), "m.pt2")
    x = np.random.default_rng(0).normal(size=(2, 3, 8, 8))
    np.save("c.npy", x)
    np.save("fortran.npy", np.asfortranarray(x))
    assert "Within" in command("verify", "m.pt2", "c.npy", "fortran.npy")
