"""Arithmetic on two fp16 numbers at a time. `multiply_add` and `select` take these too."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from vulkite import hardware
from vulkite.lang.ir import BOOL, FLOAT, HALF2, INT, Vector, current
from vulkite.lang.values import Value, apply, as_value, bitcast, pure


def as_half2(word: Value) -> Value:
    """The two numbers that `pack` put in a word."""
    trace = current.get()
    trace.features.add(hardware.FP16 if hardware.FP16 in trace.available else hardware.PROBED_FP16)
    return bitcast(word, HALF2)


def in_both_halves(pair: Value, lane: int) -> Value:
    return pure("swizzle", HALF2, pair, detail=(lane, lane))


def widened(pair: Value) -> list[Value]:
    both = pure("resize_float", Vector(FLOAT, 2), pair)
    return [pure("extract", FLOAT, both, detail=lane) for lane in range(2)]


def narrowed(values: Sequence[Value]) -> Value:
    """Two floats, rounded. A clamp that both have just had is done afterwards, on both at once."""
    trace = current.get()
    trace.features.add(hardware.FP16)
    (first, limits), (second, others) = map(_before_clamp, values)
    if not (trace.habits.clamps_in_pairs and limits and limits == others):
        return _narrowed(values)
    pair = clamped = _narrowed([first, second])
    for op, limit in limits:
        both = np.full(2, limit, np.float16).view(np.int32).item()
        clamped = apply(op, clamped, bitcast(as_value(both, INT), HALF2))
    return pure("select", HALF2, pure("is_nan", Vector(BOOL, 2), pair), pair, clamped)


def _narrowed(values: Sequence[Value]) -> Value:
    return pure("resize_float", HALF2, pure("construct", Vector(FLOAT, 2), *values))


def _before_clamp(value: Value) -> tuple[Value, list[tuple[str, float]]]:
    """`x` and its limits, if this is `x if isnan(x) else clamp(x)`. Rounding keeps their order."""
    if value.op != "select" or value.args[0].op != "is_nan":
        return value, []
    test, original, clamped = value.args
    limits: list[tuple[str, float]] = []
    while clamped.op in ("min", "max") and clamped.args[1].op == "constant":
        limits.insert(0, (clamped.op, clamped.args[1].detail))
        clamped = clamped.args[0]
    fit = all(abs(limit) <= float(np.finfo(np.float16).max) for _, limit in limits)
    return (
        (cast(Value, original), limits)
        if fit and clamped is original is test.args[0]
        else (value, [])
    )
