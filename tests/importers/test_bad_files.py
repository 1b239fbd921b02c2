"""Mistaken, damaged and absurd files, opened in a process with little memory and time."""

import json
import pickle
import sys
import zipfile
from random import Random

import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from torch import nn

from tests.api.test_api import run_python
from tests.importers.test_files import X, conv, edited
from tests.support import node, onnx_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")
HUGE = 10**6
CHILD = """
import json, pathlib, resource, signal, sys, onnx, torch, vulkite
used = int(open("/proc/self/statm").read().split()[0]) * 4096
resource.setrlimit(resource.RLIMIT_AS, (used + (2 << 30),) * 2)
signal.signal(signal.SIGVTALRM, lambda *_: sys.exit(f"{path} took too long"))
found = {}
for path in sorted(pathlib.Path(%r).iterdir()):
    signal.setitimer(signal.ITIMER_VIRTUAL, 20)
    try:
        found[path.name] = repr(vulkite.compile(path / "model", target="baseline"))
    except vulkite.VulkiteError as error:
        found[path.name] = str(error)
print("found", json.dumps(found))
"""


def graph(nodes, constants=None, shape=X.shape):
    return lambda path: onnx.save(onnx_model(nodes, {"x": shape}, constants), path)


def functions(count, calls):
    """Each calls the next `calls` times, and the last calls the first if `calls` is 0."""

    def write(path):
        model = onnx_model(node("own.f0", "x"), {"x": X})
        model.opset_import.append(helper.make_opsetid("own", 1))
        for n in range(count):
            op = f"own.f{(n + 1) % count}" if n + 1 < count or not calls else "Neg"
            body = [node(op, "x", "t"), node(op, "t")] if calls == 2 else [node(op, "x")]
            made = helper.make_function("own", f"f{n}", ["x"], ["y"], body, model.opset_import)
            model.functions.append(made)
        onnx.save(model, path)

    return write


def branches(depth):
    def write(path):
        model = onnx_model(node("If", "c"), {"x": X}, {"c": True})
        inner = model.graph.node[0]
        for _ in range(depth):
            inner = inner.attribute.add(name="then_branch", type=5).g.node.add(op_type="If")
        onnx.save(model, path)

    return write


def lying_weights(path):
    model = conv()
    model.graph.initializer[0].dims[0] = HUGE**2
    onnx.save(model, path)


def sparse_file(path):
    with path.open("wb") as file:
        file.write(b"\x08")
        file.truncate(20 << 30)


def exported(path):
    dynamic = [{0: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(nn.Linear(2, 2), (torch.ones(3, 2),), dynamic_shapes=dynamic)
    with path.open("wb") as file:
        torch.export.save(program, file)
    return path


def swelling(path):
    with zipfile.ZipFile(exported(path), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("m/data/weights/weight_9", bytes(50 << 20))


def with_graph(change):
    return lambda path: edited(exported(path), "models/model.json", change)


TOWER = b'"expr_str": "Pow(Integer(9), Pow(Integer(9), Integer(99)))", "was": "Symbol'
DOUBLING = [node("Concat", f"c{n} c{n}", f"c{n + 1}", axis=0) for n in range(50)]
CASES = {
    "missing": (lambda path: None, "No such file"),
    "folder": (lambda path: path.mkdir(), "is a folder"),
    "empty": (lambda path: path.write_bytes(b""), "is empty"),
    "lfs": (lambda path: path.write_text("version https://git-lfs.github.com/"), "git lfs pull"),
    "page": (lambda path: path.write_text("<!DOCTYPE html>"), "web page"),
    "pte": (lambda path: path.write_bytes(b"\0\0\0\0ET12" + bytes(40)), "ExecuTorch"),
    "pickle": (lambda path: path.write_bytes(pickle.dumps({})), "pickle"),
    "short onnx": (lambda path: path.write_bytes(conv().SerializeToString()[:500]), "cut short"),
    "short pt2": (lambda path: path.write_bytes(exported(path).read_bytes()[:900]), "cut short"),
    "state dict": (lambda path: torch.save(nn.Linear(2, 2).state_dict(), path), "checkpoint"),
    "script": (lambda p: torch.jit.trace(nn.ReLU(), torch.ones(1)).save(str(p)), "TorchScript"),
    "old": (lambda path: onnx.save(conv(opset=6), path), "opset 6"),
    "20 GiB": (sparse_file, "under 2 GiB"),
    "cycle": (graph([node("Add", "x t"), node("Abs", "y", "t")]), "cycle"),
    "input": (graph(node("Neg", "x"), shape=[HUGE] * 3), "2**40"),
    "rank": (graph(node("Neg", "x"), shape=[1] * 1000), "1000 axes"),
    "weights": (lying_weights, "damaged"),
    "filled": (
        graph([node("ConstantOfShape", "n", "t"), node("Exp", "t")], {"n": [HUGE] * 3}),
        "2**40",
    ),
    "negative": (graph(node("Expand", "x n"), {"n": [-5, 1, 1, 1]}), "-5"),
    "range": (graph(node("Range", "a b c"), {"a": 0, "b": HUGE**3, "c": 1}), "2**40"),
    "outer": (
        graph(node("Add", "a b"), {"a": np.ones((2 * HUGE, 1), "i1"), "b": np.ones(HUGE, "i1")}),
        "2**40",
    ),
    "doubling": (graph([*DOUBLING, node("Neg", "c50")], {"c0": np.ones(1, "f")}), "2**40"),
    "padding": (graph(node("Pad", "c p"), {"c": X, "p": [HUGE] * 8}), "2**40"),
    "window": (graph(node("LRN", "x", size=HUGE**2)), "1,048,576"),
    "parts": (graph(node("Split", "x", num_outputs=HUGE**2)), "4,096"),
    "blend": (
        graph(node("Resize", "x _ s", mode="cubic"), {"s": np.full(9, 2, "f")}, [2] * 9),
        "limit is 64",
    ),
    "recursion": (functions(2, 0), "32 deep"),
    "deep functions": (functions(5000, 1), "32 deep"),
    "wide functions": (functions(30, 2), "1,000,000"),
    "branches": (branches(40), "nest"),
    "swelling": (swelling, "100 times"),
    "deep json": (with_graph(lambda _: b"[" * HUGE), "not a valid .pt2"),
    "tower": (with_graph(lambda data: data.replace(b'"expr_str": "Symbol', TOWER)), "arithmetic"),
}


def outcomes(folder, writers):
    for name, write in writers.items():
        (folder / name).mkdir()
        write(folder / name / "model")
    output = run_python(CHILD % str(folder))
    assert "found {" in output, output
    return json.loads(output.partition("found ")[2].splitlines()[0])


def test_each_gets_a_quick_error_that_names_the_cause(tmp_path):
    found = outcomes(tmp_path, {name: write for name, (write, _) in CASES.items()})
    assert {
        name: found[name] for name, (_, cause) in CASES.items() if cause not in found[name]
    } == {}


def test_a_damaged_onnx_file_compiles_or_is_refused(tmp_path):
    nodes = [
        node("Conv", "x w", "a", pads=[1] * 4, strides=[2, 1], group=1),
        node("MaxPool", "a", "b", kernel_shape=[2, 2]),
        node("Resize", "b _ s", "c", mode="linear"),
        node("Reshape", "c n", "d"),
        node("Softmax", "d", axis=1),
    ]
    constants = {"w": np.ones((1, 3, 1, 1), "f"), "s": np.float32([1, 1, 2, 2]), "n": [2, -1]}
    whole, rng = onnx_model(nodes, {"x": X}, constants).SerializeToString(), Random(0)

    def damaged(path):
        data = bytearray(whole)
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        path.write_bytes(data)

    found = outcomes(tmp_path, dict.fromkeys(map(str, range(400)), damaged))
    assert 0 < sum(text.startswith("<vulkite.Model") for text in found.values()) < 200
