"""Elementwise ops, each defined once for both importers. Keywords are ONNX's attribute names."""

import math
from collections.abc import Callable
from functools import partial, reduce, wraps
from typing import Any, TypeVar

import numpy as np

from vulkite import sizes
from vulkite.errors import UnsupportedError
from vulkite.graph import elementwise as ew
from vulkite.graph.elementwise import apply, clamp, exp, where
from vulkite.graph.node import BOOL, FLOAT32, INT64, Node, constant, is_numeric
from vulkite.graph.ranges import known_within, range_of

Definition = Callable[..., Node]
_F = TypeVar("_F", bound=Definition)
ATEN: dict[str, Definition] = {}
ONNX: dict[str, Definition] = {}


def pointwise(aten: str = "", onnx: str = "") -> Callable[[_F], _F]:
    """Register a definition under any number of space-separated names."""

    def register(definition: _F) -> _F:
        ATEN.update(dict.fromkeys(aten.split(), definition))
        ONNX.update(dict.fromkeys(onnx.split(), definition))
        return definition

    return register


log, sqrt, absolute, floor, equal, negate = (
    partial(apply, op) for op in ("log", "sqrt", "abs", "floor", "equal", "not")
)


def _primitive(op: str, for_booleans: str) -> Definition:
    return lambda *xs: reduce(partial(apply, for_booleans if xs[0].dtype == BOOL else op), xs)


def _of_floats(op: str) -> Definition:
    return lambda x: apply(op, x) if x.dtype.kind == "f" else x


def in_floats(definition: Definition) -> Definition:
    """For integers, work in float32 and truncate the result, as ONNX Runtime does."""

    @wraps(definition)
    def lower(x: Node, *args: Any, **attributes: Any) -> Node:
        if x.dtype.kind == "f":
            return definition(x, *args, **attributes)
        result = definition(ew.cast(x, FLOAT32), *args, **attributes)
        return ew.cast(ew.cast(result, INT64), x.dtype)  # Only a cast between integers wraps.

    return lower


def _ignoring_nan(pick: Definition) -> Definition:
    return lambda a, b: where(is_nan(a), b, where(is_nan(b), a, pick(a, b)))


def _logical(op: str) -> Definition:
    return lambda *xs: apply(op, *(ew.cast(x, BOOL) for x in xs))


def _polynomial(x: Node, *coefficients: float) -> Node:
    """The highest power comes first."""
    return reduce(
        lambda total, c: total * x + c, coefficients[2:], x * coefficients[0] + coefficients[1]
    )


add = pointwise(onnx="Add Sum")(_primitive("add", "or"))
multiply = pointwise("mul", "Mul")(_primitive("mul", "and"))
maximum = pointwise("maximum", "Max")(_primitive("max", "or"))
minimum = pointwise("minimum", "Min")(_primitive("min", "and"))
pointwise("fmax")(_ignoring_nan(maximum))
pointwise("fmin")(_ignoring_nan(minimum))
pointwise(onnx="Sub")(lambda a, b: a - b)
pointwise(onnx="Div")(lambda a, b: a / b)
pointwise(onnx="Mean")(lambda *xs: reduce(ew.add, xs) / len(xs))
pointwise("add")(lambda a, b, alpha=1: add(a, multiply(b, alpha)))
pointwise("sub")(lambda a, b, alpha=1: a - b * alpha)
pointwise("eq", "Equal")(lambda a, b: equal(a, b))
pointwise("ne")(lambda a, b: negate(equal(a, b)))
pointwise("lt", "Less")(lambda a, b: a < b)
pointwise("le", "LessOrEqual")(lambda a, b: a <= b)
pointwise("gt", "Greater")(lambda a, b: a > b)
pointwise("ge", "GreaterOrEqual")(lambda a, b: a >= b)
pointwise("neg", "Neg")(lambda x: apply("neg", x))
pointwise("abs", "Abs")(lambda x: absolute(x))
pointwise("reciprocal", "Reciprocal")(lambda x: 1 / x)
pointwise("rsqrt")(lambda x: 1 / sqrt(x))
pointwise("log2")(lambda x: log(x) * math.log2(math.e))
pointwise("log10")(lambda x: log(x) * math.log10(math.e))
for _op in ("exp", "log", "sqrt", "sin", "cos", "floor", "ceil", "round"):
    pointwise(_op, _op.title())(_of_floats(_op))
for _op in ("and", "or", "xor", "not"):
    pointwise(f"logical_{_op}", _op.title())(_logical(_op))
    pointwise(f"bitwise_{_op}", f"Bitwise{_op.title()}")(partial(apply, _op))


@pointwise("isnan", "IsNaN")
def is_nan(x: Node) -> Node:
    return apply("is_nan", ew.cast(x, FLOAT32))


def _has_minus_sign(x: Node) -> Node:
    return (x < 0) | (1 / x < 0)


@pointwise("isinf", "IsInf")
def is_infinite(x: Node, *, detect_negative: int = 1, detect_positive: int = 1) -> Node:
    x = ew.cast(x, FLOAT32)
    below, above = equal(x, -math.inf), equal(x, math.inf)
    return below & bool(detect_negative) | above & bool(detect_positive)


@pointwise("sign", "Sign")
def sign(x: Node) -> Node:
    return x if x.dtype == BOOL else ew.cast(x > 0, x.dtype) - ew.cast(x < 0, x.dtype)


@pointwise("trunc")
def truncate(x: Node) -> Node:
    return where(x < 0, apply("ceil", x), floor(x)) if x.dtype.kind == "f" else x


@pointwise("fmod")
def truncated_remainder(a: Node, b: Node) -> Node:
    if a.dtype.kind == "f":
        return apply("fmod", a, b)
    rest = a - a / b * b
    if _at_least(0, a) and _at_least(1, b):
        return known_within(rest, 0, range_of(b).high - 1)
    return rest


def _at_least(low: int, x: Node) -> bool:
    return x.dtype.kind in "iu" and sizes.surely_at_most(low, range_of(x).low)


def _signs_differ(a: Node, b: Node) -> Node:
    return (a < 0) & (b > 0) | (a > 0) & (b < 0)


@pointwise("remainder", "Mod")
def remainder(a: Node, b: Node, *, fmod: int = 0) -> Node:
    if a.is_constant and b.is_constant and a.dtype.kind == "i" and not fmod:
        sides = [x.data.astype(object) for x in (a, b)]  # They may depend on open dimensions.
        if all(low > 0 or high < 0 for low, high in map(sizes.bounds, sides[1].flat)):
            return constant(np.remainder(*sides), a.dtype)
    rest = truncated_remainder(a, b)
    if fmod:
        return rest
    rest = where(_signs_differ(rest, b), rest + b, rest)
    return known_within(rest, 0, range_of(b).high - 1) if _at_least(1, b) else rest


@pointwise("div")
def divide(a: Node, b: Node, rounding_mode: str | None = None) -> Node:
    if rounding_mode is None or (rounding_mode == "trunc" and a.dtype.kind != "f"):
        return a / b
    if _at_least(0, a) and _at_least(1, b):
        return a / b
    rest = truncated_remainder(a, b)
    whole = (a - rest) / b
    whole = apply("round", whole) if a.dtype.kind == "f" else whole
    if rounding_mode == "floor":
        whole = whole - ew.cast(_signs_differ(rest, b), a.dtype)
    else:  # torch truncates the rounded quotient, which a GPU's own may fall just short of.
        gap = (absolute(b) - absolute(rest)) / absolute(b)
        whole = where(gap < 0.5, floor(absolute(whole) + 1 - gap) * sign(a) * sign(b), whole)
        whole = where(is_infinite(a), a / b, whole)
    return where(equal(b, 0), a / b, whole) if a.dtype.kind == "f" else whole


pointwise("floor_divide")(lambda a, b: divide(a, b, "floor"))


@pointwise("pow", "Pow")
def power(base: Node, exponent: Node) -> Node:
    if is_numeric(exponent) and exponent.size == 1 and exponent.rank <= base.rank:
        number = exponent.data.item()
        if number in range(1, 9):
            return reduce(ew.mul, [base] * int(number))
        if number in (0.5, -0.5) and base.dtype.kind == "f":
            return sqrt(base) if number > 0 else 1 / sqrt(base)
    if base.dtype.kind == "f":
        return ew.cast(_real_power(base, exponent), base.dtype)
    exact = _whole_power(base, ew.cast(exponent, INT64) if exponent.dtype.kind == "f" else exponent)
    if exponent.dtype.kind != "f" or (is_numeric(exponent) and not (exponent.data % 1).any()):
        return exact
    # A root that is whole must not be truncated from just below.
    root = ew.cast(_real_power(base, exponent) * (1 + 2**-20), base.dtype)
    return where(equal(floor(exponent), exponent), exact, root)


def _whole_power(base: Node, exponent: Node) -> Node:
    result = where(exponent < 0, ew.cast(equal(absolute(base), 1), base.dtype), 1)
    for bit in range(6):  # Larger powers overflow, except those of 0, 1 and -1.
        odd = negate(equal(exponent & 2**bit, 0))
        result, base = where(odd, result * base, result), base * base
    return where(exponent > 63, result * base, result)


def _real_power(base: Node, exponent: Node) -> Node:
    x, y = ew.cast(base, FLOAT32), ew.cast(exponent, FLOAT32)
    size = where(equal(y, 0) | equal(absolute(x), 1), 1, exp(y * log(absolute(x))))
    whole, even = equal(floor(y), y), equal(floor(y * 0.5) * 2, y)
    result = where(_has_minus_sign(x) & whole & negate(even), -size, size)
    return where((x < 0) & (x > -math.inf) & negate(whole), math.nan, result)


@pointwise("expm1", "Expm1")
def expm1(x: Node) -> Node:
    series = x * _polynomial(x, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1)
    return where(absolute(x) < 0.1, series, exp(x) - 1)


@pointwise("log1p", "Log1p")
def log1p(x: Node) -> Node:
    series = x * _polynomial(x, 1 / 5, -1 / 4, 1 / 3, -1 / 2, 1)
    return where(absolute(x) < 0.06, series, log(x + 1))


@pointwise("atan", "Atan")
def atan(x: Node) -> Node:
    """Vulkan promises only 12 bits. So: the nearest multiple of pi/4, then a series."""
    size = ew.minimum(absolute(x), 1e30)
    low, high = size < math.tan(math.pi / 8), size > math.tan(3 * math.pi / 8)
    rest = where(low, size, where(high, -1 / size, (size - 1) / (size + 1)))
    terms = ((-1) ** n / (2 * n + 1) for n in reversed(range(8)))
    nearest = where(low, 0, where(high, constant(math.pi / 2, x.dtype), math.pi / 4))
    angle = rest * _polynomial(rest * rest, *terms) + nearest
    return where(x < 0, -angle, angle)


@pointwise("atan2")
def atan2(y: Node, x: Node) -> Node:
    height, width = absolute(y), absolute(x)
    angle = where(equal(height, width), math.pi / 4, atan(height / width))
    angle = where(equal(y, 0) & negate(is_nan(x)), 0, angle)
    angle = where(_has_minus_sign(x), math.pi - angle, angle)
    return where(_has_minus_sign(y), -angle, angle)


@pointwise("hypot")
def hypot(a: Node, b: Node) -> Node:
    low, high = (pick(absolute(a), absolute(b)) for pick in (ew.minimum, ew.maximum))
    ratio = where(high > 0, low * 0.25 / (high * 0.25), 0)  # A GPU divides only by up to 2**126.
    return where(is_infinite(a) | is_infinite(b), math.inf, high * sqrt(1 + ratio * ratio))


@pointwise("cosh", "Cosh")
def cosh(x: Node) -> Node:
    # Halving afterwards would overflow before the result does.
    return exp(x - math.log(2)) + exp(-x - math.log(2))


@pointwise("sinh", "Sinh")
def sinh(x: Node) -> Node:
    return where(absolute(x) < 20, (expm1(x) - expm1(-x)) * 0.5, sign(x) * cosh(x))


@pointwise("asinh", "Asinh")
def asinh(x: Node) -> Node:
    size = absolute(x)
    small = log1p(size + x * (x / (1 + sqrt(1 + x * x))))
    return sign(x) * where(size < 1e4, small, log(size) + math.log(2))


@pointwise("acosh", "Acosh")
def acosh(x: Node) -> Node:
    return where(x < 1e4, log(x + sqrt(x - 1) * sqrt(x + 1)), log(x) + math.log(2))


pointwise("tan", "Tan")(lambda x: apply("sin", x) / apply("cos", x))
pointwise("asin", "Asin")(lambda x: 2 * atan(x / (1 + sqrt((1 - x) * (1 + x)))))
pointwise("acos", "Acos")(lambda x: 2 * atan(sqrt((1 - x) / (1 + x))))
pointwise("atanh", "Atanh")(lambda x: (log1p(x) - log1p(-x)) * 0.5)


@pointwise("tanh", "Tanh")
def tanh(x: Node) -> Node:
    grown = expm1(clamp(x, -10, 10) * 2)
    return grown / (grown + 2)


@pointwise("erf", "Erf")
@in_floats
def erf(x: Node) -> Node:
    """Abramowitz and Stegun's formula 7.1.26, and the series where that loses digits."""
    square = x * x
    t = 1 / (absolute(x) * 0.3275911 + 1)
    tail = t * _polynomial(t, 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
    size = 1 - tail * exp(-square)
    series = x * (2 / math.sqrt(math.pi)) * _polynomial(square, 1 / 10, -1 / 3, 1)
    return where(square < 0.02, series, where(x < 0, -size, size))


# Activations


@pointwise("relu", "Relu")
def relu(x: Node) -> Node:
    return ew.maximum(x, 0)


@pointwise("clamp hardtanh clamp_min")
def clip(x: Node, min: ew.Operand | None = None, max: ew.Operand | None = None) -> Node:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


@pointwise("sigmoid", "Sigmoid")
def sigmoid(x: Node) -> Node:
    return where(x < -87, 0, 1 / (1 + exp(-x)))  # A GPU may not divide by infinity.


@pointwise("silu", "Swish")
def swish(x: Node, *, alpha: float = 1.0) -> Node:
    return x * sigmoid(x * alpha)


@pointwise(onnx="HardSigmoid")
def hard_sigmoid(x: Node, *, alpha: float = 0.2, beta: float = 0.5) -> Node:
    return clamp(x * alpha + beta, 0, 1)


pointwise("hardsigmoid")(lambda x: hard_sigmoid(x, alpha=1 / 6))
pointwise("hardswish", "HardSwish")(lambda x: x * hard_sigmoid(x, alpha=1 / 6))
pointwise(onnx="Softsign")(lambda x: x / (1 + absolute(x)))
pointwise(onnx="ThresholdedRelu")(lambda x, alpha=1.0: where(x > alpha, x, 0))


@pointwise("leaky_relu", "LeakyRelu PRelu")
def leaky_relu(x: Node, alpha: ew.Operand = 0.01) -> Node:
    return where(x < 0, x * alpha, x)


@pointwise("gelu", "Gelu")
def gelu(x: Node, *, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return x * sigmoid(x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))
    if approximate != "none":
        raise UnsupportedError(f'approximation "{approximate}" is unsupported')
    return x * (erf(x * math.sqrt(0.5)) * 0.5 + 0.5)


@pointwise("elu", "Elu")
def elu(x: Node, alpha: ew.Operand = 1.0, scale: ew.Operand = 1, inner: ew.Operand = 1) -> Node:
    return where(x > 0, x, expm1(x * inner) * alpha) * scale


pointwise(onnx="Selu")(lambda x, alpha=1.67326319, gamma=1.05070102: elu(x, alpha, gamma))
pointwise("celu", "Celu")(lambda x, alpha=1.0: elu(x, alpha, inner=1 / alpha))


@pointwise(onnx="Softplus")
def softplus(x: Node) -> Node:
    return relu(x) + log1p(exp(-absolute(x)))


pointwise("mish", "Mish")(lambda x: x * tanh(softplus(x)))


@pointwise(onnx="Shrink")
@in_floats
def shrink(x: Node, *, bias: float = 0.0, lambd: float = 0.5) -> Node:
    return where(x < -lambd, x + bias, where(x > lambd, x - bias, 0))
