"""Random small graphs, through each importer, precision and target, with any candidate.

Each is compared with its reference, with its passes on and off, over several calls. `--full` runs
many more: VULKITE_TEST_BATCHES, such as "0-100", chooses the batches of 150. A graph is a test of
its own, which prints the graph and the command that replays it when it fails.
"""

import os
import re
from functools import partial
from random import Random

import numpy as np
import pytest

import vulkite
from tests.random_graphs import onnx, plans, pytorch
from tests.random_graphs.case import Expect, difference
from tests.support import graph_of
from vulkite.graph import ops

BATCHES = range(*map(int, os.environ.get("VULKITE_TEST_BATCHES", "1-6").split("-")))
KINDS = {
    "pytorch": pytorch.random_case,
    "pytorch_open": partial(pytorch.random_case, is_open=True),
    "onnx": onnx.random_case,
    "onnx_open": partial(onnx.random_case, is_open=True),
    "int8": lambda rng: onnx.random_case(rng, is_open=rng.random() < 0.2, quantized=True),
}

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")


def outcome(run, call):
    """The results, or the refusal."""
    try:
        results, again = run(*call.inputs), run(*call.inputs)
        assert [y.tobytes() for y in results] == [y.tobytes() for y in again]
    except vulkite.InputError as error:
        return error
    except Exception as error:
        error.add_note(f"In the call on {call}")
        raise
    return results


def fault(case, call, found, tolerance):
    """What is wrong with the outcome of a call, or nothing."""
    refused = isinstance(found, vulkite.InputError)
    if call.expected is Expect.INDEX_ERROR and not refused:
        return "an index is out of range, but there is an answer"
    if isinstance(call.expected, Expect):
        return ""
    if refused:
        broadcasts_from_one = re.search(r"==.* these come to (1 and|\d+ and 1\.)", str(found))
        return "" if broadcasts_from_one or case.may_refuse(call) else f"it is refused: {found}"
    return difference(found, call.expected, tolerance)


def faults(rng, case):
    try:
        graph = graph_of(case.source, *case.examples, shapes=case.shapes)
    except vulkite.ModelError as error:
        untraceable = "torch.export cannot trace" in str(error)
        unsupported = isinstance(error, vulkite.UnsupportedError)
        exported_as_a_loop = unsupported and "Loop (" in str(error)
        if exported_as_a_loop or (case.is_open and (untraceable or unsupported)):
            pytest.skip(" ".join(str(error).split())[:200])
        raise
    half = rng.random() < 0.5 and case.suits_fp16
    plan = plans.any_plan(rng, graph, half, case.exact and half)
    optimized, plain = plans.with_any_candidates(rng, plan), plans.without_passes(graph)
    transforms = (x.op for x in plan.graph.nodes() if isinstance(x.op, ops.WinogradTransform))
    patch = max((op.patches[0].size for op in transforms), default=0)
    for call in case.calls:
        if (patch and np.isinf(call.inputs[0]).any()) or (
            patch > 4 and np.isnan(call.inputs[0]).any()
        ):
            continue  # A tile may give NaN for an infinity, and the larger spreads a NaN.
        unoptimized, against = outcome(plain, call), ""
        if found := fault(case, call, unoptimized, case.tolerance(half=False)):
            yield f"With passes off, on {call}: {found}"
        if call.expected is Expect.AS_WITHOUT_PASSES and isinstance(unoptimized, list):
            call, against = call._replace(expected=unoptimized), " and off"
        if found := fault(case, call, outcome(optimized, call), case.tolerance(half)):
            yield f"With passes on{against}, on {call}: {found}"


def check(kind, seed, replay):
    print(f"Replay with: {replay}")
    rng, case = Random(f"{kind} {seed}"), None
    while not case:
        case = KINDS[kind](rng)
    try:
        if found := [*faults(rng, case)]:
            raise AssertionError("\n".join(found))
    except Exception:
        print(case.listing())
        raise


@pytest.mark.kernels
@pytest.mark.parametrize("number", range(8))
@pytest.mark.parametrize("kind", KINDS)
def test_a_few(kind, number, request):
    check(kind, number, f"pytest '{request.node.nodeid}'")


@pytest.mark.full
@pytest.mark.parametrize("number", range(30))
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batch", BATCHES)
def test_many(batch, kind, number, request):
    replay = f"VULKITE_TEST_BATCHES={batch}-{batch + 1} pytest --full '{request.node.nodeid}'"
    check(kind, f"{batch} {number}", replay)
