"""`vulkite verify`"""

import zipfile
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from vulkite.cli import options, terminal
from vulkite.cli.inputs import Preparation, read_sample
from vulkite.compiler import compile
from vulkite.errors import UsageError
from vulkite.files import replacing
from vulkite.model import Model
from vulkite.program import file
from vulkite.program.signature import made_up_inputs

# Relative L2 error, by the narrowest type in the model. Whole networks come well within these.
_TOLERANCES = {"int8": 0.3, "fp16": 5e-2, "fp32": 1e-3}


def relative_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    if actual.shape != expected.shape:
        return float("inf")
    ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
    same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    with np.errstate(invalid="ignore"):
        distance = np.linalg.norm(np.where(same, 0, ours - theirs))
    error = distance / max(float(np.linalg.norm(theirs[np.isfinite(theirs)])), 1e-30)
    return float("inf") if np.isnan(error) else float(error)


def verify(
    path: Annotated[
        Path | None, typer.Argument(metavar="[MODEL]", help="Without one, test the kernels.")
    ] = None,
    inputs: Annotated[
        list[Path] | None, typer.Argument(metavar="[INPUT]...", help="By default, made up.")
    ] = None,
    tolerance: Annotated[float | None, typer.Option(help="The relative L2 error to allow.")] = None,
    record: Annotated[
        Path | None, typer.Option(help="Save the inputs and the reference's outputs.")
    ] = None,
    against: Annotated[Path | None, typer.Option(help="Compare with a file from --record.")] = None,
    as_json: options.Json = False,
    mean: options.Mean = None,
    std: options.Std = None,
    imagenet: options.Imagenet = False,
    bgr: options.Bgr = False,
    crop: options.Crop = None,
    precision: options.Precision = None,
    device: options.Device = None,
    target: options.Target = None,
    shapes: options.Shapes = None,
) -> None:
    """Compare with ONNX Runtime or PyTorch on the CPU, and name the first layer that diverges."""
    if path is None:
        from vulkite.cli import self_test

        raise typer.Exit(0 if self_test.run(device, as_json) else 1)
    if file.is_saved_program(path) and not against:
        raise UsageError(
            "A saved program needs --against a file from `vulkite verify MODEL --record`."
        )
    options.refuse_overwriting([record] if record else [], [path, *(inputs or ())])
    wishes: dict[str, Any] = {
        "shapes": options.parse_shapes(shapes),
        "precision": precision,
        "device": device,
        "target": target,
    }
    with terminal.working("Comparing"):
        model = compile(path, **wishes)
        if against:
            feeds, expected = _recorded(against)
        else:
            from vulkite.cli import references

            preparation = Preparation.from_options(mean, std, imagenet, bgr, crop)
            feeds = (
                read_sample(inputs, model.inputs, preparation)
                if inputs
                else made_up_inputs(model.program)
            )
        results = model.run(**feeds)
        if not against:
            expected = references.outputs(path, feeds)
        if len(expected) != len(results):
            raise UsageError(
                f"The model has {len(results)} outputs, but the reference has {len(expected)}."
            )
        if record:
            named: dict[str, Any] = {f"input:{name}": x for name, x in feeds.items()}
            with replacing(record) as destination:
                np.savez(destination, *expected, **named)
        allowed = _tolerance(model) if tolerance is None else tolerance
        errors = {
            port.name: relative_error(*pair)
            for port, *pair in zip(model.outputs, results, expected)
        }
        passed = all(error <= allowed for error in errors.values())
        culprit = None if passed or against else _first_divergence(path, feeds, wishes, allowed)
    if as_json:
        finite = {name: error if np.isfinite(error) else None for name, error in errors.items()}
        terminal.say_json(
            {"passed": passed, "tolerance": allowed, "errors": finite, "first_divergence": culprit}
        )
    else:
        terminal.say_table(
            ["output", "relative L2 error"], [(name, f"{e:.1e}") for name, e in errors.items()]
        )
        terminal.say(f"{'Within' if passed else 'Beyond'} {allowed:g} on {model.device.name}.")
        if culprit:
            terminal.say(culprit)
    raise typer.Exit(0 if passed else 1)


def _tolerance(model: Model) -> float:
    types = {"fp32", *(step.dtype for step in model.steps if step.op != "elementwise")}
    return next(tolerance for dtype, tolerance in _TOLERANCES.items() if dtype in types)


def _recorded(path: Path) -> tuple[dict[str, NDArray[Any]], list[NDArray[Any]]]:
    try:
        with np.load(path) as saved:
            feeds = {
                key.removeprefix("input:"): saved[key] for key in saved if key.startswith("input:")
            }
            return feeds, [saved[f"arr_{n}"] for n in range(len(saved) - len(feeds))]
    except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} is not a file from --record.") from error


def _first_divergence(
    path: Path, feeds: dict[str, Any], wishes: dict[str, Any], allowed: float
) -> str:
    from vulkite.cli import references

    layers = references.layers(path, feeds)
    results = compile(path, outputs=list(layers), **wishes).run(**feeds)
    for (name, expected), result in zip(layers.values(), results):
        if (error := relative_error(result, expected)) > allowed:
            largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            cause = f" Its values reach {largest:.3g}, beyond fp16." if largest > 65504 else ""
            return f"The first layer to diverge is {name}, by {error:.1e}.{cause}"
    return "No single layer diverges when each is stored, so the cause is in a fused step."
