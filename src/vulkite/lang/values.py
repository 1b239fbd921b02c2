"""Traced scalars, and arithmetic on them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias, TypeVar, cast

from vulkite import hardware, sizes
from vulkite.lang.ir import BOOL, FLOAT, HALF2, INT, LONG, Block, Instruction, Type, current
from vulkite.sizes import Atom, Expr, Size

_Result = TypeVar("_Result")

# Beyond this many push constants, a kernel works sizes out from the open dimensions for itself.
_MOST_DERIVED_PARAMETERS = 19
_COMPARISONS = {"less", "less_equal", "equal", "below", "is_nan"}
_FOLDS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "less": operator.lt,
    "equal": operator.eq,
    "shift_left": operator.lshift,
}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "or": 0, "xor": 0, "shift_left": 0}


def _operator(op: str, reflected: bool = False) -> Callable[[Value, Scalar], Value]:
    return (lambda a, b: apply(op, b, a)) if reflected else (lambda a, b: apply(op, a, b))


class Value(Instruction):
    """What one thread holds in a register. Integers are signed."""

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right")

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __bool__(self) -> bool:
        raise TypeError("a traced value cannot steer Python: use `with when(...)` or `select`")


Scalar: TypeAlias = Value | Expr | float
Truth: TypeAlias = Value | bool


def emit(op: str, type: Type, *args: Instruction, detail: Any = None) -> Value:
    """Append an instruction that has an effect, or that reads something which changes."""
    trace = current.get()
    trace.count += 1
    value = Value(op, type, args, detail, trace.block, trace.count)
    trace.block.body.append(value)
    return value


def pure(
    op: str, type: Type, *args: Instruction, detail: Any = None, block: Block | None = None
) -> Value:
    """An instruction that an equal one in scope can stand for, placed in `block` if given."""
    trace = current.get()
    key = (op, type, args, repr(detail) if op == "constant" else detail)  # -0.0 equals 0.0.
    value: Value | None = trace.recall(key)
    if value is None:
        home = block or trace.block
        trace.count += 1
        value = home.known[key] = Value(op, type, args, detail, home, trace.count)
        home.body.append(value)
    return value


def remembered(key: object, compute: Callable[[], _Result]) -> _Result:
    """Trace `compute` once for each `key` in a scope."""
    trace = current.get()
    result: _Result | None = trace.recall(key)
    if result is None:
        result = trace.block.known[key] = compute()
    return result


def constant(number: float, type: Type) -> Value:
    if type == LONG:
        return long(int(number), int(number) >> 32)
    if type == INT:
        number = (int(number) + 2**31) % 2**32 - 2**31
    else:
        number = bool(number) if type == BOOL else float(number)
    return pure("constant", type, detail=number, block=current.get().root)


def long(low: Scalar, high: Scalar) -> Value:
    return pure("construct", LONG, as_value(low), as_value(high))


def halves(value: Value) -> list[Value]:
    if value.op == "construct":
        return [word for word in value.args if isinstance(word, Value)]
    return [pure("extract", INT, value, detail=lane) for lane in range(2)]


def _longs() -> ModuleType:
    from vulkite.lang import longs  # It is written in the language that this module defines.

    return longs


def as_value(scalar: Scalar, type: Type | None = None) -> Value:
    if isinstance(scalar, Value):
        return scalar
    if isinstance(scalar, Expr):
        return convert(_compute(scalar), type or INT)
    natural = BOOL if isinstance(scalar, bool) else INT if isinstance(scalar, int) else FLOAT
    return constant(scalar, type or natural)


def _alike(*scalars: Scalar) -> list[Value]:
    type = next((scalar.type for scalar in scalars if isinstance(scalar, Value)), None)
    return [as_value(scalar, type) for scalar in scalars]


def apply(op: str, *operands: Scalar) -> Value:
    """Any operation in `spirv_codes.OPERATIONS` whose operands have one type."""
    args = _alike(*operands)
    if args[0].type == LONG:
        return as_value(_longs().OPERATIONS[op](*args))
    type = BOOL if op in _COMPARISONS else args[0].type
    if op in _FOLDS and all(arg.op == "constant" for arg in args):
        return constant(_FOLDS[op](*(arg.detail for arg in args)), type)
    if op in ("add", "mul", "or") and args[0].op == "constant":
        args.reverse()
    if op in _NEUTRAL and args[1].op == "constant" and args[1].detail == _NEUTRAL[op]:
        return args[0]
    if op == "sub" and type == FLOAT and args[0] is args[1]:
        # Mesa folds x - x to 0, even for NaN and infinity.
        return select(apply("abs", args[0]) < math.inf, 0.0, math.nan)
    if op in ("add", "sub") and type == INT and args[1].op == "constant":
        offset = args[1].detail if op == "add" else -args[1].detail
        if args[0].op == "add" and (inner := args[0].args[1]).op == "constant":
            return apply("add", cast(Value, args[0].args[0]), offset + inner.detail)
        op, args[1] = "add", constant(offset, INT)
    for product, addend in (args, args[::-1]) if op == "add" else ():
        if product.op == "scale":
            return pure("fma", type, *product.args, addend)
    # Index arithmetic leaves the loops that it does not depend on.
    home = max((arg.block for arg in args), key=lambda block: block.depth)
    return pure(op, type, *args, block=home if args[0].type != FLOAT else None)


def multiply_add(a: Value, b: Value, total: Value) -> Value:
    return apply("fma", a, b, total) if a.type in (FLOAT, HALF2) else a * b + total


def scaled(x: Value, factor: Value) -> Value:
    """A product that an addition after it fuses with, which some drivers would not do."""
    return x if factor.op == "constant" and factor.detail == 1 else pure("scale", FLOAT, x, factor)


def clamp(x: Scalar, low: Scalar, high: Scalar) -> Value:
    return apply("min", apply("max", x, low), high)


def select(condition: Truth, if_true: Scalar, if_false: Scalar) -> Value:
    yes, no = _alike(if_true, if_false)
    test = as_value(condition)
    if test.op == "constant" or yes is no:
        return yes if test.detail else no
    if yes.type == LONG:
        return long(*(select(test, *words) for words in zip(halves(yes), halves(no))))
    if yes.type == HALF2:  # Before SPIR-V 1.4, a vector needs a test for each lane.
        return bitcast(select(test, bitcast(yes, INT), bitcast(no, INT)), HALF2)
    return pure("select", yes.type, test, yes, no)


def convert(scalar: Scalar, type: Type) -> Value:
    """Change a number's type. Floats round toward zero."""
    value = as_value(scalar)
    if value.type == type:
        return value
    if type == BOOL:
        return apply("not", apply("equal", value, 0))
    if value.type == BOOL:
        return select(value, constant(1, type), constant(0, type))
    if LONG in (value.type, type):
        return as_value(_longs().convert_long(value, type))
    if value.op == "constant" and type == FLOAT:
        return constant(value.detail, type)
    return pure("convert", type, value)


# At this size a float has no fraction left, and its low bits count whole numbers. Adding it is
# four times as fast as converting.
_WHOLE, _WHOLE_BITS = 1.5 * 2**23, 0x4B400000


def nearest_integer(x: Value) -> Value:
    """Halves round to even. `x` lies within 2**22 of zero."""
    if hardware.ROUNDS_TO_EVEN not in current.get().available:
        return convert(apply("round", x), INT)
    current.get().features.add(hardware.ROUNDS_TO_EVEN)
    return bitcast(x + _WHOLE, INT) - _WHOLE_BITS


def bitcast(value: Value, type: Type) -> Value:
    if value.op == "bitcast" and isinstance(value.args[0], Value):
        value = value.args[0]
    return value if value.type == type else pure("bitcast", type, value)


def within(position: Size, size: Size) -> Truth:
    """Whether `0 <= position < size`, decided while tracing where the bounds allow."""
    if sizes.surely_at_most(size, position) or sizes.surely_at_most(position, -1):
        return False
    if sizes.surely_at_most(0, position) and sizes.surely_at_most(position + 1, size):
        return True
    return apply("below", position, size)


def all_of(*conditions: Truth) -> Truth:
    result: Truth = True
    for condition in conditions:
        if condition is False:
            return False
        if condition is not True:
            result = condition if result is True else apply("and", result, condition)
    return result


def as_index(scalar: Scalar, size: Size) -> Size:
    """Bring a value, which the caller knows to be in `range(size)`, into index arithmetic."""
    if isinstance(scalar, int):
        return scalar
    trace = current.get()
    trace.count += 1
    return sizes.variable(trace.count, as_value(scalar), 0, sizes.bounds(size)[1] - 1)


def local(scalar: Scalar) -> Value:
    """A copy that belongs to this block, so that what is computed from it is not moved out."""
    value = as_value(scalar)
    return emit("copy", value.type, value)


def clamped_index(position: Size, size: Size) -> Size:
    """`position` if it is in `range(size)`, and otherwise some index that is."""
    if within(position, size) is True:
        return position
    return remembered(
        ("clamped", position, size),
        lambda: as_index(apply("unsigned_min", position, size - 1), size),
    )


def _compute(expr: Expr) -> Value:
    """Sum from the outermost scope inward, constant last, so neighbours share a prefix."""
    trace = current.get()
    total: Value | None = trace.recall(expr)
    if total is not None:
        return total
    products = []
    for term, factor in sorted(expr.terms.items()):
        value = constant(factor, INT)
        for factor_value in sorted(map(_compute_atom, term), key=lambda v: v.block.depth):
            value = factor_value * value
        products.append(value)
    total = constant(0, INT)
    for value in sorted(products, key=lambda v: (v.op == "constant", v.block.depth)):
        total = total + value
    total.block.known[expr] = total
    return total


def _compute_atom(atom: Atom) -> Value:
    trace = current.get()
    if atom.kind == "variable":
        return as_value(atom.source)
    whole = Expr({(atom,): 1})
    room = atom.kind == "dimension" or len(trace.parameters) < _MOST_DERIVED_PARAMETERS
    on_host = not any(part.kind == "variable" for part in sizes.atoms(whole))
    if on_host and room and whole not in trace.parameters:
        trace.parameters.append(whole)
    if whole in trace.parameters:
        return pure("parameter", INT, detail=1 + trace.parameters.index(whole), block=trace.root)
    a, b = atom.operands
    if atom.kind in ("min", "max"):
        return apply(atom.kind, a, b)
    if isinstance(b, int) and b.bit_count() == 1:
        return as_value(a) >> b.bit_length() - 1 if atom.kind == "//" else as_value(a) & b - 1
    if sizes.surely_at_most(0, a):
        quotient = _quotient(a, b)
    else:
        quotient = apply("div", a, b)
        quotient -= convert(quotient * b > a, INT)
    return quotient if atom.kind == "//" else as_value(a) - quotient * b


def _quotient(a: Size, b: Size) -> Value:
    """Drivers divide by a constant through a 64-bit product. For a small `a`, 32 bits will do."""
    if isinstance(b, int) and current.get().habits.multiplies_narrowly:
        twos = (b & -b).bit_length() - 1
        odd, largest = b >> twos, sizes.bounds(a)[1] >> twos
        for shift in range(32):
            factor = -(-(1 << shift) // odd)
            if (factor * odd - (1 << shift)) * largest < 1 << shift and factor * largest < 2**31:
                return (as_value(a) >> twos) * factor >> shift
    return apply("unsigned_div", a, b)
