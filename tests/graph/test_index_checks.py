"""An index that is out of range raises, and one that cannot be costs nothing."""

import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import vulkite
from tests.support import (
    Function,
    assert_matches,
    check,
    node,
    onnx_model,
    random,
    run_onnxruntime,
)

# ONNX's Gather, named "lookup", of rows from arange(20).reshape(5, 4) by `at`, int64 [n].
FIXTURE = Path(__file__).parent.parent / "fixtures" / "format-2.vulkite"
TABLE = np.arange(20, dtype=np.float32).reshape(5, 4)


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x, at: F.embedding(at, x), [0, 4], [5, -1, 2**32, -(2**63)]),
        (lambda x, at: x[at], [-5, 4], [5, -6, 2**32 + 1]),
        (lambda x, at: x[at, at], [-4, 3], [4, -5]),
        (lambda x, at: x.index_select(1, at.int()), [0, 3], [4, -1]),
        (lambda x, at: x.gather(0, at[None]), [0, 4], [5, -1]),
        (lambda x, at: x.scatter(1, at[None], 7.0), [0, 3], [4, -1]),
        (lambda x, at: x.index_put((at,), x[0], accumulate=True), [-5, 4], [5]),
        (lambda x, at: x.index_add(1, at, x[:, :2], alpha=2), [0, 3], [4, -1]),
        (lambda x, at: x.index_copy(0, at, x[:2]), [1, 4], [5, -1]),
        (lambda x, at: F.max_unpool1d(x[:2, :2], at.expand(2, 2), 2), [0, 3], [4, -1]),
        (lambda x, at: F.one_hot(at, 6), [0, 5], [6, -1]),
        (lambda x, at: x[(at * 0.5).long()], [0, 9], [10]),
        (lambda x, at: x[at.clamp(max=4)], [-5, 9], [-6]),
        (lambda x, at: x[0, :2].masked_scatter(at > 0, x[0, :1]), [1, 0], [1]),
    ],
)
def test_pytorchs_lookups(function, good, bad):
    x = torch.randn(5, 4)
    model = check(function, x, torch.tensor(good))
    for index in bad:
        at = torch.tensor([good[0], index])
        with pytest.raises((IndexError, RuntimeError)):
            function(x, at)
        with pytest.raises(vulkite.InputError, match="out of range"):
            model(x, at)
    assert_matches(model(x, torch.tensor(good)), function(x, torch.tensor(good)))


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        ("Gather", "x at"),
        ("GatherElements", "x at"),
        ("GatherND", "x at"),
        ("ScatterElements", "x at one"),
        ("ScatterND", "x at row"),
    ],
)
def test_onnxs_lookups_on_an_open_axis(op, inputs):
    constants = {"one": random(1, 1), "row": random(1, 4)}
    proto = onnx_model(node(op, inputs, "y"), {"x": ["n", 4], "at": np.int64([[0]])}, constants)
    proto.graph.node[0].name = "lookup"
    model = vulkite.compile(proto)
    for rows in 3, 7:
        for index in -rows, rows - 1:
            feeds = {"x": random(rows, 4), "at": np.int64([[index]])}
            assert_matches(model(**feeds), run_onnxruntime(proto, feeds))
        for index in -rows - 1, rows:
            with pytest.raises(vulkite.InputError, match=f"lookup gets the index {index},"):
                model(random(rows, 4), np.int64([[index]]))


def test_a_constant_index_beyond_an_open_axis():
    module = nn.Sequential(Function(lambda x: x[1] + 1))
    model = vulkite.compile(module, torch.randn(4), shapes={"input": [None]})
    with pytest.raises(vulkite.InputError, match="input_0 = 1"):
        model(torch.randn(1))
    model = vulkite.compile(onnx_model(node("Gather", "x at"), {"x": ["n"]}, {"at": [0, -4]}))
    assert model(np.float32([1, 2, 3, 4, 5])).tolist() == [1, 2]
    with pytest.raises(vulkite.InputError, match="n = 3"):
        model(random(3))


def test_positions_beyond_a_table():
    module = nn.Sequential(
        Function(lambda x, e: x + e(torch.arange(x.size(0))), nn.Embedding(6, 2))
    )
    model = vulkite.compile(module, torch.randn(4, 2), shapes={"input": [None, 2]})
    assert_matches(model(x := torch.randn(6, 2)), module(x).detach())
    with pytest.raises(vulkite.InputError, match="index 6"):
        model(torch.randn(7, 2))


@pytest.mark.parametrize("rows", [6, None])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, at: x[x[:, 0].argmax(keepdim=True, dim=0)],
        lambda x, at: x.gather(0, x.topk(2, dim=0).indices),
        lambda x, at: x[x[:, 0].argsort()],
        lambda x, at: x[at.clamp(0, x.shape[0] - 1)],
        lambda x, at: x[at % x.shape[0]],
        lambda x, at: x[:, x.flatten().topk(3).indices % 4],
        lambda x, at: x[x.flatten().topk(3).indices // 4],
        lambda x, at: x[:, (at > 0).long() * 2 + 1],
        lambda x, at: x[torch.arange(x.shape[0]).flip(0)],
        lambda x, at: x[:, torch.where(at > 3, 3, -4)],
    ],
)
def test_an_index_that_is_surely_in_range_is_not_checked(function, rows):
    class Lookup(nn.Module):
        def forward(self, x, at):
            return function(x, at)

    inputs = torch.randn(6, 4), torch.tensor([-70, 2, 99])
    model = vulkite.compile(Lookup(), inputs, shapes={"x": (rows, 4)})
    assert_matches(model(*inputs), function(*inputs))
    assert not model.program.checks


def test_every_way_to_read_results_raises(tmp_path):
    model, good, bad = vulkite.load(FIXTURE), np.int64([1, -1]), np.int64([1, 5])
    model.save(tmp_path / "m")
    frame = model.frame(bad)
    for call in (
        lambda: model(bad),
        lambda: model.run(bad),
        lambda: list(model.map([good, bad, good])),
        frame,
        lambda: vulkite.load(tmp_path / "m")(bad),
        lambda: pickle.loads(pickle.dumps(model))(bad),
        lambda: vulkite.InferenceSession(FIXTURE).run(None, {"at": bad}),
    ):
        with pytest.raises(vulkite.InputError, match="lookup gets the index 5"):
            call()
    frame.inputs[0][...] = good
    assert_matches([frame(), model(good), *model.run(good)], [TABLE[good]] * 3, 0)
    assert [port.name for port in model.outputs] == ["y"]


def test_only_a_program_with_checks_needs_format_2(tmp_path):
    for function, version in (lambda x, at: x[at], 2), (lambda x, at: x[at.clamp(0, 2)], 1):
        check(function, (3,), torch.tensor([1])).save(tmp_path / "m")
        with zipfile.ZipFile(tmp_path / "m") as archive:
            assert json.loads(archive.read("program.json"))["version"] == version
