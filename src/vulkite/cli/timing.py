"""`vulkite bench` and `vulkite profile`"""

import json
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import numpy as np
import typer

from vulkite import sizes
from vulkite.api.compiler import compile
from vulkite.cli import options, profile_page, terminal
from vulkite.errors import UsageError
from vulkite.program import signature

Seconds = Annotated[
    float, typer.Option(min=0, help="How long to measure. Warming up takes half as long.")
]


def _milliseconds(call: Callable[[], object], seconds: float) -> dict[str, float]:
    for duration in seconds / 2, seconds:  # An idle GPU is several times slower at first.
        times, end = list[float](), perf_counter() + duration
        while not times or perf_counter() < end:
            start = perf_counter()
            call()
            times.append(1e3 * (perf_counter() - start))
    return {f"p{rank}": float(np.percentile(times, rank)) for rank in (50, 90, 99)}


def bench(
    path: Annotated[
        Path | None,
        typer.Argument(metavar="[MODEL]", help="Without one, built-in layers are timed."),
    ] = None,
    seconds: Seconds = 2.0,
    compare_cpu: Annotated[
        bool, typer.Option("--compare-cpu", help="Time ONNX Runtime on the CPU too.")
    ] = False,
    as_json: options.Json = False,
    precision: options.Precision = None,
    keep_fp32: options.KeepFp32 = None,
    accumulate: options.Accumulate = None,
    device: options.Device = None,
    tune: options.Tune = False,
    shapes: options.Shapes = None,
) -> None:
    """Time a model on made-up inputs: latency, throughput, and where a call's time goes."""
    if path is None:
        if compare_cpu or precision or keep_fp32 or accumulate or tune or shapes:
            raise UsageError("Without a model, bench takes only --device, --seconds and --json.")
        from vulkite.cli import device_report

        device_report.run(device, seconds, as_json)
        return
    with terminal.working("Measuring", quiet=tune):
        model = compile(
            path,
            shapes=options.parse_shapes(shapes),
            precision=precision,
            keep_fp32=keep_fp32 or (),
            accumulate=accumulate,
            device=device,
            tune=tune,
        )
        feeds = signature.made_up_inputs(model.program)
        latency = _milliseconds(lambda: model(**feeds), seconds)
        gpu, frames = 1e3 * model.time(**feeds).total, max(int(200 * seconds / latency["p50"]), 4)
        streamed = _milliseconds(lambda: sum(1 for _ in model.map([feeds] * frames)), 0)["p50"]
        report: dict[str, Any] = {
            "device": model.device.name,
            "inputs": {name: list(x.shape) for name, x in feeds.items()},
            "latency_ms": latency,
            "gpu_ms": gpu,
            "transfers_ms": max(latency["p50"] - gpu, 0),
            "calls_per_second": 1e3 * frames / streamed,
        }
        if compare_cpu:
            from vulkite.cli.references.session import onnxruntime_session

            session = onnxruntime_session(path)
            report["cpu_latency_ms"] = _milliseconds(lambda: session.run(None, feeds), seconds)
    if as_json:
        terminal.say_json(report)
        return
    terminal.say(f"{path} with {report['inputs']} on {report['device']}")
    rows = {"Vulkite": latency, "ONNX Runtime, CPU": report.get("cpu_latency_ms")}
    terminal.say_table(
        ["ms", *latency],
        [(name, *(f"{t:.3f}" for t in row.values())) for name, row in rows.items() if row],
    )
    terminal.say(f"GPU {gpu:.3f} ms; copying and submitting {report['transfers_ms']:.3f} ms.")
    terminal.say(f"With frames in flight: {report['calls_per_second']:.1f} calls a second.")


def profile(
    path: options.ModelPath,
    html: Annotated[
        Path | None, typer.Option(help="Write a page with a timeline and a roofline.")
    ] = None,
    trace: Annotated[Path | None, typer.Option(help="Write a trace for Perfetto.")] = None,
    seconds: Seconds = 1.0,
    as_json: options.Json = False,
    precision: options.Precision = None,
    keep_fp32: options.KeepFp32 = None,
    accumulate: options.Accumulate = None,
    device: options.Device = None,
    shapes: options.Shapes = None,
) -> None:
    """Show each step's GPU time, bandwidth and arithmetic rate, under the model's own names."""
    options.refuse_overwriting([each for each in (html, trace) if each], [path])
    with terminal.working("Measuring"):
        model = compile(
            path,
            shapes=options.parse_shapes(shapes),
            precision=precision,
            keep_fp32=keep_fp32 or (),
            accumulate=accumulate,
            device=device,
        )
        feeds, dimensions = (
            signature.made_up_inputs(model.program),
            signature.typical_dimensions(model.program),
        )
        _milliseconds(lambda: model(**feeds), seconds)
        timing = model.time(**feeds)
    if not timing.steps:
        raise UsageError("The model has no steps to time.")
    steps = []
    for step, time in zip(model.steps, timing.steps):
        nbytes = sum(sizes.evaluate(block.nbytes, dimensions) for block in set(step.bindings))
        time, operations = max(time, 1e-9), sizes.evaluate(step.operations, dimensions)
        steps.append(
            profile_page.Measured(
                ", ".join(step.nodes),
                step.op,
                step.dtype,
                1e6 * time,
                nbytes / time / 1e9,
                operations / time / 1e9,
            )
        )
    title = f"{path.name} on {model.device.name}: {1e3 * timing.total:.3f} ms of GPU time"
    if html:
        html.write_text(profile_page.page(title, steps), "utf-8")
    if trace:
        trace.write_text(json.dumps(profile_page.trace_events(steps)), "utf-8")
    if as_json:
        terminal.say_json(
            {
                "device": model.device.name,
                "gpu_ms": 1e3 * timing.total,
                "steps": [s._asdict() for s in steps],
            }
        )
    else:
        terminal.say_table(profile_page.HEADINGS, [step.cells() for step in steps])
        terminal.say(title)
