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


TRAINING = "the module is in training mode; call its eval() first"
GROUPED = "4-bit weights and grouped scales are unsupported; use 8 bits per channel"
FROM_DATA = (
    "a Python number taken from a tensor, as by .item(), depends on the data. Keep it a tensor"
)
# Ops that are kept whole, so that refusing them can name the real cause.
ADVICE = {
    **dict.fromkeys(
        ["_native_batch_norm_legit_functional", "native_dropout", "bernoulli"], TRAINING
    ),
    **dict.fromkeys(["_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu"], GROUPED),
    "quantized_decomposed::quantize_per_channel_group": GROUPED,
    "quantized_decomposed::dequantize_per_channel_group": GROUPED,
    "torchvision::nms": "its result has no fixed size. Cut the graph before it with `outputs=`",
}


class Expected(NamedTuple):
    dtype: DType
    shape: Shape


def lowers(names: str) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        OPS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def name_of(op: Any) -> str:
    return op._schema.name.removeprefix("aten::") if isinstance(op, torch._ops.OpOverload) else ""


def lowering_of(op: Any) -> Callable[..., Any] | None:
    if not (name := name_of(op)):
        return None
    return OPS.get(f"{name}.{op._overloadname}") or OPS.get(name) or pointwise.ATEN.get(name)


def dtype_of(dtype: torch.dtype) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name not in np.sctypeDict or name.startswith(("bfloat", "float8", "int4", "uint4")):
        raise UnsupportedError(f"type {name} is unsupported")
    return np.dtype(name)
