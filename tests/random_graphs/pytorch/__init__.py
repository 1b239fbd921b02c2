"""Random PyTorch modules, as they are or as the TorchScript exporter writes them in ONNX."""

from dataclasses import replace

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.random_graphs import values
from tests.random_graphs.case import FP32_TOLERANCE, HEADROOM, Call, Case, Expect, difference
from tests.random_graphs.onnx import reference as onnx_reference
from tests.random_graphs.pytorch import attention, indices, open_sizes, patterns, reference
from tests.random_graphs.pytorch.builder import random_chain
from tests.random_graphs.pytorch.layers import any_layer
from tests.support import export_onnx

_SPECIAL = [patterns.BLOCKS] * 5 + [attention.BLOCKS] * 2 + [indices.BLOCKS]


def random_case(rng, is_open=False):
    """A case, or nothing if the graph is too sensitive to rounding."""
    torch.manual_seed(rng.randrange(1 << 16))
    *declared, sizes = values.input_shapes(rng, is_open)
    inputs = [values.inputs_at(rng, declared, each) for each in sizes]
    menus = values.menus(rng, [any_layer], _SPECIAL, open_sizes.BLOCKS if is_open else None)
    module = random_chain(rng, menus, inputs[:2])
    if any(d.reads_picks for d in module.draws):
        inputs += values.with_other_picks(rng, inputs[0])
    with_nan = values.with_one(rng, inputs[0], np.nan)
    unjudged = [values.with_one(rng, inputs[0], rng.choice([np.inf, -np.inf]))]
    (inputs if all(d.defines_nan for d in module.draws) else unjudged).append(with_nan)
    calls = [reference.call_of(module, each) for each in inputs]
    if not module.steps or not calls[0] or isinstance(calls[0].expected, Expect):
        return None
    calls = [*filter(None, calls), *(Call(each, Expect.AS_WITHOUT_PASSES) for each in unjudged)]
    examples = tuple(map(torch.from_numpy, inputs[0]))
    shapes = {
        name: [None if isinstance(n, str) else n for n in shape]
        for name, shape in zip("ab", declared)
        if is_open
    }

    def listing():
        names = ", ".join(d.block.__name__ for d in module.draws)
        code = make_fx(module)(*examples).print_readable(print_output=False)
        return f"{names}, on {declared}. At its first sizes:\n{code}"

    def may_refuse(call):
        if any(d.branches for d in module.draws) and 1 in call.inputs[0].shape:
            return is_open
        return is_open and not reference.trace_holds(module, examples, shapes, call)

    answered = [call for call in calls if not isinstance(call.expected, Expect)]
    suits_fp16 = all(d.suits_fp16 for d in module.draws) and all(
        reference.survives_fp16(module, call) for call in answered
    )
    case = Case(module, calls, listing, suits_fp16, False, examples, shapes, may_refuse)
    return (rng.random() < 0.3 and _exported(case, declared)) or case


def _exported(case, declared):
    """The case in ONNX, with the calls on which ONNX Runtime bears PyTorch out."""
    axes = {
        name: {axis: n for axis, n in enumerate(shape) if isinstance(n, str)}
        for name, shape in zip("ab", declared)
    }
    try:
        proto = export_onnx(
            case.source, *case.examples, input_names=["a", "b", "picks"], dynamic_axes=axes
        )
        referee = onnx_reference.Referee(proto)
        written = referee.values(case.calls[0].inputs)
    except Exception:  # The exporter fails in many ways, or writes a model that contradicts itself.
        return None
    if any(getattr(x, "dtype", None) == np.float64 for x in written.values()):
        return None  # It sometimes takes a Python number for a float64 tensor.

    def agrees(call):
        theirs = referee.call_of(call.inputs)
        if theirs is None or Expect.AS_WITHOUT_PASSES in (call.expected, theirs.expected):
            return theirs and theirs._replace(expected=Expect.AS_WITHOUT_PASSES)
        if isinstance(call.expected, Expect) or isinstance(theirs.expected, Expect):
            return call.expected is theirs.expected and call
        return not difference(theirs.expected, call.expected, FP32_TOLERANCE * HEADROOM) and call

    calls = [*map(agrees, case.calls)]
    return calls[0] and replace(
        case,
        source=proto,
        calls=[*filter(None, calls)],
        listing=lambda: onnx_reference.listing(proto),
        examples=(),
        shapes={},
        may_refuse=lambda call: False,
    )
