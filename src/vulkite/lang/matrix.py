"""Cooperative matrices: fragments that a whole subgroup holds and multiplies."""

from vulkite import hardware
from vulkite.lang.ir import FLOAT, VOID, MatrixType, current
from vulkite.lang.memory import Shared
from vulkite.lang.values import Value, as_value, emit
from vulkite.sizes import Size


class Fragments:
    """The operations on one shape (M, N, K) of "fp16" or "int8" matrices with 32-bit sums.

    Positions and strides count words. Fragments lie with K contiguous, unless a right one is
    loaded `by_rows`.
    """

    def __init__(self, dtype: str, shape: tuple[int, int, int]) -> None:
        current.get().features.add(hardware.matrix_feature(dtype, shape))
        rows, columns, depth = shape
        factor, total = ("f16", FLOAT) if dtype == "fp16" else ("s8", "s32")
        self.types = {
            "left": MatrixType(factor, rows, depth, "left"),
            "right": MatrixType(factor, depth, columns, "right"),
            "sum": MatrixType(total, rows, columns, "sum"),
        }

    def zeros(self) -> Value:
        return emit("matrix_zeros", self.types["sum"])

    def load(
        self, use: str, shared: Shared, word: Size, stride: int, by_rows: bool = False
    ) -> Value:
        layout = as_value(int(use == "right" and not by_rows))
        place = *self._place(shared, word, stride), layout
        return emit("matrix_load", self.types[use], *place, detail=shared.memory)

    def store(self, total: Value, shared: Shared, word: Size, stride: int) -> None:
        emit("matrix_store", VOID, *self._place(shared, word, stride), total, detail=shared.memory)

    def multiply_add(self, left: Value, right: Value, total: Value) -> Value:
        return emit("matrix_multiply_add", total.type, left, right, total)

    @staticmethod
    def _place(shared: Shared, word: Size, stride: int) -> tuple[Value, Value]:
        return as_value(word // shared.memory.width), as_value(stride // shared.memory.width)
