"""64-bit integers as pairs of words, so that no kernel needs the device to have them."""

from collections.abc import Callable

from vulkite.lang.control import fold
from vulkite.lang.ir import FLOAT, INT, LONG, Type
from vulkite.lang.values import Value, apply, convert, halves, long, pure, select

_WORD = 2.0**32


def _add(a: Value, b: Value) -> Value:
    (a_low, a_high), (b_low, b_high) = halves(a), halves(b)
    low = a_low + b_low
    return long(low, a_high + b_high + convert(apply("below", low, a_low), INT))


def _multiply(a: Value, b: Value) -> Value:
    (a_low, a_high), (b_low, b_high) = halves(a), halves(b)
    (a0, a1), (b0, b1) = ((word & 0xFFFF, word >> 16 & 0xFFFF) for word in (a_low, b_low))
    total = long(a0 * b0, a1 * b1 + a_low * b_high + a_high * b_low)
    for cross in (a0 * b1, a1 * b0):
        total = _add(total, long(cross << 16, cross >> 16 & 0xFFFF))
    return total


def _less(a: Value, b: Value, high_order: str = "less") -> Value:
    (a_low, a_high), (b_low, b_high) = halves(a), halves(b)
    tied = apply("equal", a_high, b_high)
    return select(tied, apply("below", a_low, b_low), apply(high_order, a_high, b_high))


def _divide(a: Value, b: Value) -> Value:
    """Long division, a bit at a time. The quotient's bits replace the dividend's as those leave."""
    divisor = apply("abs", b)

    def step(_: object, state: list[Value]) -> list[Value]:
        remainder, bits = state
        remainder = remainder + remainder + convert(bits < 0, LONG)
        fits = apply("not", _less(remainder, divisor, "below"))
        return [select(fits, remainder - divisor, remainder), bits + bits + convert(fits, LONG)]

    quotient = fold(64, [long(0, 0), apply("abs", a)], step)[1]
    return select((a < 0) ^ (b < 0), -quotient, quotient)


def _wordwise(op: str) -> Callable[..., Value]:
    return lambda *values: long(*(apply(op, *words) for words in zip(*map(halves, values))))


def _equal(a: Value, b: Value) -> Value:
    low, high = halves(a ^ b)
    return apply("equal", low | high, 0)


OPERATIONS: dict[str, Callable[..., Value]] = {
    **{op: _wordwise(op) for op in ("and", "or", "xor", "not")},
    "add": _add,
    "sub": lambda a, b: a + -b,
    "mul": _multiply,
    "div": _divide,
    "neg": lambda a: apply("not", a) + 1,
    "abs": lambda a: select(a < 0, -a, a),
    "less": _less,
    "less_equal": lambda a, b: apply("not", b < a),
    "equal": _equal,
    "min": lambda a, b: select(a < b, a, b),
    "max": lambda a, b: select(a < b, b, a),
}


def convert_long(value: Value, type: Type) -> Value:
    """To or from a long."""
    if value.type == INT:
        return long(value, value >> 31)
    if type == INT:
        return halves(value)[0]
    size = apply("abs", value)
    if type == FLOAT:
        low, high = (pure("unsigned_to_float", FLOAT, word) for word in halves(size))
        result = high * _WORD + low
    else:
        high = apply("floor", size * (1 / _WORD))
        result = long(*(pure("float_to_unsigned", INT, x) for x in (size - high * _WORD, high)))
    return select(value < 0, -result, result)
