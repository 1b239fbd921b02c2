"""What PyTorch makes of a call, and whether that can be relied on."""

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from tests.random_graphs.case import (
    FP16_TOLERANCE,
    FP32_TOLERANCE,
    HEADROOM,
    Call,
    Expect,
    difference,
)
from tests.random_graphs.pytorch.builder import OBJECTIONS
from tests.random_graphs.values import nudged


def _results(module, inputs, dtype=np.float32):
    tensors = [
        torch.from_numpy(x.astype(dtype if x.dtype.kind == "f" else x.dtype)) for x in inputs
    ]
    with sdpa_kernel(SDPBackend.MATH):  # The fused kernel loses some NaNs.
        return [y.numpy() for y in module(*tensors)]


def call_of(module, inputs):
    """The results in float64, or nothing if float32 cannot come close to them."""
    try:
        single, double = _results(module, nudged(inputs)), _results(module, inputs, np.float64)
    except OBJECTIONS as error:
        return Call(inputs, Expect.after(error))
    return None if difference(single, double, FP32_TOLERANCE * HEADROOM) else Call(inputs, double)


class _InHalf(TorchFunctionMode):
    """Rounds every op's operands to fp16."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def rounded(x):
            return x.half().to(x.dtype) if x.is_floating_point() else x

        if function is not torch.Tensor.__setitem__:
            args = pytree.tree_map_only(torch.Tensor, rounded, args)
        return function(*args, **pytree.tree_map_only(torch.Tensor, rounded, kwargs or {}))


def survives_fp16(module, call):
    with _InHalf():
        results = _results(module, call.inputs)
    return not difference(results, call.expected, FP16_TOLERANCE * HEADROOM)


def trace_holds(module, examples, shapes, call):
    """Whether torch's own export, with these sizes open, takes the call and gets it right."""
    dynamic = [
        {axis: torch.export.Dim.DYNAMIC for axis, n in enumerate(shapes.get(name, ())) if n is None}
        for name in ("a", "b", "picks")
    ]
    program = torch.export.export(module, examples, dynamic_shapes=dynamic)
    try:
        results = _results(program.module(), call.inputs)
    except (AssertionError, *OBJECTIONS):
        return False
    return not difference(results, call.expected, FP32_TOLERANCE)
