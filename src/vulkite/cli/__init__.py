"""The `vulkite` command."""

import io
import sys

import typer

from vulkite.cli import compile, devices, quantize, run, timing, verify
from vulkite.cli.terminal import complain
from vulkite.errors import VulkiteError

app = typer.Typer(
    help="Run PyTorch and ONNX vision models on any Vulkan GPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (
    devices.devices,
    run.run,
    compile.compile,
    compile.inspect,
    verify.verify,
    timing.bench,
    timing.profile,
    quantize.quantize,
):
    app.command()(_command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a name's letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (VulkiteError, OSError) as error:
        complain(error)
        sys.exit(1)
