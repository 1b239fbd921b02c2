"""Cooperative matrices: fragments that a whole subgroup holds and multiplies."""

from collections.abc import Sequence

import numpy as np

from vulkite import hardware
from vulkite.lang.ir import FLOAT, VOID, MatrixType, current
from vulkite.lang.memory import Shared
from vulkite.lang.packing import DType, pack, per_word
from vulkite.lang.values import Value, as_value, emit, pure
from vulkite.sizes import Size

_ELEMENTS = {"f16": "float16", FLOAT: "float32"}  # Layouts are known for fp16 alone.


class Fragments:
    """The operations on one shape (M, N, K) of "fp16" or "int8" matrices with 32-bit sums.

    Positions and strides count words. Fragments lie with K contiguous, unless a right one is
    loaded `by_rows`.
    """

    def __init__(self, dtype: str, shape: tuple[int, int, int]) -> None:
        self.dtype = dtype
        self.shape = shape
        rows, columns, depth = shape
        factor, total = ("f16", FLOAT) if dtype == "fp16" else ("s8", "s32")
        self.types = {
            "left": MatrixType(factor, rows, depth, "left"),
            "right": MatrixType(factor, depth, columns, "right"),
            "sum": MatrixType(total, rows, columns, "sum"),
        }

    def zeros(self) -> Value:
        return self._emit("matrix_zeros", "sum")

    def element_type(self, use: str) -> DType:
        return np.dtype(_ELEMENTS[self.types[use].element])

    def of_elements(self, use: str, values: Sequence[Value]) -> Value:
        """A fragment from each lane's own elements, whose places the driver chooses."""
        self._need_layouts()
        dtype = self.element_type(use)
        return self._emit("matrix_of_words", use, *pack(values, dtype), detail=per_word(dtype))

    def elements(self, total: Value, lanes: int) -> list[Value]:
        """This lane's own sums."""
        self._need_layouts()
        rows, columns, _ = self.shape
        return [pure("extract", FLOAT, total, detail=at) for at in range(rows * columns // lanes)]

    def _need_layouts(self) -> None:
        trace = current.get()
        name = hardware.matrix_feature(self.dtype, self.shape)
        trace.features.update(feature for feature in trace.available if feature.startswith(name))

    def _emit(self, op: str, use: str, *args: Value, detail: object = None) -> Value:
        current.get().features.add(hardware.matrix_feature(self.dtype, self.shape))
        return emit(op, self.types[use], *args, detail=detail)

    def load(
        self, use: str, shared: Shared, word: Size, stride: int, by_rows: bool = False
    ) -> Value:
        layout = as_value(int(use == "right" and not by_rows))
        place = *self._place(shared, word, stride), layout
        return self._emit("matrix_load", use, *place, detail=shared.memory)

    def store(self, total: Value, shared: Shared, word: Size, stride: int) -> None:
        emit("matrix_store", VOID, *self._place(shared, word, stride), total, detail=shared.memory)

    def multiply_add(self, left: Value, right: Value, total: Value) -> Value:
        return emit("matrix_multiply_add", total.type, left, right, total)

    @staticmethod
    def _place(shared: Shared, word: Size, stride: int) -> tuple[Value, Value]:
        return as_value(word // shared.memory.width), as_value(stride // shared.memory.width)
