"""Typed reads and writes of storage buffers and shared memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from vulkite import sizes
from vulkite.lang.ir import INT, LONG, VOID, Memory, Type, Vector
from vulkite.lang.packing import DType, pack, per_word, splat, unpack
from vulkite.lang.values import (
    Scalar,
    Truth,
    Value,
    apply,
    as_value,
    bitcast,
    emit,
    halves,
    long,
    pure,
    remembered,
    select,
)
from vulkite.sizes import Size

VECTOR_BYTES = 16


@dataclass(frozen=True)
class Array:
    """`size` elements of a storage buffer, beginning `start` bytes in."""

    memory: Memory
    dtype: DType
    size: Size
    start: int = 0
    clamps: bool = True  # Otherwise whoever reads it keeps within it.

    def read(
        self, position: Size, count: int = 1, valid: Truth = True, fill: Scalar = 0
    ) -> list[Value]:
        """Consecutive elements, or `fill` where not `valid`. No position reads out of range.

        Each load is as wide as the position's alignment allows. Equal loads are shared, so
        neighbouring elements cost one load even when they are asked for one at a time.
        """
        if self.dtype.itemsize == 8:
            words = self._as_words().read(2 * position, 2 * count)
            return [select(valid, value, fill) for value in _longs(words)]
        lanes = per_word(self.dtype)
        offset = sizes.terms_of(position).get((), 0)
        span = sizes.alignment(position - offset, VECTOR_BYTES // self.dtype.itemsize)
        if span < lanes:
            places = [sizes.divide(position + i, lanes) for i in range(count)]
            return [
                select(valid, unpack(self._load(word, 1)[0], self.dtype, lane), fill)
                for word, lane in places
            ]
        first = (position - offset) // span + offset // span
        skip = offset % span
        words = [
            word
            for vector in range(math.ceil((skip + count) / span))
            for word in self._load(first + vector, span // lanes)
        ]
        if valid is not True:
            words = [select(valid, word, splat(fill, self.dtype)) for word in words]
        return [unpack(words[i // lanes], self.dtype, i % lanes) for i in range(skip, skip + count)]

    def write(self, position: Size, values: Sequence[Value]) -> None:
        """Store a power of two of whole words, at a position that is a multiple of their size."""
        words = pack(values, self.dtype)
        width = min(len(words), VECTOR_BYTES // 4)
        self.memory.width = max(self.memory.width, width)
        self.memory.written = True
        _store(self.memory, position * self.dtype.itemsize // (4 * width), words, width)

    def _as_words(self) -> "Array":
        return replace(self, dtype=np.dtype(np.int32), size=2 * self.size)

    def _load(self, vector: Size, width: int) -> list[Value]:
        def load() -> list[Value]:
            last = sizes.ceil_div(self.size, width * per_word(self.dtype)) - 1
            index = _address(vector)
            is_inside = sizes.surely_at_most(0, vector) and sizes.surely_at_most(vector, last)
            if self.clamps and not is_inside:
                index = apply("unsigned_min", index, sizes.maximum(last, 0))
            self.memory.width = max(self.memory.width, width)
            index += self.start // (4 * width)
            return _split(pure("load", _words(width), index, detail=self.memory))

        return remembered((self, vector, width), load)


class Shared:
    """A workgroup's scratch memory, accessed `width` words at a time at multiples of that."""

    def __init__(self, words: int, width: int) -> None:
        self.memory = Memory("shared", words, width, written=True)

    def read(self, word: Size, count: int, type: Type = INT) -> list[Value]:
        width = self.memory.width
        loads = (
            emit("load", _words(width), _address(word // width + vector), detail=self.memory)
            for vector in range(count * (2 if type == LONG else 1) // width)
        )
        words = [part for load in loads for part in _split(load)]
        return _longs(words) if type == LONG else [bitcast(part, type) for part in words]

    def write(self, word: Size, values: Sequence[Value]) -> None:
        """Values take the space that they do in registers."""
        words = [w for v in values for w in (halves(v) if v.type == LONG else [bitcast(v, INT)])]
        _store(self.memory, word // self.memory.width, words, self.memory.width)


def _longs(words: list[Value]) -> list[Value]:
    return [long(*pair) for pair in zip(words[::2], words[1::2])]


def _words(width: int) -> str | Vector:
    return INT if width == 1 else Vector(INT, width)


def _split(loaded: Value) -> list[Value]:
    if not isinstance(loaded.type, Vector):
        return [loaded]
    return [pure("extract", INT, loaded, detail=lane) for lane in range(loaded.type.length)]


def _address(index: Size) -> Value:
    return as_value(sizes.cheapest_form(index))


def _store(memory: Memory, first: Size, words: Sequence[Value], width: int) -> None:
    for at in range(0, len(words), width):
        part = words[at : at + width]
        value = part[0] if width == 1 else pure("construct", _words(width), *part)
        emit("store", VOID, _address(first + at // width), value, detail=memory)
