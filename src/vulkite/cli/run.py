"""`vulkite run`"""

import re
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from vulkite.cli import options, terminal
from vulkite.cli.inputs import Preparation, read_sample, samples_in
from vulkite.compiler import compile
from vulkite.errors import InputError, UsageError
from vulkite.model import Model


def run(
    path: options.ModelPath,
    inputs: Annotated[
        list[Path],
        typer.Argument(metavar="INPUT...", help="Images, .npy or .npz files, or folders of them."),
    ],
    top: Annotated[
        int | None, typer.Option(min=1, help="Print this many likeliest classes.")
    ] = None,
    labels: Annotated[
        Path | None, typer.Option(help="A UTF-8 file with one class name a line.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save results in this folder.")
    ] = None,
    as_json: options.Json = False,
    mean: options.Mean = None,
    std: options.Std = None,
    imagenet: options.Imagenet = False,
    bgr: options.Bgr = False,
    crop: options.Crop = None,
    precision: options.Precision = None,
    device: options.Device = None,
    target: options.Target = None,
    tune: options.Tune = False,
    shapes: options.Shapes = None,
    cut_at: options.Outputs = None,
) -> None:
    """Run a model on each input. A model with several inputs takes that many files at a time."""
    preparation = Preparation.from_options(mean, std, imagenet, bgr, crop)
    names = _read_labels(labels) if labels else None
    model = compile(
        path,
        shapes=options.parse_shapes(shapes),
        outputs=cut_at,
        precision=precision,
        device=device,
        target=target,
        tune=tune,
    )
    samples = samples_in(inputs, len(model.inputs))
    destinations = _destinations(samples, model, output) if output else None
    reports, failed = [], False
    for number, sample in enumerate(terminal.progress(samples, "Running")):
        try:
            feeds = read_sample(sample, model.inputs, preparation)
            start = perf_counter()
            results = model.run(**feeds)
        except InputError as error:
            terminal.complain(f"{', '.join(map(str, sample))}: {error}")
            failed = True
            continue
        report: dict[str, Any] = {
            "input": str(sample[0]),
            "milliseconds": (perf_counter() - start) * 1e3,
        }
        report["outputs"] = {port.name: list(y.shape) for port, y in zip(model.outputs, results)}
        if destinations:
            for destination, result in zip(destinations[number], results):
                np.save(destination, result)
            report["saved"] = [str(destination) for destination in destinations[number]]
        if top or names:
            report["top"] = _likeliest(results[0], top or 5, names)
        reports.append(report)
        if not as_json:
            _print(report, model)
    if as_json:
        terminal.say_json({"device": model.device.name, "results": reports})
    if failed:
        raise typer.Exit(1)


def _read_labels(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return [line.strip() for line in text.rstrip().split("\n")]


def _destinations(
    samples: Sequence[Sequence[Path]], model: Model, folder: Path
) -> list[list[Path]]:
    """`photo.jpg` gives `photo.jpg.npy`, or one such file for each of several outputs."""
    parts = [re.sub(r"[^\w-]+", "_", f"{i}-{port.name}") for i, port in enumerate(model.outputs)]
    endings = [f".{part}.npy" for part in parts] if len(parts) > 1 else [".npy"]
    destinations = [[folder / (sample[0].name + end) for end in endings] for sample in samples]
    taken = {path.resolve() for sample in samples for path in sample}
    for destination in (path for paths in destinations for path in paths):
        if destination.resolve() in taken:
            raise UsageError(f"{destination} would overwrite an input or another result.")
        taken.add(destination.resolve())
    folder.mkdir(parents=True, exist_ok=True)
    return destinations


def _likeliest(
    result: NDArray[Any], count: int, names: list[str] | None
) -> list[list[dict[str, Any]]]:
    """For each item of the batch. Scores go through softmax unless they are already chances."""
    classes = max(result.shape[1:] or result.shape or (1,))
    if result.size != classes * (len(result) if result.ndim > 1 else 1):
        raise UsageError(
            f"--top needs one score for each class, but the output is {list(result.shape)}."
        )
    if names and len(names) != classes:
        raise UsageError(f"The model has {classes} classes, but there are {len(names)} labels.")
    found = []
    for scores in result.reshape(-1, classes).astype(np.float64):
        if not (scores.min() >= 0 and scores.max() <= 1):
            scores = np.exp(scores - scores.max())
            scores /= scores.sum()
        best = np.argsort(-scores, kind="stable")[:count].tolist()
        found.append(
            [
                {"class": i, "label": names[i] if names else f"class {i}", "score": scores[i]}
                for i in best
            ]
        )
    return found


def _print(report: dict[str, Any], model: Model) -> None:
    terminal.say(f"{report['input']}: {report['milliseconds']:.2f} ms on {model.device.name}")
    for number, best in enumerate(report.get("top", ())):
        if len(report["top"]) > 1:
            terminal.say(f" item {number}")
        for entry in best:
            terminal.say(f"  {entry['score']:6.1%}  {entry['label']}")
    for name, shape in report["outputs"].items() if "top" not in report else ():
        terminal.say(f"  {name}: {shape}")
    for destination in report.get("saved", ()):
        terminal.say(f"  saved {destination}")
