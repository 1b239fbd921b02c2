"""Division that gives a CPU's bits. Vulkan allows its own to be 2.5 units off in the last place."""

from vulkite.lang.ir import FLOAT, INT
from vulkite.lang.values import Value, apply, bitcast, convert, select

_LEADING_ONE = 1 << 23


def nearest_quotient(a: Value, b: Value) -> Value:
    """`a / b`, rounded to nearest. All three are normal and positive, or `a` is zero."""
    a_bits, b_bits = bitcast(a, INT), bitcast(b, INT)
    dividend, divisor = (bits & _LEADING_ONE - 1 | _LEADING_ONE for bits in (a_bits, b_bits))
    exponent = (a_bits >> 23) - (b_bits >> 23) + 127
    smaller = convert(dividend < divisor, INT)
    dividend <<= smaller
    exponent -= smaller

    def roughly_divided(number: Value, factor: float = 1.0) -> Value:
        return convert(
            apply("round", convert(number, FLOAT) / convert(divisor, FLOAT) * factor), INT
        )

    def remainder(digits: Value) -> Value:
        return (dividend << 23) - digits * divisor  # It is small, so wrapping around cancels.

    digits = roughly_divided(dividend, _LEADING_ONE)
    digits += roughly_divided(remainder(digits))
    twice = remainder(digits) * 2  # No quotient of floats lies exactly between two.
    digits += convert(twice > divisor, INT) - convert(twice < -divisor, INT)
    return select(a > 0, bitcast((exponent - 1 << 23) + digits, FLOAT), 0.0)
