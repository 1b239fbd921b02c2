"""Every kernel against NumPy, which needs neither torch nor onnx."""

import platform
import time
from collections.abc import Callable
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from vulkite import targets
from vulkite.api.model import Model
from vulkite.cli import terminal
from vulkite.cli.comparing import relative_error
from vulkite.errors import DeviceError
from vulkite.graph import elementwise as ew
from vulkite.graph import indexing, ops, reductions, windows
from vulkite.graph.attention import attention
from vulkite.graph.node import FLOAT32, INT8, Graph, Node, constant, make
from vulkite.graph.ops import Window
from vulkite.planner import prepare
from vulkite.runtime.device import open_device
from vulkite.runtime.probe import probed

SECONDS = 45
_MOST_ROUNDS = 6  # Each takes the next best configuration of every step.
_TOLERANCES = {"fp32": 1e-5, "fp16": 3e-3, "int8": 1e-5}
_SHAPE, _STEP = (2, 20, 11, 13), 1 / 64

Array = NDArray[Any]
Case = tuple[Callable[[Node], Node], Callable[[Array], Array]]


def _whole_steps(*shape: int) -> Array:
    return np.random.default_rng(shape).integers(-127, 128, shape)


def _conv(outputs: int, inputs: int, size: int, groups: int = 1, dtype: str = "fp32") -> Case:
    steps = _whole_steps(outputs, inputs // groups, size, size)

    def build(x: Node) -> Node:
        weight, (scale, zero) = (
            constant(steps * _STEP, FLOAT32),
            (constant(_STEP, FLOAT32), constant(0)),
        )
        if dtype == "int8":
            x = ew.dequantize(ew.quantize(x, scale, zero, INT8), scale, zero)
            weight = ew.dequantize(constant(steps, INT8), scale, zero)
        return windows.conv(x, weight, [Window(size)] * 2, groups)

    def reference(x: Array) -> Array:
        patches = sliding_window_view(x, (size, size), (2, 3))
        patches = patches.reshape(len(x), groups, -1, *patches.shape[2:])
        weights = steps.reshape(groups, -1, *steps.shape[1:]) * _STEP
        y: Array = np.einsum("ngchwij,gocij->ngohw", patches, weights)
        return y.reshape(len(x), outputs, *y.shape[3:])

    return build, reference


def _then(*cases: Case) -> Case:
    first, second = cases
    return lambda x: second[0](first[0](x)), lambda x: second[1](first[1](x))


def _softmax(x: Array, axis: int) -> Array:
    powers: Array = np.exp(x - x.max(axis, keepdims=True))
    return np.divide(powers, powers.sum(axis, keepdims=True))  # type: ignore[no-any-return]


def _cases(dtype: str) -> dict[str, Case]:
    channels = _SHAPE[1]
    layers = {
        "convolution": _conv(37, channels, 3, dtype=dtype),
        "pointwise": _conv(37, channels, 1, dtype=dtype),
        "depthwise": _conv(channels, channels, 5, channels, dtype),
    }
    if dtype == "int8":
        return layers
    mean: Case = lambda x: reductions.mean(x, [2, 3]), lambda x: x.mean((2, 3), keepdims=True)
    return layers | {
        "pointwise and depthwise": _then(_conv(24, channels, 1), _conv(24, 24, 3, 24)),
        "squeeze": _then(mean, _conv(6, channels, 1)),
        "pool": (
            lambda x: windows.pool(x, "max", [Window(3)] * 2),
            lambda x: sliding_window_view(x, (3, 3), (2, 3)).max((4, 5)),
        ),
        "reduce": mean,
        "softmax": (lambda x: reductions.normalize(x, "softmax", [3]), lambda x: _softmax(x, 3)),
        "scan": (lambda x: indexing.scan(x, "add", 2), lambda x: x.cumsum(2)),
        "attention": (
            lambda x: attention(x, x, x, scale=0.25, zeroed="none"),
            lambda x: _softmax(x @ x.mT / 4, 3) @ x,
        ),
    }


def run(device: str | None, as_json: bool) -> bool:
    opened, x = open_device(device), (_whole_steps(*_SHAPE) * _STEP).astype(np.float32)
    target = targets.for_device(probed(opened))
    work = [(dtype, *case) for dtype in _TOLERANCES for case in _cases(dtype).items()]
    deadline, results = time.monotonic() + SECONDS, []
    for rank, dtype, name, (build, reference) in terminal.progress(
        [(r, *w) for r in range(_MOST_ROUNDS) for w in work], "Testing"
    ):
        if rank and time.monotonic() > deadline:
            break
        source = make(ops.Input(), (), _SHAPE, FLOAT32)
        plan = prepare(Graph((source,), (("y", build(source)),)), target, dtype == "fp16")
        drafts = [plan.draft(group) for group in plan.groups]
        steps = [draft.trace(draft.candidates()[: rank + 1][-1]) for draft in drafts]
        try:
            with Model(plan.program(steps), opened) as model:
                error = relative_error(model(x), reference(x.astype(np.float64)))
            problem = "" if error <= _TOLERANCES[dtype] else f"error {error:.1e}"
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
    about = {
        "vulkite": version("vulkite"),
        "python": platform.python_version(),
        "system": platform.platform(),
    }
    if as_json:
        terminal.say_json(
            {**about, "device": asdict(opened.info), "cases": len(results), "failures": failures}
        )
        return not failures
    for key, value in (about | asdict(opened.info)).items():
        terminal.say(f"{key}: {value}")
    for each in failures:
        terminal.say(
            f"FAILED {each['kernel']} in {each['dtype']}: {each['problem']}, with {each['configs']}"
        )
    terminal.say(f"{len(results) - len(failures)} of {len(results)} cases are right.")
    return not failures
