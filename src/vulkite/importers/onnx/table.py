"""The table of ONNX ops, and reading the inputs that must be known when compiling."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import onnx

from vulkite.errors import UnsupportedError
from vulkite.graph.node import DType, Node, in_order
from vulkite.importers import pointwise
from vulkite.sizes import Size

_F = TypeVar("_F", bound=Callable[..., Any])

# Inputs arrive by position and attributes by name; an attribute that a function does not name is
# refused. A function may also ask for `opset` and for `outputs`, the number of them in use.
OPS: dict[str, Callable[..., Any]] = dict(pointwise.ONNX)


def lowers(names: str) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        OPS.update(dict.fromkeys(names.split(), function))
        return function

    return register


class NotKnownError(UnsupportedError):
    """A value that decides a shape depends on the data of these model inputs."""

    def __init__(self, node: Node) -> None:
        self.inputs = [source.name for source in in_order([node]) if source.op == "input"]
        cause = f"the data in {', '.join(self.inputs)}" if self.inputs else "an open dimension"
        super().__init__(f"{node.name} decides a shape, so it cannot depend on {cause}")


def known(value: Node | list[Any]) -> list[Any]:
    """The items of an attribute or a constant input. They may depend on open dimensions."""
    if not isinstance(value, Node):
        return list(value)
    if not value.is_constant:
        raise NotKnownError(value)
    return list(value.data.reshape(-1).tolist())


def fixed(value: Node | list[Any]) -> list[Any]:
    """As `known`, but plain numbers."""
    if isinstance(value, Node) and value.is_constant and value.data.dtype == object:
        raise NotKnownError(value)
    return known(value)


def one(value: Node | int) -> Size:
    return value if isinstance(value, int) else known(value)[0]


def dtype_of(code: int) -> DType:
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise UnsupportedError(f"element type {code} is unknown") from None


def choice(what: str, value: Any, *allowed: Any) -> None:
    if value not in allowed:
        options = " or ".join(map(repr, allowed))
        raise UnsupportedError(f"{what} {value!r} is unsupported; it must be {options}")
