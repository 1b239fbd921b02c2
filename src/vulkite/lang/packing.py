"""Elements within 32-bit words. All memory is words, so no kernel needs 8- or 16-bit storage."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from vulkite import hardware
from vulkite.lang.half2 import narrowed
from vulkite.lang.ir import BOOL, FLOAT, INT, LONG, Type, Vector, current
from vulkite.lang.values import (
    Scalar,
    Truth,
    Value,
    apply,
    as_value,
    bitcast,
    constant,
    convert,
    halves,
    multiply_add,
    pure,
    select,
)
from vulkite.sizes import Size

DType = np.dtype[Any]


def register_type(dtype: DType) -> Type:
    return {"f": FLOAT, "b": BOOL}.get(dtype.kind, LONG if dtype.itemsize == 8 else INT)


def per_word(dtype: DType) -> int:
    return 4 // dtype.itemsize


def unpack(word: Value, dtype: DType, lane: Size) -> Value:
    if dtype.itemsize == 4:
        return bitcast(word, register_type(dtype))
    if word.op == "constant" and isinstance(lane, int):  # Mesa 22 folds the high half wrongly.
        return constant(np.array([word.detail], np.int32).view(dtype)[lane], register_type(dtype))
    bits = 8 * dtype.itemsize
    if dtype.kind == "f":
        if not isinstance(lane, int):
            word, lane = word >> lane * bits, 0
        return pure("extract", FLOAT, pure("unpack_halves", Vector(FLOAT, 2), word), detail=lane)
    op = "signed_field" if dtype.kind == "i" else "unsigned_field"
    return convert(pure(op, INT, word, as_value(lane * bits), as_value(bits)), register_type(dtype))


def unpacked(words: Sequence[Value], dtype: DType) -> list[Value]:
    return [unpack(word, dtype, lane) for word in words for lane in range(per_word(dtype))]


def pack(values: Sequence[Value], dtype: DType) -> list[Value]:
    if dtype.itemsize == 8:
        return [word for value in values for word in halves(value)]
    lanes = per_word(dtype)
    return [_word(values[at : at + lanes], dtype) for at in range(0, len(values), lanes)]


def splat(scalar: Scalar, dtype: DType) -> Value:
    """A word with `scalar` in every lane."""
    return _word([as_value(scalar, register_type(dtype))] * per_word(dtype), dtype)


def masked(values: Sequence[Value], valid: Truth, fill: Scalar, dtype: DType | None) -> list[Value]:
    """`fill` where not `valid`, a word at a time if the values came from words of this type."""
    if dtype is None or valid is True:
        return [select(valid, value, fill) for value in values]
    return unpacked(
        [select(valid, word, splat(fill, dtype)) for word in pack(values, dtype)], dtype
    )


def dot_product(a: Value, signed: Value, a_is_signed: bool) -> Value:
    """The sum of the four products of two words' bytes."""
    current.get().features.add(hardware.DOT_PRODUCT)
    return pure("signed_dot" if a_is_signed else "mixed_dot", INT, signed, a)


def _word(values: Sequence[Value], dtype: DType) -> Value:
    if all(value.op == "constant" for value in values):
        with np.errstate(over="ignore"):
            lanes = np.array([value.detail for value in values]).astype(dtype)
        return constant(lanes.view(np.int32).item(), INT)
    if dtype.itemsize == 4:
        return bitcast(values[0], INT)
    if (source := _unpacked_from(values, dtype)) is not None:
        return source
    if dtype.kind == "f":
        return _pack_halves(values)
    bits = 8 * dtype.itemsize
    word = convert(values[0], INT)
    for lane, value in enumerate(values[1:], 1):
        word = apply("insert_field", word, convert(value, INT), lane * bits, bits)
    return word


def _unpacked_from(values: Sequence[Value], dtype: DType) -> Value | None:
    """The word whose lanes `values` are, in order, so that moving data costs no conversion."""
    origin = values[0]
    if origin.op not in ("extract", "signed_field", "unsigned_field"):
        return None
    word = origin.args[0]
    if word.op == "unpack_halves":
        word = word.args[0]
    if not isinstance(word, Value) or word.type != INT:
        return None
    same = all(value is unpack(word, dtype, lane) for lane, value in enumerate(values))
    return word if same else None


def _pack_halves(values: Sequence[Value]) -> Value:
    trace = current.get()
    if all(value.op == "extract" and value.args[0].op == "unpack_halves" for value in values):
        # Moving their bits is cheaper than converting there and back.
        low, high = (cast(Value, value.args[0].args[0]) for value in values)
        low = apply("unsigned_shift_right", low, 16) if values[0].detail else low & 0xFFFF
        return low | (high & 0xFFFF0000 if values[1].detail else high << 16)
    if hardware.FP16 in trace.available:
        return bitcast(narrowed(values), INT)
    if trace.habits.packs_halves:
        # Some drivers truncate there, so round to its 11 bits beforehand.
        pair = pure("construct", Vector(FLOAT, 2), *map(_with_half_digits, values))
        return pure("pack_halves", INT, pair)
    low, high = (bitcast(value, INT) for value in values)
    signs = apply("unsigned_shift_right", low, 16) & 0x8000 | high & 0x80000000
    return _half_magnitude(low) & 0xFFFF | _half_magnitude(high) << 16 | signs


def _with_half_digits(value: Value) -> Value:
    """The nearest, with ties away from zero."""
    power = bitcast(bitcast(value, INT) & 0xFF800000, FLOAT)
    nudged = multiply_add(power, as_value(2.0**-11), value)
    return bitcast(bitcast(nudged, INT) & 0xFFFFE000, FLOAT)


def _half_magnitude(bits: Value) -> Value:
    """From a float's bits, the nearest fp16 with ties to even, unsigned and in the low 16 bits."""
    size = bits & 0x7FFFFFFF
    clamped = apply("min", size, 0x47800000)  # 65536, which comes out as infinity.
    power = apply("max", clamped & 0x7F800000, 0x38800000)  # Subnormals are spaced as at 2**-14.
    # Adding 2**13 times that power rounds the digits, and leaves them in the low bits. The extra 2
    # corrects the exponent's bias.
    total = multiply_add(bitcast(power, FLOAT), as_value(2.0**13 + 2), bitcast(clamped, FLOAT))
    total = bitcast(total, INT)
    return select(size > 0x7F800000, 0x7E00, (total >> 13) + total)
