"""Random ONNX graphs, in floats or quantized."""

import numpy as np

from tests.random_graphs import values
from tests.random_graphs.case import Call, Case, Expect
from tests.random_graphs.onnx import attention, indices, open_sizes, patterns, quantization
from tests.random_graphs.onnx.builder import Builder
from tests.random_graphs.onnx.layers import any_layer
from tests.random_graphs.onnx.reference import REJECTIONS, Referee, listing

_SPECIAL = [patterns.BLOCKS] * 3 + [attention.BLOCKS] * 2 + [indices.BLOCKS]
_QUANTIZED = [quantization.BLOCKS] * 7 + [indices.BLOCKS]


def _outputs(b, menus):
    rng = b.rng
    if b.quantized:
        for name in "ab":
            b.attempt(lambda b, x, y, shape: x, name, name)
        del b.usable[:2]
    b.usable.reverse()
    for menu in menus:
        for attempt in range(8):
            if attempt % 4 == 0:
                make = rng.choice(menu)
            x = b.usable[-1] if rng.random() < 0.7 else rng.choice(b.usable)
            if b.attempt(make, x, rng.choice(b.usable)):
                break
    read = {name for each in b.nodes for name in each.input}
    extra = [name for name in b.usable[2:-1] if name not in read][-1:]
    extra += [rng.choice(b.usable) for _ in range(rng.choice([0, 0, 1, 2]))]
    extra += [b.op("Identity", b.floats(2))] * (rng.random() < 0.1)
    return [b.op("Identity", b.usable[-1]), *dict.fromkeys([*b.ends, *extra])]


def random_case(rng, is_open=False, quantized=False):
    """A case, or nothing if ONNX Runtime rejects the graph or it is too sensitive to rounding."""
    *declared, sizes = values.input_shapes(rng, is_open)
    inputs = [values.inputs_at(rng, declared, each) for each in sizes]
    if quantized:  # Many then lie halfway between two steps.
        inputs = [[np.round(a * 16) / 16, np.round(b * 16) / 16, picks] for a, b, picks in inputs]
    b = Builder(rng, quantized, inputs[:2])
    sized = (open_sizes.EXACT_BLOCKS if quantized else open_sizes.BLOCKS) if is_open else None
    outputs = _outputs(
        b, values.menus(rng, [any_layer], _QUANTIZED if quantized else _SPECIAL, sized)
    )
    proto = b.model({"a": declared[0], "b": declared[1], "picks": inputs[0][2]}, outputs)
    if any("picks" in each.input for each in proto.graph.node):
        inputs += values.with_other_picks(rng, inputs[0])
    try:
        referee = Referee(proto)
    except REJECTIONS:  # Its shape inference can disagree with its own kernels.
        return None
    calls = [referee.call_of(each) for each in inputs]
    if calls[0].expected in (Expect.NO_CRASH, Expect.INDEX_ERROR):
        return None
    if quantized:
        return Case(proto, calls, lambda: listing(proto), b.suits_fp16, exact=True)
    answered = [c.inputs for c in calls if c.expected not in (Expect.NO_CRASH, Expect.INDEX_ERROR)]
    if not all(map(referee.survives_fp32, answered)):
        return None
    calls.append(referee.call_of(values.with_one(rng, inputs[0], np.nan)))
    infinite = values.with_one(rng, inputs[0], rng.choice([np.inf, -np.inf]))
    calls.append(Call(infinite, Expect.AS_WITHOUT_PASSES))
    suits_fp16 = b.suits_fp16 and all(map(referee.survives_fp16, answered))
    return Case(proto, calls, lambda: listing(proto), suits_fp16)
