"""The table of ONNX ops."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import onnx

from vulkite.errors import UnsupportedError
from vulkite.graph.node import DType
from vulkite.importers import pointwise

_F = TypeVar("_F", bound=Callable[..., Any])

# Inputs arrive by position and attributes by name; an attribute that a function does not name is
# refused. A function may also ask for `opset` and for `outputs`, the number of them in use.
OPS: dict[str, Callable[..., Any]] = dict(pointwise.ONNX)


def lowers(names: str) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        OPS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def dtype_of(code: int) -> DType:
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise UnsupportedError(f"element type {code} is unknown") from None


def choice(what: str, value: Any, *allowed: Any) -> None:
    if value not in allowed:
        options = " or ".join(map(repr, allowed))
        raise UnsupportedError(f"{what} {value!r} is unsupported; it must be {options}")
