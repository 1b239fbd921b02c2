"""`vulkite run`"""

from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import numpy as np
import typer

from vulkite.api.compiler import compile
from vulkite.api.model import Model
from vulkite.cli import options, terminal
from vulkite.cli.inputs import Preparation, read_sample
from vulkite.cli.pictures import transformed
from vulkite.cli.results import Folder, fingerprints
from vulkite.cli.samples import samples_in
from vulkite.errors import InputError, UsageError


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
    force: Annotated[
        bool, typer.Option("--force", help="Run a folder's files even if they are already done.")
    ] = False,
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
    levels: options.Range = None,
    precision: options.Precision = None,
    keep_fp32: options.KeepFp32 = None,
    accumulate: options.Accumulate = None,
    device: options.Device = None,
    target: options.Target = None,
    tune: options.Tune = False,
    shapes: options.Shapes = None,
    cut_at: options.Outputs = None,
) -> None:
    """Run a model on each input. A model with several inputs takes that many files at a time."""
    preparation = Preparation.from_options(mean, std, imagenet, bgr, crop, levels)
    if picture and not output:
        raise UsageError("--picture needs -o FOLDER.")
    if picture and (top or labels):
        raise UsageError("--top and --labels are for classifiers, and cannot go with --picture.")
    model = compile(
        path,
        shapes=options.parse_shapes(shapes),
        outputs=cut_at,
        precision=precision,
        keep_fp32=keep_fp32 or (),
        accumulate=accumulate,
        device=device,
        target=target,
        tune=tune,
    )
    classifier = None
    if top or labels:
        from vulkite.cli.classes import Classifier  # It loads the shader language.

        classifier = Classifier(model.program, top or 5, labels)
    samples = samples_in(inputs, len(model.inputs))
    terminal.say_each(samples.notes(), stderr=as_json)
    settings = preparation, tile if picture else None
    folder = Folder(output, samples.files, model, picture, settings) if output else None
    # Only a folder's work is skipped, and only where saving is all that was asked for.
    resumes = any(each.is_dir() for each in inputs) and not (classifier or force)
    reports, failed = list[dict[str, Any]](), False
    for sample in terminal.progress(samples.files, "Running"):
        report: dict[str, Any] = {"input": str(sample[0])}
        before = fingerprints(sample) if folder else None
        if folder and resumes and folder.has(sample, before):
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
                report["saved"] = folder.save(sample, before, results)
            if classifier:
                report["top"] = classifier.likeliest(results[0])
                report["probabilities"] = classifier.gives_probabilities
        reports.append(report)
        if not as_json:
            _print(report, model)
    if as_json:
        terminal.say_json(
            {"device": model.device.name, "results": reports, "left_out": samples.left_out}
        )
    if failed:
        raise typer.Exit(1)


def _print(report: dict[str, Any], model: Model) -> None:
    if "skipped" in report:
        terminal.say(f"{report['input']}: already done")
        return
    terminal.say(f"{report['input']}: {report['milliseconds']:.2f} ms on {model.device.name}")
    for number, best in enumerate(report.get("top", ())):
        if len(report["top"]) > 1:
            terminal.say(f" item {number}")
        for entry in best:
            style = "6.1%" if report["probabilities"] else "6g"
            terminal.say(f"  {entry['score']:{style}}  {entry['label']}")
    for name, shape in report["outputs"].items() if "top" not in report else ():
        terminal.say(f"  {name}: {shape}")
    for destination in report.get("saved", ()):
        terminal.say(f"  saved {destination}")
