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
from vulkite.targets import Target
from vulkite.targets.chips import Chip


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
        return 1.6 * self.terms  # In fp16, a 7x7 window.

    def blocks(self, steps: int, chunk: int) -> tuple[int, int]:
        """How many partial sums `steps` of `chunk` terms take, and the steps in a whole one."""
        length = math.ceil(steps / max(round(steps * chunk / self.terms), 1))
        return math.ceil(steps / length), length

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
        return self.spread(self.side_by_side(values))

    def spread(self, operands: Sequence[Value]) -> list[Value]:
        """Each number of these operands, as an operand for all of a register's sums."""
        return list(operands)

    def multiply_add(self, a: Value, weight: Value, total: Value) -> Value:
        return lang.multiply_add(a, weight, total)

    def widened(self, sums: Sequence[Value]) -> list[Value]:
        return list(sums)


class Packed(Arithmetic):
    """In fp16, two at a time. Scaled weights keep a partial sum below the largest input."""

    name = "fp16"
    sums_in_a_register = 2

    def __init__(self, terms: int, headroom: int) -> None:
        self.terms = terms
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

    def spread(self, operands: Sequence[Value]) -> list[Value]:
        return [lang.in_both_halves(pair, lane) for pair in operands for lane in range(2)]

    def widened(self, sums: Sequence[Value]) -> list[Value]:
        return [value for pair in sums for value in lang.widened(pair)]


class Dot(Arithmetic):
    """Four bytes at a time."""

    name = "dot"
    terms_in_a_register = 4

    def __init__(self, is_signed: bool) -> None:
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
    terms = 320

    def __init__(self, chip: Chip) -> None:
        # fp16 holds a byte exactly, and may save more in widening than it costs in loads.
        self.as_halves = chip.byte_widening - chip.widening > chip.load / lang.VECTOR_BYTES

    def stored(self, weights: NDArray[Any], dtype: str) -> NDArray[Any]:
        return weights.astype(FLOAT16) if self.as_halves else weights

    def weight_size(self, itemsize: int) -> int:
        return 2 if self.as_halves else 1

    def instructions(self, chip: Chip, itemsize: int) -> Instructions:
        weight = chip.widening if self.as_halves else chip.byte_widening
        return Instructions(1, chip.byte_widening, weight, 2)

    def widened(self, sums: Sequence[Value]) -> list[Value]:
        return [lang.convert(value, lang.INT) for value in sums]


def arithmetic_named(name: str, target: Target, is_signed: bool = True) -> Arithmetic:
    chip = target.counted
    floats = Arithmetic(), Packed(target.partial_terms, chip.headroom)
    return next(x for x in (*floats, Dot(is_signed), BytesInFloats(chip)) if x.name == name)


def arithmetics_for(job: Job) -> list[str]:
    """The names of those that can run a layer with constant weights."""
    x, weight = job.inputs[:2]
    assert isinstance(weight, Constant)
    if job.dtype == "int8":
        return ["bytes", "dot"][: 1 + (hardware.DOT_PRODUCT in job.target.device.features)]
    # Rounding an input that is not fp16 yet could overflow.
    has_halves = job.dtype == "fp16" and x.stored_type == FLOAT16 and weight.fits_half
    return ["fp32", "fp16"][: 1 + (has_halves and job.target.multiplies_halves)]
