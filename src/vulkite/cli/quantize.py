"""`vulkite quantize`"""

from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from vulkite.cli import options, terminal
from vulkite.cli.inputs import Preparation, read_sample
from vulkite.cli.samples import samples_in
from vulkite.errors import InputError, UsageError


def quantize(
    path: Annotated[Path, typer.Argument(metavar="MODEL", help="A float ONNX file.")],
    calibrate: Annotated[Path, typer.Option(metavar="FOLDER", help="Typical images or arrays.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default, MODEL.int8.onnx.")
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="NODE", help="Leave these nodes in float; * matches anything."),
    ] = None,
    as_json: options.Json = False,
    mean: options.Mean = None,
    std: options.Std = None,
    imagenet: options.Imagenet = False,
    bgr: options.Bgr = False,
    crop: options.Crop = None,
    levels: options.Range = None,
    shapes: options.Shapes = None,
) -> None:
    """Quantize a model to int8 with ONNX Runtime's quantizer, and report what that costs."""
    from vulkite.importers import require_extra

    require_extra("onnxruntime", "quantize")
    from vulkite.cli.quantizer import Quantizer

    output = output or path.parent / f"{path.stem}.int8.onnx"
    if not output.parent.is_dir():
        raise UsageError(f"There is no folder {output.parent}.")
    preparation = Preparation.from_options(mean, std, imagenet, bgr, crop, levels)
    quantizer = Quantizer(path, options.parse_shapes(shapes), exclude or [])
    found, samples = samples_in([calibrate], len(quantizer.inputs)), []
    options.refuse_overwriting([output], [path, *chain(*found.files)])
    terminal.say_each(found.notes(), stderr=as_json)
    for sample in terminal.progress(found.files, "Checking"):
        try:
            quantizer.check(read_sample(sample, quantizer.inputs, preparation))
            samples.append(sample)
        except InputError as error:
            terminal.complain(f"{sample[0]} is left out: {error}")
    if not samples:
        raise UsageError(f"Nothing in {calibrate} suits the model.")
    errors = quantizer.write(
        output,
        lambda doing: (
            read_sample(sample, quantizer.inputs, preparation)
            for sample in terminal.progress(samples, doing)
        ),
    )
    before, after = quantizer.float_bytes, output.stat().st_size
    if as_json:
        report = {"output": str(output), "float_bytes": before, "bytes": after, "errors": errors}
        terminal.say_json({**report, "float_nodes": quantizer.excluded, "left_out": found.left_out})
        return
    terminal.say(f"Wrote {output}: {after / 1e6:.2f} MB, from {before / 1e6:.2f} MB.")
    terminal.say(f"{len(quantizer.excluded)} nodes stay in float. Over {len(samples)} samples:")
    terminal.say_table(
        ["output", "relative L2 error"], [(name, f"{e:.4f}") for name, e in errors.items()]
    )
