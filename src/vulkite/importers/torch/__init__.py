"""PyTorch modules, exported programs and .pt2 files."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from vulkite.errors import ModelError, UnsupportedError, UsageError
from vulkite.importers.request import Imported, Request
from vulkite.importers.torch import archive, arithmetic, network, quantized, resizing, shaping  # noqa: F401
from vulkite.importers.torch.branches import Branch, open_squeezes, unused_slices, watching_branches
from vulkite.importers.torch.converter import convert
from vulkite.importers.torch.table import ADVICE, FROM_DATA, lowering_of, name_of


def load(source: Path | ExportedProgram | torch.nn.Module, request: Request) -> Imported:
    branches: list[Branch] = []
    if isinstance(source, Path):
        program = archive.read(source)
    elif isinstance(source, ExportedProgram):
        program = source
    else:
        with watching_branches(branches) if request.shapes else nullcontext():
            program, request = _export(source, request), Request(outputs=request.outputs)
        branches += unused_slices(program.graph)
    return convert(decomposed(program), request, [*branches, *open_squeezes(program.graph)])


def decomposed(program: ExportedProgram) -> ExportedProgram:
    with _tracing():
        result: ExportedProgram = program.run_decompositions(dict(_decompositions()))
    return result


@cache
def _decompositions() -> dict[Any, Any]:
    """torch's own, for every op that the table lacks."""
    table = torch.export.default_decompositions()
    return {
        op: rule for op, rule in table.items() if not lowering_of(op) and name_of(op) not in ADVICE
    }


def _export(module: torch.nn.Module, request: Request) -> ExportedProgram:
    examples = request.example_inputs
    if examples is None:
        raise UsageError("Compiling a module needs example inputs: vulkite.compile(module, (x,)).")
    examples = pytree.tree_map_only(np.ndarray, lambda x: torch.tensor(x.copy()), examples)
    args, kwargs = ((), dict(examples)) if isinstance(examples, Mapping) else (tuple(examples), {})
    try:
        bound = inspect.signature(module.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise UsageError(f"The example inputs do not suit the module: {error}.") from None
    shapes = replace(request, example_inputs=None).given_shapes(list(bound.arguments))
    dynamic = torch.export.ShapesCollection()
    for name, shape in shapes.items():
        example = bound.arguments[name]
        if len(shape) != example.ndim:
            raise UsageError(
                f"The example of {name!r} is {list(example.shape)}, so it cannot be {list(shape)}."
            )
        # torch would take an example size of 1 to be fixed.
        lengths = [max(own, 2) if size is None else size for size, own in zip(shape, example.shape)]
        bound.arguments[name] = example = example.new_zeros(lengths)
        dynamic[example] = {a: torch.export.Dim.DYNAMIC for a, n in enumerate(shape) if n is None}
    args, kwargs = (bound.args, bound.kwargs) if shapes else (args, kwargs)
    with _tracing():
        return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic if shapes else None)


@contextmanager
def _tracing() -> Iterator[None]:
    try:
        yield
    except GuardOnDataDependentSymNode as error:
        raise UnsupportedError(
            f"torch.export cannot trace the module: {FROM_DATA}.\n\n{error}"
        ) from error
    except Exception as error:
        raise ModelError(f"torch.export cannot trace the module: {error}") from error
