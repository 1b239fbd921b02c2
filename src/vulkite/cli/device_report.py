"""`vulkite bench` without a model: built-in layers against the device's own measured peaks."""

import time
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from vulkite import lang, planner, sizes, targets
from vulkite.api.model import Model
from vulkite.cli import terminal
from vulkite.cli.cases import Array, Case, about, conv, in_turn, made_up, softmax
from vulkite.cli.comparing import relative_error
from vulkite.graph import views
from vulkite.graph.attention import attention
from vulkite.graph.node import Node, source
from vulkite.graph.ops import Window
from vulkite.graph.work import operations as operations_of
from vulkite.kernels import peaks
from vulkite.program import Block, Needs, Program, Step
from vulkite.runtime.device import Device, open_device
from vulkite.runtime.probe import probed
from vulkite.runtime.statistics import SpillCounter

_LONG_ENOUGH = 2e-3  # Seconds, beside which a dispatch costs little.
_MOST_GROUPS = 1 << 15  # They copy 64 MiB, which is more than a cache holds.
_LAYER = "layer"


class _Layer(NamedTuple):
    case: Case
    shape: tuple[int, ...]


def _layers(dtype: str) -> dict[str, _Layer]:
    def layer(
        inputs: int, outputs: int, side: int, size: int, stride: int = 1, groups: int = 1
    ) -> _Layer:
        window = Window(size, stride, 1, size // 2, size // 2)
        return _Layer(conv(outputs, inputs, window, groups, dtype), (1, inputs, side, side))

    def heads(x: Node) -> Node:
        x = views.swap_axes(x, 1, 3)
        return views.swap_axes(attention(x, x, x, scale=1 / 32, zeroed="none"), 1, 3)

    def heads_in_numpy(x: Array) -> Array:
        x = x.swapaxes(1, 3)
        return np.swapaxes(softmax(x @ x.mT / 32, 3) @ x, 1, 3)

    layers = {
        "1x1, 96 to 144 at 56x56": layer(96, 144, 56, 1),
        "1x1, 960 to 160 at 7x7": layer(960, 160, 7, 1),
        "3x3, 64 to 64 at 56x56": layer(64, 64, 56, 3),
        "3x3 stride 2, 128 to 256 at 28x28": layer(128, 256, 28, 3, 2),
        "depthwise 3x3, 144 at 56x56": layer(144, 144, 56, 3, groups=144),
    }
    if dtype != "int8":
        layers["attention, 3 heads of 197x64"] = _Layer(
            Case(heads, heads_in_numpy), (1, 64, 197, 3)
        )
    return layers


def run(device: str | None, seconds: float, as_json: bool) -> None:
    opened = open_device(device)
    target = targets.for_device(probed(opened))
    with terminal.working("Measuring the peaks"):
        best = {
            name: _rate(peak, target, opened, seconds / 10)
            for name, peak in peaks.peaks(target).items()
        }
    work = [(dtype, *each) for dtype in ("fp32", "fp16", "int8") for each in _layers(dtype).items()]
    rows = [
        {"layer": name, "dtype": dtype} | _measure(layer, dtype, target, opened, best, seconds / 10)
        for dtype, name, layer in terminal.progress(work, "Measuring")
    ]
    if as_json:
        report = {"device": asdict(target.device), "peaks_per_second": best, "layers": rows}
        terminal.say_json(about() | report)
        return
    for key, value in (about() | asdict(target.device)).items():
        terminal.say(f"{key}: {value}")
    for name, rate in best.items():
        terminal.say(f"peak {name}: {rate / 1e9:,.1f} {'GB' if name == 'memory' else 'GOP'}/s")
    terminal.say_table(
        ["layer", "type", "steps", "us", "error", "share", "of peak"],
        [
            (
                x["layer"],
                x["dtype"],
                len(x["steps"]),
                f"{x['us']:.1f}",
                f"{x['error']:.0e}",
                f"{x['share']:.0%}",
                x["peak"],
            )
            for x in rows
        ],
    )
    terminal.say("Shares count a direct convolution's products, so Winograd's can pass 100%.")


def _step_seconds(model: Model, inputs: list[Array], seconds: float) -> list[float]:
    """After keeping the device busy that long, since an idle one is several times slower."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        model(*inputs)
    return model.time(*inputs).steps


def _rate(peak: peaks.Peak, target: targets.Target, device: Device, seconds: float) -> float:
    """Its work in a second, with enough workgroups to take a while."""
    groups, taken = 4, 0.0
    while taken < _LONG_ENOUGH and groups < _MOST_GROUPS:
        groups = min(groups * 8, _MOST_GROUPS)
        shader = lang.trace(partial(peak.kernel, groups), target.device.features)
        nbytes = max(groups * peak.nbytes, 1 << 16)
        data = np.resize(np.array([-2, -2], np.float16).view(np.uint8), nbytes)
        blocks = Block("source", "weights", nbytes, data), Block("result", "activation", nbytes)
        subgroup_size = target.device.subgroup_size * shader.uses_matrices
        needs = Needs(shader.features, peaks.THREADS, shader.shared_bytes, 2, subgroup_size)
        step = Step("peak", "", {}, ("a peak",), shader.spirv, blocks, 1, groups, (), needs)
        with Model(Program((), (), (step,), (), {}, {}), device) as model:
            [taken] = _step_seconds(model, [], seconds)
    return groups * peak.work / max(taken, 1e-9)


def _measure(
    layer: _Layer,
    dtype: str,
    target: targets.Target,
    device: Device,
    best: dict[str, float],
    seconds: float,
) -> dict[str, Any]:
    """A narrow layer follows, so that this one's result is stored as in a model."""

    def named(x: Node) -> Node:
        with source(_LAYER):
            return layer.case.build(x)

    x = made_up(*layer.shape)
    between = layer.case.reference(x.astype(np.float64))
    last = conv(4, between.shape[1], Window(), dtype=dtype)
    graph = in_turn(layer.case._replace(build=named), last).graph(x)
    program = planner.prepare(graph, target, dtype == "fp16").plan(spills=SpillCounter(device))
    with Model(program, device) as model:
        error = relative_error(model(x), last.reference(between))
        timed = zip(program.steps, _step_seconds(model, [x], seconds))
    own = [
        (step, taken) for step, taken in timed if _LAYER in step.nodes and step.op != "elementwise"
    ]
    taken = max(sum(taken for _, taken in own), 1e-9)
    operations = max(
        sizes.evaluate(operations_of(node)) for node in graph.nodes() if node.name == _LAYER
    )
    nbytes = (x.size + between.size) * {"fp32": 4, "fp16": 2, "int8": 1}[dtype]
    fastest = max((name for name in best if name.startswith((dtype, "fp32"))), key=best.__getitem__)
    floors = {fastest: operations / best[fastest], "memory": nbytes / best["memory"]}
    bound = max(floors, key=floors.__getitem__)
    steps = [{"op": step.op, "config": step.config, "us": 1e6 * each} for step, each in own]
    return {
        "us": 1e6 * taken,
        "error": error,
        "share": floors[bound] / taken,
        "peak": bound,
        "steps": steps,
    }
