"""The table of PyTorch ops."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from vulkite.errors import UnsupportedError
from vulkite.graph.node import DType
from vulkite.importers import pointwise
from vulkite.sizes import Shape

_F = TypeVar("_F", bound=Callable[..., Any])

# By "name" for every overload, or "name.overload"; outside ATen, "namespace::name". Arguments
# arrive as the op's schema lists them, defaults filled in. A function that names `like` also gets
# the result that torch expects, with its `shape` and `dtype`.
OPS: dict[str, Callable[..., Any]] = {}


class Expected(NamedTuple):
    dtype: DType
    shape: Shape


def lowers(names: str) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        OPS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def lowering_of(op: Any) -> Callable[..., Any] | None:
    if not isinstance(op, torch._ops.OpOverload):
        return None
    name = op._schema.name.removeprefix("aten::")
    return OPS.get(f"{name}.{op._overloadname}") or OPS.get(name) or pointwise.ATEN.get(name)


def dtype_of(dtype: torch.dtype) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name not in np.sctypeDict or name.startswith(("bfloat", "float8", "int4", "uint4")):
        raise UnsupportedError(f"type {name} is unsupported")
    return np.dtype(name)
