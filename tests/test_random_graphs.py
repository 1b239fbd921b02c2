"""Random small graphs, through each importer, precision and target, with any candidate.

`--full` runs many more. VULKITE_TEST_BATCHES, such as "0-100", chooses the batches of each kind.
"""

import contextlib
import os
import sys
from dataclasses import replace
from random import Random
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, reject, seed, settings, strategies
from onnxruntime.capi import onnxruntime_pybind11_state as onnxruntime_errors

import vulkite
from tests import random_onnx, random_torch
from tests.checked import checked_model
from tests.support import (
    Function,
    export_onnx,
    graph_of,
    roomy_target,
    run_onnxruntime,
    target_with_bindings_of,
)
from vulkite import planner, targets
from vulkite.graph.passes.stages import Staging
from vulkite.runtime.device import open_device

REJECTIONS = onnxruntime_errors.Fail, onnxruntime_errors.InvalidArgument
BATCHES = range(*map(int, os.environ.get("VULKITE_TEST_BATCHES", "1-6").split("-")))


def run(rng, graph, inputs, half):
    paired = replace(roomy_target(), pairs_layers=True, cores=8, winograd_from=(1, 1))
    target = rng.choice([roomy_target(), paired, targets.named(rng.choice([*targets.PROFILES]))])
    if rng.random() < 0.2:  # The largest tensor is then cut into bands.
        sizes = [node.size * 4 for node in graph.nodes() if isinstance(node.size, int)]
        target = target_with_bindings_of(max([*sizes, 4096]) * rng.choice([3, 6, 12]) // 8, target)
    staging = Staging(16, 1, rng.choice([1, 1e9])) if rng.random() < 0.3 else None
    with mock.patch.object(sys.modules[planner.Planner.__module__], "_staging", lambda *_: staging):
        plan = planner.Planner(graph, target, half)
    offered = (plan.draft(group).candidates() for group in plan.groups)
    configs = [rng.choice(each[: rng.choice([1, 1, 20, 120])]) for each in offered]
    if rng.random() < 0.5:
        model = checked_model(plan, configs)
    else:
        steps = [plan.draft(group).trace(c) for group, c in zip(plan.groups, configs)]
        model = vulkite.Model(plan.program(steps), open_device()).run
    results, again = model(*inputs), model(*inputs)
    assert [y.tobytes() for y in results] == [y.tobytes() for y in again]
    return results


def assert_close(results, expected, tolerance):
    for ours, theirs in zip(results, expected, strict=True):
        assert ours.shape == theirs.shape
        # Values are near 1, so a result that cancels to nothing is judged on that scale.
        scale = max(np.linalg.norm(theirs), 0.3 * theirs.size**0.5)
        assert np.linalg.norm(ours - theirs) <= tolerance * scale


def check_against_pytorch(rng):
    torch.manual_seed(rng.randrange(1 << 16))
    function, inputs = random_torch.random_graph(rng)
    source, half = Function(function).eval(), rng.random() < 0.4
    expected = [y.numpy() for y in function(*(x.double() for x in inputs))]
    if rng.random() < 0.3 and all(y.size for y in expected):
        with contextlib.suppress(torch.onnx.OnnxExporterError, RuntimeError, *REJECTIONS):
            proto = export_onnx(source, *inputs)
            run_onnxruntime(proto, {x.name: y.numpy() for x, y in zip(proto.graph.input, inputs)})
            source = proto  # The exporter sometimes writes a model that contradicts itself.
    results = run(rng, graph_of(source, *inputs), [x.numpy() for x in inputs], half)
    assert_close(results, expected, 1e-2 if half else 2e-5)


def check_against_onnxruntime(rng, quantized=False):
    (proto, feeds), half = random_onnx.random_graph(rng, quantized), rng.random() < 0.4
    try:
        expected = run_onnxruntime(proto, feeds, optimize=False)
    except REJECTIONS:  # Its shape inference can disagree with its own kernels.
        reject()
    graph = graph_of(proto)
    if rng.random() < 0.2:
        batch = {"a": (None, *feeds["a"].shape[1:])}
        with contextlib.suppress(vulkite.UnsupportedError):
            graph = graph_of(proto, shapes=batch) if len(feeds["a"]) > 1 else graph
    results = run(rng, graph, list(feeds.values()), half)
    tolerance = 0 if quantized else 1e-2 if half else 2e-5
    assert_close(results, expected if isinstance(expected, tuple) else [expected], tolerance)


KINDS = {
    "pytorch": check_against_pytorch,
    "onnx": check_against_onnxruntime,
    "int8": lambda rng: check_against_onnxruntime(rng, quantized=True),
}


def check_batch(kind, number, count):
    """Hypothesis's own choices reach corners and shrink, but uniform ones give larger graphs."""
    uniform = strategies.integers().map(lambda choice: Random(f"{number} {choice}"))
    checked = []

    @seed(number)
    @settings(
        max_examples=count,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(uniform if number % 4 else strategies.randoms())
    def check(rng):
        KINDS[kind](rng)
        checked.append(rng)

    check()
    assert len(checked) >= count


@pytest.mark.kernels
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batch", [-1, 0])
def test_a_few(batch, kind):
    check_batch(kind, batch, 6)


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batch", BATCHES)
def test_many(batch, kind):
    check_batch(kind, batch, 50)
