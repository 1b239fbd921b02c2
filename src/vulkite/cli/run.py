"""`vulkite run`"""

from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from vulkite.cli import options, terminal
from vulkite.cli.inputs import Preparation, read_sample, samples_in
from vulkite.cli.pictures import transformed
from vulkite.cli.results import Folder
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
    picture: Annotated[
        bool,
        typer.Option("--picture", help="Keep each image's size, and save the result as a PNG."),
    ] = False,
    tile: Annotated[
        int, typer.Option(min=32, help="With --picture, the most pixels a side in one call.")
    ] = 512,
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
    if picture and not output:
        raise UsageError("--picture needs -o FOLDER.")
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
    folder = None
    if output:
        settings = (
            path.resolve(),
            path.stat().st_mtime_ns,
            preparation,
            precision,
            shapes,
            cut_at,
            tile,
        )
        folder = Folder(
            output,
            samples,
            [y.name for y in model.outputs],
            ".png" if picture else ".npy",
            settings,
        )
    # Only a folder's work is skipped, and only where saving is all that was asked for.
    resumes = any(each.is_dir() for each in inputs) and not (top or names)
    reports, failed = list[dict[str, Any]](), False
    for sample in terminal.progress(samples, "Running"):
        report: dict[str, Any] = {"input": str(sample[0])}
        if folder and resumes and folder.has(sample):
            report["skipped"] = True
        else:
            try:
                feeds = {} if picture else read_sample(sample, model.inputs, preparation)
                start = perf_counter()
                results: list[Any] = (
                    [transformed(model, sample[0], preparation, tile)]
                    if picture
                    else model.run(**feeds)
                )
            except InputError as error:
                terminal.complain(f"{', '.join(map(str, sample))}: {error}")
                failed = True
                continue
            report["milliseconds"] = (perf_counter() - start) * 1e3
            report["outputs"] = {
                port.name: list(np.shape(y)) for port, y in zip(model.outputs, results)
            }
            if folder:
                report["saved"] = folder.save(sample, results)
            if top or names:
                report["top"] = _likeliest(np.asarray(results[0]), top or 5, names)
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
    if not text.strip():
        raise UsageError(f"{path} is empty.")
    return [line.strip() for line in text.rstrip().split("\n")]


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
    if "skipped" in report:
        terminal.say(f"{report['input']}: already done")
        return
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
