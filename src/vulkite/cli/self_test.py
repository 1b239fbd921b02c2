"""Every kernel against NumPy."""

import time
from dataclasses import asdict

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from vulkite import targets
from vulkite.api.model import Model
from vulkite.cli import terminal
from vulkite.cli.cases import Case, about, conv, in_turn, made_up, softmax
from vulkite.cli.comparing import relative_error
from vulkite.errors import DeviceError
from vulkite.graph import indexing, reductions, windows
from vulkite.graph.attention import attention
from vulkite.graph.node import Graph
from vulkite.graph.ops import Window
from vulkite.planner import prepare
from vulkite.program import Program
from vulkite.runtime.device import open_device
from vulkite.runtime.probe import probed

SECONDS = 45
_MOST_ROUNDS = 6  # Each takes the next best configuration of every step, and the next decision.
_TOLERANCES = {"fp32": 1e-5, "fp16": 3e-3, "int8": 1e-5}
_WINOGRAD_IN_FP16 = 6e-3
_SHAPE = 2, 20, 11, 13


def _cases(dtype: str) -> dict[str, Case]:
    channels = _SHAPE[1]
    layers = {
        "convolution": conv(37, channels, Window(3, before=1), dtype=dtype),
        "pointwise": conv(37, channels, Window(), dtype=dtype),
        "depthwise": conv(channels, channels, Window(5, after=2), channels, dtype),
    }
    if dtype == "int8":
        return layers
    mean = Case(lambda x: reductions.mean(x, [2, 3]), lambda x: x.mean((2, 3), keepdims=True))
    pair = in_turn(conv(24, channels, Window()), conv(24, 24, Window(3), 24))
    return layers | {
        "pointwise and depthwise": pair,
        "mobile block": in_turn(pair, conv(8, 24, Window())),
        "squeeze": in_turn(mean, conv(6, channels, Window())),
        "pool": Case(
            lambda x: windows.pool(x, "max", [Window(3)] * 2),
            lambda x: sliding_window_view(x, (3, 3), (2, 3)).max((4, 5)),
        ),
        "reduce": mean,
        "softmax": Case(lambda x: reductions.normalize(x, "softmax", [3]), lambda x: softmax(x, 3)),
        "scan": Case(lambda x: indexing.scan(x, "add", 2), lambda x: x.cumsum(2)),
        "attention": Case(
            lambda x: attention(x, x, x, scale=0.25, zeroed="none"),
            lambda x: softmax(x @ x.mT / 4, 3) @ x,
        ),
    }


def _program(graph: Graph, target: targets.Target, half: bool, rank: int) -> Program:
    plan = prepare(graph, target, half)
    if choices := {each.key: each.options[rank % len(each.options)] for each in plan.decisions}:
        plan = prepare(graph, target, half, winners=choices.get)
    drafts = map(plan.draft, plan.groups)
    return plan.program([draft.trace(draft.candidates()[: rank + 1][-1]) for draft in drafts])


def run(device: str | None, as_json: bool) -> bool:
    opened, x = open_device(device), made_up(*_SHAPE)
    target = targets.for_device(probed(opened))
    work = [(dtype, *case) for dtype in _TOLERANCES for case in _cases(dtype).items()]
    deadline, results = time.monotonic() + SECONDS, []
    for rank, dtype, name, case in terminal.progress(
        [(r, *w) for r in range(_MOST_ROUNDS) for w in work], "Testing"
    ):
        if rank and time.monotonic() > deadline:
            break
        program = _program(case.graph(x), target, dtype == "fp16", rank)
        steps, tolerance = program.steps, _TOLERANCES[dtype]
        if dtype == "fp16" and any(step.op == "winograd_transform" for step in steps):
            tolerance = _WINOGRAD_IN_FP16
        try:
            with Model(program, opened) as model:
                error = relative_error(model(x), case.reference(x.astype(np.float64)))
            problem = "" if error <= tolerance else f"error {error:.1e}"
        except DeviceError as failure:
            problem = str(failure)
        results.append(
            {
                "kernel": name,
                "dtype": dtype,
                "problem": problem,
                "configs": [s.config for s in steps],
            }
        )
    failures = [result for result in results if result["problem"]]
    if as_json:
        terminal.say_json(
            {**about(), "device": asdict(opened.info), "cases": len(results), "failures": failures}
        )
        return not failures
    for key, value in (about() | asdict(opened.info)).items():
        terminal.say(f"{key}: {value}")
    for each in failures:
        terminal.say(
            f"FAILED {each['kernel']} in {each['dtype']}: {each['problem']}, with {each['configs']}"
        )
    terminal.say(f"{len(results) - len(failures)} of {len(results)} cases are right.")
    return not failures
