"""Functions that Vulkan lacks, or gives too few digits of, worked out from a float's bits."""

import math

from vulkite.lang.control import fold
from vulkite.lang.ir import FLOAT, INT
from vulkite.lang.values import Value, apply, as_index, as_value, bitcast, convert, long, select

_TURNS_IN_A_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E410  # Times 2**192.


def _parts(x: Value) -> tuple[Value, Value]:
    """Whole numbers such that `abs(x) = digits * 2**(exponent - 150)`."""
    bits = bitcast(x, INT) & 0x7FFFFFFF
    exponent = apply("max", bits >> 23, 1)
    return bits - ((exponent - 1) << 23), exponent


def _is_finite(x: Value) -> Value:
    return _parts(x)[1] < 255


def sort_key(x: Value) -> Value:
    """An integer that sorts as `x` does, with NaN above everything."""
    size = bitcast(x, INT) & 0x7FFFFFFF
    return select(apply("is_nan", x), 0x7FFFFFFF, select(x < 0, -size, size))


def remainder(a: Value, b: Value) -> Value:
    """C's `fmod`, by long division of the digits, eight at a time."""
    (digits, high), (divisor, low) = _parts(a), _parts(b)
    defined = _is_finite(a) & (divisor > 0) & apply("not", apply("is_nan", b))
    divisor = apply("max", divisor, 1)
    gap = apply("max", high - low, 0)

    def bring_down(_: object, state: list[Value]) -> list[Value]:
        rest, left = state
        shifted = rest << apply("min", left, 8)
        return [shifted - apply("unsigned_div", shifted, divisor) * divisor, left - 8]

    rest = fold(as_index(gap >> 3, 32) + 1, [digits, gap], bring_down)[0]
    size = convert(rest, FLOAT) * 2.0**-23 * bitcast(low << 23, FLOAT)
    result = select(high < low, a, select(a < 0, -size, size))
    return select(defined, result, math.nan)


def sine(x: Value, quarter_turns: int = 0) -> Value:
    """`sin(x + quarter_turns * pi / 2)` for an `x` of any size, with 0 or 1 quarter turns."""
    size = apply("abs", x)
    digits, exponent = _parts(apply("max", size, 0.25))
    # Only 64 bits of the constant matter: those above them add whole turns.
    word = (278 - exponent) >> 5
    shift = (278 - exponent) & 31
    words = [as_value(0)] * 3
    for first in range(5):
        here = apply("equal", word, first)
        words = [
            select(here, _TURNS_IN_A_RADIAN >> 32 * (first + i), other)
            for i, other in enumerate(words)
        ]
    window = (
        apply("unsigned_shift_right", lower, shift) | upper << 1 << (31 - shift)
        for lower, upper in (words[:2], words[1:])
    )
    phase = long(*window) * long(digits, 0) + (quarter_turns << 62)
    near_zero = size < 0.25
    angle = convert(phase + phase, FLOAT) * (math.pi / 2**64)
    angle = select(near_zero, math.pi / 2 - size if quarter_turns else size, angle)
    series = as_value(0.0)
    for n in reversed(range(7)):
        series = series * (angle * angle) + (-1) ** n / math.factorial(2 * n + 1)
    negative = select(near_zero, False, phase + 2**62 < 0)
    negative = negative if quarter_turns else negative ^ (x < 0)
    return select(_is_finite(x), select(negative, -angle, angle) * series, math.nan)
