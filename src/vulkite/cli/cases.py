"""Layers with their answers in NumPy, which needs neither torch nor onnx."""

import platform
from collections.abc import Callable
from functools import reduce
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from vulkite.graph import elementwise as ew
from vulkite.graph import ops, windows
from vulkite.graph.node import FLOAT32, INT8, Graph, Node, constant, make
from vulkite.graph.ops import Window

Array = NDArray[Any]
_STEP = 1 / 64


class Case(NamedTuple):
    build: Callable[[Node], Node]
    reference: Callable[[Array], Array]

    def graph(self, x: Array) -> Graph:
        source = make(ops.Input(), (), x.shape, FLOAT32)
        return Graph((source,), (("y", self.build(source)),))


def about() -> dict[str, str]:
    """What a report should say of where it was made."""
    python, system = platform.python_version(), platform.platform()
    return {"vulkite": version("vulkite"), "python": python, "system": system}


def _whole_steps(*shape: int) -> Array:
    return np.random.default_rng(shape).integers(-127, 128, shape)


def made_up(*shape: int) -> Array:
    """Values that int8 and fp16 hold exactly."""
    return (_whole_steps(*shape) * _STEP).astype(np.float32)


def conv(outputs: int, inputs: int, window: Window, groups: int = 1, dtype: str = "fp32") -> Case:
    size = window.size
    steps = _whole_steps(outputs, inputs // groups, size, size)
    step = _STEP / 2 ** (steps[0].size.bit_length() // 2)  # So that results stay near 1.

    def build(x: Node) -> Node:
        weight = constant(steps * step, FLOAT32)
        if dtype == "int8":
            scale, zero = constant(_STEP, FLOAT32), constant(0)
            x = ew.dequantize(ew.quantize(x, scale, zero, INT8), scale, zero)
            weight = ew.dequantize(constant(steps, INT8), constant(step, FLOAT32), zero)
        return windows.conv(x, weight, [window] * 2, groups)

    def reference(x: Array) -> Array:
        if dtype == "int8":
            x = np.rint(x / _STEP).clip(-128, 127) * _STEP
        x = np.pad(x, [(0, 0)] * 2 + [(window.before, window.after)] * 2)
        patches = sliding_window_view(x, (size, size), (2, 3))[
            :, :, :: window.stride, :: window.stride
        ]
        patches = patches.reshape(len(x), groups, -1, *patches.shape[2:])
        weights = steps.reshape(groups, -1, *steps.shape[1:]) * step
        y: Array = np.einsum("ngchwij,gocij->ngohw", patches, weights, optimize=True)
        return y.reshape(len(x), outputs, *y.shape[3:])

    return Case(build, reference)


def in_turn(*cases: Case) -> Case:
    return Case(
        lambda x: reduce(lambda y, case: case.build(y), cases, x),
        lambda x: reduce(lambda y, case: case.reference(y), cases, x),
    )


def softmax(x: Array, axis: int) -> Array:
    powers: Array = np.exp(x - x.max(axis, keepdims=True))
    return np.divide(powers, powers.sum(axis, keepdims=True))  # type: ignore[no-any-return]
