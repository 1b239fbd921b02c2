"""The ways to multiply and add. Each keeps partial sums, which are then added in 32 bits."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from vulkite import hardware, lang
from vulkite.graph.node import FLOAT16, INT8, DType
from vulkite.graph.scales import bounding_scales
from vulkite.kernels.access.tensors import Constant
from vulkite.kernels.access.weights import stored_weights
from vulkite.kernels.common.job import Job
from vulkite.lang import Value
from vulkite.targets.chips import UNKNOWN, Chip


class Instructions(NamedTuple):
    product: float  # For each multiply-add,
    operand: float  # each number that it takes in,
    weight: float
    widening: float  # and each partial sum that is added to its total.


class Arithmetic:
    """In fp32. The others differ from it where they say."""

    name = "fp32"
    terms: float = math.inf  # About how many a partial sum takes.
    sums_in_a_register = 1
    terms_in_a_register = 1

    @property
    def most_terms(self) -> float:
        return 1.55 * self.terms  # In fp16, a 7x7 window.

    def stored(self, weights: NDArray[Any], dtype: str) -> NDArray[Any]:
        return stored_weights(weights, dtype)

    def scales(self, largest_sums: Callable[[], NDArray[Any]]) -> NDArray[Any] | None:
        """What to divide each output's weights by, given their largest total in a partial sum."""
        return None

    def weight_size(self, itemsize: int) -> int:
        """In bytes, in a step whose products have operands of this size."""
        return itemsize

    def instructions(self, chip: Chip, itemsize: int) -> Instructions:
        operand = {4: 0, 2: chip.widening, 1: chip.byte_widening}[itemsize]
        return Instructions(1, operand, operand, 1)

    def zero(self) -> Value:
        return lang.as_value(0.0)

    def side_by_side(self, values: Sequence[Value]) -> list[Value]:
        """Operands, from numbers that go to neighbouring sums."""
        return [lang.convert(value, lang.FLOAT) for value in values]

    def one_by_one(self, values: Sequence[Value], dtype: DType) -> list[Value]:
        """Operands, from numbers that follow each other in a sum."""
        return self.side_by_side(values)

    def multiply_add(self, a: Value, weight: Value, total: Value) -> Value:
        return lang.multiply_add(a, weight, total)

    def widened(self, sums: Sequence[Value]) -> list[Value]:
        return list(sums)


class Packed(Arithmetic):
    """In fp16, two at a time. Scaled weights keep a partial sum below the largest input."""

    name = "fp16"
    terms = 32
    sums_in_a_register = 2

    def __init__(self, headroom: int = 1) -> None:
        self.headroom = headroom

    def stored(self, weights: NDArray[Any], dtype: str) -> NDArray[Any]:
        return weights.astype(FLOAT16)

    def scales(self, largest_sums: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        return bounding_scales(largest_sums() / self.headroom)

    def instructions(self, chip: Chip, itemsize: int) -> Instructions:
        return Instructions(chip.half_product, chip.half_operand, chip.half_operand, 2)

    def zero(self) -> Value:
        return lang.as_half2(lang.as_value(0))

    def side_by_side(self, values: Sequence[Value]) -> list[Value]:
        return [*map(lang.as_half2, lang.pack(values, FLOAT16))]

    def one_by_one(self, values: Sequence[Value], dtype: DType) -> list[Value]:
        pairs = self.side_by_side(values)
        return [lang.in_both_halves(pair, lane) for pair in pairs for lane in range(2)]

    def widened(self, sums: Sequence[Value]) -> list[Value]:
        return [value for pair in sums for value in lang.widened(pair)]


class Dot(Arithmetic):
    """Four bytes at a time."""

    name = "dot"
    terms_in_a_register = 4

    def __init__(self, is_signed: bool = True) -> None:
        self.is_signed = is_signed

    def instructions(self, chip: Chip, itemsize: int) -> Instructions:
        return Instructions(0.25, 0, 0, 1)

    def zero(self) -> Value:
        return lang.as_value(0)

    def side_by_side(self, values: Sequence[Value]) -> list[Value]:
        return lang.pack(values, INT8)

    def one_by_one(self, values: Sequence[Value], dtype: DType) -> list[Value]:
        return lang.pack(values, dtype)

    def multiply_add(self, a: Value, weight: Value, total: Value) -> Value:
        return total + lang.dot_product(a, weight, self.is_signed)


class BytesInFloats(Arithmetic):
    """Without a dot product, floats multiply fastest. They are exact up to 2**24, or 514 terms."""

    name = "bytes"
    terms = 330

    def stored(self, weights: NDArray[Any], dtype: str) -> NDArray[Any]:
        return weights.astype(FLOAT16)  # Which is exact, and cheaper to widen.

    def weight_size(self, itemsize: int) -> int:
        return 2

    def instructions(self, chip: Chip, itemsize: int) -> Instructions:
        return Instructions(1, chip.byte_widening, chip.widening, 2)

    def widened(self, sums: Sequence[Value]) -> list[Value]:
        return [lang.convert(value, lang.INT) for value in sums]


ARITHMETICS = {each.name: each for each in (Arithmetic(), Packed(), Dot(), BytesInFloats())}


def arithmetics_for(job: Job) -> dict[str, Arithmetic]:
    """Those that can run a layer with constant weights, by name."""
    x, weight = job.inputs[:2]
    assert isinstance(weight, Constant)
    found: list[Arithmetic] = [Arithmetic()]
    if job.dtype == "int8":
        has_dot = hardware.DOT_PRODUCT in job.target.device.features
        found = [BytesInFloats(), *[Dot(x.dtype == INT8)] * has_dot]
    elif job.dtype == "fp16" and job.target.multiplies_halves:
        # Rounding an input that is not fp16 yet could overflow.
        found += [Packed((job.target.chip or UNKNOWN).headroom)] * (
            x.stored_type == FLOAT16 and weight.fits_half
        )
    return {arithmetic.name: arithmetic for arithmetic in found}
