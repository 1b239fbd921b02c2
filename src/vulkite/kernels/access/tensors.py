"""Tensors as kernels read them: by logical index, whatever lies behind."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vulkite import lang, sizes
from vulkite.graph.node import FLOAT32, DType, Node, compact
from vulkite.kernels.access.weights import fits_half
from vulkite.lang import Scalar, Truth, Value
from vulkite.sizes import Shape, Size

VECTOR = 4  # A stored tensor's innermost axis is padded with zeros to a multiple of this.
Index = Sequence[Size]


def moved(index: Index, axis: int, by: Size) -> list[Size]:
    return [*index[:axis], index[axis] + by, *index[axis + 1 :]]


def memory_order(rank: int, innermost: int | None) -> list[int]:
    """The axes from outermost to innermost."""
    return sorted(range(rank), key=lambda axis: axis == innermost)


def broadcast_index(index: Index, shape: Shape) -> list[Size]:
    return [0 if size == 1 else at for at, size in zip(index[len(index) - len(shape) :], shape)]


def lane_exists(start: Size, lane: int, extent: Size, count: int) -> Truth:
    """Whether a lane of an aligned run of `count`, which begins inside `extent`, is inside too."""
    return lane < sizes.alignment(extent, count) or lang.within(start + lane, extent)


class Tensor(ABC):
    """No index reads out of range, though one outside the shape gives an arbitrary value."""

    shape: Shape
    dtype: DType
    placeholders: frozenset["Placeholder"] = frozenset()  # Those that it is computed from.
    stored_type: DType | None = None  # Of the words that it takes its values from unchanged.
    computed: frozenset[Node] = frozenset()  # The nodes that reading it works out.

    @property
    def itemsize(self) -> int:
        """Of what is loaded for each value, as far as that is known."""
        return (self.stored_type or self.dtype).itemsize

    @abstractmethod
    def at(self, index: Index) -> Value: ...

    def run(
        self, index: Index, axis: int, count: int, valid: Truth = True, fill: Scalar = 0
    ) -> list[Value]:
        """`count` neighbours along `axis`, or `fill` where not `valid`.

        The run is aligned, and lies within the axis padded to `VECTOR`. Padding reads as zero.
        """
        values = []
        for lane in range(count):
            exists = lane_exists(index[axis], lane, self.shape[axis], count)
            zero = lang.constant(0, lang.register_type(self.dtype))
            value = zero if exists is False else self.at(moved(index, axis, lane))
            values.append(lang.select(valid, lang.select(exists, value, zero), fill))
        return values

    def run_inside(self, index: Index, axis: int, count: int) -> list[Value]:
        """A `run` that the caller knows to lie inside, so that its address need not be clamped."""
        is_padded = sizes.alignment(self.shape[axis], VECTOR) < VECTOR
        return (self if is_padded else self.unclamped).run(index, axis, count)

    def run_of_pixel(self, index: Index, count: int, fill: Scalar = 0) -> list[Value]:
        """Channels of an image that is not empty, or `fill` for a pixel in its padding.

        Each row and column is clamped once, which is less work than clamping each address.
        """
        image, channel, *pixel = index
        inside = lang.all_of(*map(lang.within, pixel, self.shape[2:]))
        source = [image, channel, *map(lang.clamped_index, pixel, self.shape[2:])]
        return lang.masked(self.run_inside(source, 1, count), inside, fill, self.stored_type)

    @cached_property
    def unclamped(self) -> "Tensor":
        """The same, for indices that lie inside."""
        return self

    def given(self, placeholder: "Placeholder", source: "Tensor") -> "Tensor":
        """This tensor, reading `source` wherever it would read `placeholder`."""
        return self


class Placeholder(Tensor):
    """Stands for values that only a kernel has: its own result, or that of its producer.

    Whatever is computed from one can be read once it is `given` a source.
    """

    def __init__(self, node: Node, stored_type: DType | None = None) -> None:
        self.shape = node.shape
        self.dtype = node.dtype
        self.stored_type = stored_type
        self.placeholders = frozenset([self])

    def at(self, index: Index) -> Value:
        raise TypeError("a placeholder has no values: read the tensor that `given` returns")

    def given(self, placeholder: "Placeholder", source: Tensor) -> Tensor:
        return source if placeholder is self else self


@dataclass(unsafe_hash=True)
class Uniform(Tensor):
    """One value at every index. Equal ones share what is computed from them."""

    shape: Shape
    dtype: DType
    value: Value

    def at(self, index: Index) -> Value:
        return self.value


class Stored(Tensor):
    """A tensor in a buffer, with `axis` innermost and padded. With no `axis` it is row-major.

    It may be the part of a tensor of shape `whole` that begins at the index `origin`.
    """

    def __init__(
        self,
        memory: lang.Memory,
        shape: Shape,
        dtype: DType,
        axis: int | None,
        whole: Shape = (),
        origin: Index = (),
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self.stored_type = dtype
        self.axis = axis
        self._order = memory_order(len(shape), axis)
        whole = whole or shape
        self._extents = [
            sizes.round_up(whole[each], VECTOR) if each == axis else whole[each]
            for each in self._order
        ]
        self._start: Size = 0
        self._start = self.position(origin) if origin else 0
        self.array = lang.Array(memory, dtype, sizes.product(self._extents))

    def longest_run(self, limit: int) -> int:
        """The longest run, up to `limit`, at whose multiples every row begins and ends."""
        assert self.axis is not None
        for size in (sizes.round_up(self.shape[self.axis], VECTOR), self._extents[-1], self._start):
            limit = sizes.alignment(size, limit)
        return limit

    @property
    def nbytes(self) -> Size:
        count = self.array.size if self.shape else VECTOR  # A scalar is written as a vector.
        return sizes.round_up(count * self.dtype.itemsize, lang.VECTOR_BYTES)

    def position(self, index: Index) -> Size:
        return self._start + sizes.ravel([index[each] for each in self._order], self._extents)

    def at(self, index: Index) -> Value:
        return self.array.read(self.position(index))[0]

    def run(
        self, index: Index, axis: int, count: int, valid: Truth = True, fill: Scalar = 0
    ) -> list[Value]:
        if axis != self.axis:
            return super().run(index, axis, count, valid, fill)
        return self.array.read(self.position(index), count, valid, fill)

    def run_inside(self, index: Index, axis: int, count: int) -> list[Value]:
        return (self.unclamped if axis == self.axis else self).run(index, axis, count)

    @cached_property
    def unclamped(self) -> Tensor:
        same = copy(self)
        same.array = replace(self.array, clamps=False)
        return same


class Constants:
    """All of one step's weights, which share a binding."""

    def __init__(self) -> None:
        self.memory = lang.Memory("weights")
        self._pieces: list[NDArray[np.uint8]] = []

    @property
    def nbytes(self) -> int:
        return sum(map(len, self._pieces))

    def add(self, data: NDArray[Any]) -> lang.Array:
        array = lang.Array(self.memory, data.dtype, data.size, self.nbytes)
        padding = np.zeros(-data.nbytes % lang.VECTOR_BYTES, np.uint8)
        self._pieces += [np.ascontiguousarray(data).reshape(-1).view(np.uint8), padding]
        return array

    def packed(self) -> NDArray[np.uint8]:
        return np.concatenate(self._pieces)


class Constant(Tensor):
    """Known when compiling. A kernel may pack `data` in an order of its own instead."""

    def __init__(self, node: Node, constants: Constants) -> None:
        self.shape = node.shape
        self.dtype = node.dtype
        self.data = node.data
        self._constants = constants

    @cached_property
    def fits_half(self) -> bool:
        """Whether these are floats, and all finite in fp16."""
        return self.data.dtype.kind == "f" and fits_half(self.data)

    @cached_property
    def _distinct(self) -> NDArray[Any]:
        data = compact(self.data)
        return data.astype(FLOAT32, copy=False) if data.dtype.kind == "f" else data

    @cached_property
    def _array(self) -> lang.Array:
        return self._constants.add(self._distinct)

    def at(self, index: Index) -> Value:
        data = self._distinct
        type = lang.register_type(self.dtype)
        position = sizes.ravel(broadcast_index(index, data.shape), data.shape)
        if data.size > 1 and data.dtype != object:
            return self._array.read(position)[0]
        items = data.reshape(-1).tolist()
        value = lang.as_value(items[0] if items else 0, type)
        for number, item in enumerate(items[1:], 1):
            value = lang.select(lang.within(position - number, 1), item, value)
        return value
