"""Options that several commands share."""

from collections.abc import Sequence
from os.path import isdir, realpath
from pathlib import Path
from typing import Annotated, Literal

import typer

from vulkite.errors import UsageError

_COMPILING, _IMAGES = "Compiling", "Preparing images"

ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX, .pt2 or .vulkite file.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Precision = Annotated[
    Literal["fp32", "fp16"] | None,
    typer.Option(help="By default, the model's own types.", rich_help_panel=_COMPILING),
]
KeepFp32 = Annotated[
    list[str] | None,
    typer.Option(
        "--keep-fp32",
        metavar="GLOB",
        help="In fp16, keep the nodes that match in fp32. It may be repeated.",
        rich_help_panel=_COMPILING,
    ),
]
Accumulate = Annotated[
    Literal["fp32"] | None,
    typer.Option(help="Rule out partial sums in fp16.", rich_help_panel=_COMPILING),
]
Device = Annotated[
    str | None, typer.Option(help="An index or part of a name.", rich_help_panel=_COMPILING)
]
Target = Annotated[
    str | None,
    typer.Option(help="Plan for this GPU, such as mali-g610.", rich_help_panel=_COMPILING),
]
Tune = Annotated[
    bool,
    typer.Option(
        "--tune", help="Time candidates here, and remember the winners.", rich_help_panel=_COMPILING
    ),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="NAME=1,3,640,640",
        help="Fix an input's size.",
        rich_help_panel=_COMPILING,
    ),
]
Outputs = Annotated[
    list[str] | None,
    typer.Option(
        "--cut-at",
        metavar="NAME",
        help="Return this value, and drop the rest.",
        rich_help_panel=_COMPILING,
    ),
]
Mean = Annotated[
    str | None,
    typer.Option(
        metavar="R,G,B", help="Subtract this from pixels of 0 to 1.", rich_help_panel=_IMAGES
    ),
]
Std = Annotated[
    str | None, typer.Option(metavar="R,G,B", help="Then divide by this.", rich_help_panel=_IMAGES)
]
Imagenet = Annotated[
    bool, typer.Option("--imagenet", help="Use ImageNet's mean and std.", rich_help_panel=_IMAGES)
]
Bgr = Annotated[bool, typer.Option("--bgr", help="Put blue first.", rich_help_panel=_IMAGES)]
Crop = Annotated[
    float | None,
    typer.Option(
        min=0.01,
        max=1,
        help="Keep the aspect ratio and this fraction of the centre, instead of stretching.",
        rich_help_panel=_IMAGES,
    ),
]
Range = Annotated[
    str | None,
    typer.Option(
        "--range",
        metavar="BLACK,WHITE",
        help="What the values of 16-bit, 32-bit and float images stand for.",
        rich_help_panel=_IMAGES,
    ),
]


def refuse_overwriting(destinations: Sequence[Path], sources: Sequence[Path]) -> None:
    taken = set(map(realpath, sources))  # `resolve` raises for a loop of links.
    for destination in destinations:
        if isdir(destination):
            raise UsageError(f"{destination} is a folder. Give the name of a file to write.")
        if realpath(destination) in taken:
            raise UsageError(f"{destination} would overwrite an input or another result.")
        taken.add(realpath(destination))


def parse_shapes(texts: list[str] | None) -> dict[str, list[int | None]]:
    shapes = {}
    for text in texts or ():
        name, _, listed = text.rpartition("=")
        parts = listed.strip("[]() ").replace("x", ",").split(",")
        try:
            if not name:
                raise ValueError
            shapes[name] = [None if part.strip() == "?" else int(part) for part in parts]
        except ValueError:
            raise UsageError(
                f"--shape takes NAME=1,3,640,640, with ? for an open size, not {text!r}."
            ) from None
    return shapes
