"""Checking a call's inputs against a program, and reading its open dimensions off them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vulkite import sizes
from vulkite.errors import InputError
from vulkite.program import Port, Program


def in_order(ports: Sequence[Port], args: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    names = [port.name for port in ports]
    problems = [f"there is no input {name!r}" for name in named if name not in names]
    problems += [f"{name!r} was given twice" for name in names[: len(args)] if name in named]
    problems += [f"{name!r} is missing" for name in names[len(args) :] if name not in named]
    if len(args) > len(names):
        problems.append(f"{len(args)} inputs were given")
    if problems:
        expected = ", ".join(f"{port.name!r} ({describe(port)})" for port in ports) or "no inputs"
        raise InputError(f"The model takes {expected}, but {' and '.join(problems)}.")
    return [*args, *(named[name] for name in names[len(args) :])]


def describe(port: Port) -> str:
    return f"{port.dtype} {list(port.shape)}"


def typical_dimensions(program: Program) -> dict[str, int]:
    return sizes.typical_values(port.shape for port in program.inputs)


def made_up_inputs(program: Program) -> dict[str, NDArray[Any]]:
    """Floats from 0 to 1, any bytes, and ones for the rest, which suits indices and masks."""
    rng, feeds = np.random.default_rng(0), {}
    for port in program.inputs:
        values = rng.random([*map(sizes.evaluate, port.shape)])
        if port.dtype.kind != "f":
            values = 127 * values if port.dtype in (np.int8, np.uint8) else np.ones_like(values)
        feeds[port.name] = np.asarray(values, port.dtype)
    return feeds


def dimensions_of(program: Program, arrays: Sequence[NDArray[Any]]) -> dict[str, int]:
    dimensions: dict[str, int] = {}
    for port, array in zip(program.inputs, arrays):
        for size, given in zip(port.shape, array.shape):
            if atom := sizes.lone_atom(size):
                dimensions.setdefault(atom.source, given)
    for port, array in zip(program.inputs, arrays):
        fits = array.ndim == len(port.shape) and array.dtype.newbyteorder("=") == port.dtype
        if not fits or array.shape != tuple(sizes.evaluate(s, dimensions) for s in port.shape):
            shared = f" (with {_listing(dimensions)})" if fits and dimensions else ""
            raise InputError(
                f"Input {port.name!r} must be {describe(port)}{shared}, "
                f"but it is {array.dtype} {list(array.shape)}."
            )
    if 0 in dimensions.values():
        raise InputError(f"An open dimension must be at least 1, but {_listing(dimensions)}.")
    for condition in program.conditions:
        if not condition.holds(dimensions):
            left, right = (sizes.evaluate(s, dimensions) for s in (condition.left, condition.right))
            raise InputError(
                f"The model cannot take {_listing(dimensions)}: {condition.node} needs "
                f"{condition.left} {condition.relation} {condition.right}, "
                f"and these come to {left} and {right}."
            )
    return dimensions


def _listing(dimensions: Mapping[str, int]) -> str:
    return ", ".join(f"{name} = {size}" for name, size in dimensions.items())
