"""Layers as matrix products: `out[b, m, n] = Σ left[b, m, k] * right[b, n, k]`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vulkite import lang, sizes
from vulkite.graph import ops
from vulkite.graph.node import FLOAT16, FLOAT32, INT8, DType, is_uniform
from vulkite.graph.ops import Window
from vulkite.graph.passes.convolution import is_pointwise
from vulkite.kernels.access.tensors import VECTOR, Constant, Tensor, broadcast_index
from vulkite.kernels.access.weights import stored_weights
from vulkite.kernels.common.job import Job
from vulkite.lang import Truth, Value
from vulkite.sizes import Size

FACTOR_TYPES: dict[str, DType] = {"fp32": FLOAT32, "fp16": FLOAT16, "int8": INT8}

# From a batch, a row or column, a position along K and a count, to that many values along K.
# Positions past the end of K add nothing to a sum; rows and columns past theirs are arbitrary.
Loader = Callable[[Size, Size, Size, int], list[Value]]
# Takes a batch, a row, a column, the accumulators of a run of columns, and whether the row exists.
Store = Callable[[Size, Size, Size, Sequence[Value], Truth], None]


class Source(NamedTuple):
    start: list[Size]  # Moved inside, if it lies in the padding.
    is_inside: Truth = True


class Problem(ABC):
    name: str
    batches: Size
    rows: Size
    columns: Size
    depth: Size  # A multiple of `VECTOR`.
    contiguous: Size  # K lies in memory in runs of this length.
    segment: Size  # The part of K that belongs to each tap of the `windows`.
    windows: tuple[Window, ...] = (Window(), Window())
    depth_axis = -1  # Of `x`.
    pads_with_a_number = False  # Other than zero, as for a zero point.

    def __init__(self, job: Job) -> None:
        self.job = job
        self.target = job.target
        self.dtype = job.dtype
        self.x, self.weight = job.inputs[:2]
        self.factor_type = FACTOR_TYPES[job.dtype]
        self.sum_type = lang.register_type(job.node.dtype)
        self.is_normed = isinstance(job.node.op, ops.NormedMatmul)

    def left(self, batch: Size, row: Size, k: Size, count: int) -> list[Value]:
        return self._in_runs(self._left, batch, row, k, count)

    def right(self, chunk: int | None = None, interleave: int = 1) -> Loader:
        """Constant weights are packed as [batch][K / chunk][interleave][N / interleave][chunk].

        So threads that own `interleave` columns each read adjacent chunks at the same time.
        """
        if not isinstance(self.weight, Constant):
            return lambda *place: self._in_runs(self._right, *place)
        data = self.constant_matrix()
        batches, columns, depth = data.shape
        chunk = chunk or -depth % (lang.VECTOR_BYTES // data.itemsize) + depth
        data = np.pad(data, [(0, 0), (0, -columns % interleave), (0, -depth % chunk)])
        data = data.reshape(batches, -1, interleave, data.shape[2] // chunk, chunk)
        data = data.transpose(0, 3, 2, 1, 4)
        packed = self.job.constants.add(data)

        def load(batch: Size, column: Size, k: Size, count: int) -> list[Value]:
            batch = self.weights_batch(batch)
            tile, within_tile = sizes.divide(column, interleave)
            block, within_block = sizes.divide(k, chunk) if data.shape[1] > 1 else (0, k)
            position = sizes.ravel([batch, block, within_tile, tile, within_block], data.shape)
            values = packed.read(position, count, lang.within(k // count, -(-depth // count)))
            return [lang.convert(value, self.sum_type) for value in values]

        return load

    def constant_matrix(self) -> NDArray[Any]:
        """The weights as [batches, columns, depth], in the type that they are stored in."""
        assert isinstance(self.weight, Constant)
        return self.as_matrix(stored_weights(self.weight.data, self.dtype))

    def weights_batch(self, batch: Size) -> Size:
        return batch

    def is_padding(self, k: Size) -> bool:
        """Whether the weights at this position of K are known to be zeros."""
        return False

    def _in_runs(
        self, load: Callable[..., list[Value]], batch: Size, line: Size, k: Size, count: int
    ) -> list[Value]:
        run = sizes.alignment(self.contiguous, count)
        values = []
        for start in range(0, count, run):
            valid = lang.within((k + start) // run, self.depth // run)
            values += load(batch, line, k + start, run, valid)
        return values

    @abstractmethod
    def source(self, batch: Size, row: Size, ky: Size, kx: Size) -> Source:
        """Where in `x` a row's segment for this tap begins."""

    @abstractmethod
    def _left(self, batch: Size, row: Size, k: Size, count: int, valid: Truth) -> list[Value]: ...

    @abstractmethod
    def _right(
        self, batch: Size, column: Size, k: Size, count: int, valid: Truth
    ) -> list[Value]: ...

    @abstractmethod
    def as_matrix(self, weights: NDArray[Any]) -> NDArray[Any]: ...

    @abstractmethod
    def _result_index(self, batch: Size, row: Size, column: Size) -> list[Size]: ...

    def write(
        self, batch: Size, row: Size, column: Size, values: Sequence[Value], valid: Truth
    ) -> None:
        """The usual `Store`: through the epilogue, and into the result's buffer."""
        lanes = (
            len(values)
            if self.batches == 1
            else max(sizes.alignment(self.columns, len(values)), VECTOR)
        )
        for start in range(0, len(values), lanes):
            in_batch = self.batches == 1 or lang.within(column + start, self.columns)
            index = self._result_index(batch, row, column + start)
            self.job.out.write(index, values[start : start + lanes], lang.all_of(valid, in_batch))

    def prefetch(self, batch: Size, row: Size, column: Size, count: int) -> None:
        if self.target.prefetches_epilogue:
            self.job.out.prefetch(self._result_index(batch, row, column), count)


class Convolution(Problem):
    """A batch is a group, a row is an output pixel, and K runs over taps and then channels."""

    name = "conv2d"
    depth_axis = 1

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        images, _, *area = job.node.shape
        self.pixels = images, *area
        self.windows = self.down, self.across = ops.Conv.of(job.node).windows
        self.batches, self.rows = ops.Conv.of(job.node).groups, sizes.product(self.pixels)
        self.columns = self.weight.shape[0] // self.batches
        self.segment = sizes.round_up(self.weight.shape[1], VECTOR)
        self.depth = self.down.size * self.across.size * self.segment
        self.pads_with_a_number = not is_uniform(job.node.inputs[2], 0)
        # Merged groups may run past the last channel.
        self.overhangs = self.batches > 1 and self.x.shape[1] != self.batches * self.segment
        self.contiguous = VECTOR if self.overhangs else self.segment

    def _tap(self, k: Size) -> list[Size]:
        return sizes.unravel(k, [self.down.size, self.across.size, self.segment])

    def _left(self, batch: Size, row: Size, k: Size, count: int, valid: Truth) -> list[Value]:
        image, y, x = sizes.unravel(row, self.pixels)
        ky, kx, channel = self._tap(k)
        y, x = self.down.source(y, ky), self.across.source(x, kx)
        inside = lang.all_of(
            valid, lang.within(y, self.x.shape[2]), lang.within(x, self.x.shape[3])
        )
        return self._channels(batch, [image, channel, y, x], count, inside)

    def source(self, batch: Size, row: Size, ky: Size, kx: Size) -> Source:
        image, _, *pixel = self._result_index(batch, row, 0)
        return self._source(image, batch, [*map(Window.source, self.windows, pixel, (ky, kx))])

    def _source(self, image: Size, group: Size, pixel: list[Size]) -> Source:
        area = self.x.shape[2:]
        inside = map(lang.within, pixel, area)
        return Source(
            [image, group * self.segment, *map(lang.clamped_index, pixel, area)],
            lang.all_of(*inside),
        )

    def _channels(self, group: Size, index: list[Size], count: int, valid: Truth) -> list[Value]:
        index[1] += group * self.segment
        if self.overhangs:
            valid = lang.all_of(valid, lang.within(index[1], self.x.shape[1]))
        return self.x.run(index, 1, count, valid, self.job.inputs[2].at(()))

    def is_padding(self, k: Size) -> bool:
        return lang.within(self._tap(k)[2], self.weight.shape[1]) is False

    def _right(self, batch: Size, column: Size, k: Size, count: int, valid: Truth) -> list[Value]:
        ky, kx, channel = self._tap(k)
        output = self.weights_batch(batch) * self.columns + column
        return self.weight.run([output, channel, ky, kx], 1, count, valid)

    def as_matrix(self, weights: NDArray[Any]) -> NDArray[Any]:
        weights = weights.transpose(0, 2, 3, 1)
        weights = np.pad(weights, [(0, 0)] * 3 + [(0, -weights.shape[3] % VECTOR)])
        return weights.reshape(ops.Conv.of(self.job.node).groups, -1, weights[0].size)

    def _result_index(self, batch: Size, row: Size, column: Size) -> list[Size]:
        image, y, x = sizes.unravel(row, self.pixels)
        return [image, batch * self.columns + column, y, x]


class Pointwise(Convolution):
    """A 1x1 convolution that neither strides nor pads: a row of the matrix is an input pixel."""

    name = "pointwise_conv2d"

    def _left(self, batch: Size, row: Size, k: Size, count: int, valid: Truth) -> list[Value]:
        image, y, x = sizes.unravel(row, self.pixels)
        return self._channels(batch, [image, k, y, x], count, valid)

    def source(self, batch: Size, row: Size, ky: Size, kx: Size) -> Source:
        image, y, x = sizes.unravel(row, self.pixels)
        return Source([image, batch * self.segment, y, x])


class TiledConvolution(Convolution):
    """Its rows come in tiles of pixels, which share the work of finding their sources."""

    def __init__(self, job: Job, tile: tuple[int, int]) -> None:
        super().__init__(job)
        images, *area = self.pixels
        self.tile = tile  # Height and width.
        self.grid = images, *map(sizes.ceil_div, area, tile), *tile
        self.rows = sizes.product(self.grid)

    def _result_index(self, batch: Size, row: Size, column: Size) -> list[Size]:
        image, top, left, dy, dx = sizes.unravel(row, self.grid)
        y, x = top * self.tile[0] + dy, left * self.tile[1] + dx
        return [image, batch * self.columns + column, y, x]

    def write(
        self, batch: Size, row: Size, column: Size, values: Sequence[Value], valid: Truth
    ) -> None:
        pixel = self._result_index(batch, row, column)[2:]
        exists = lang.all_of(valid, *map(lang.within, pixel, self.pixels[1:]))
        super().write(batch, row, column, values, exists)


class Matmul(Problem):
    """When all batches share one right operand, they are rows of a single product."""

    name = "matmul"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        *leading, self.columns = job.node.shape
        batched = len(leading) - 1 if any(size != 1 for size in self.weight.shape[:-2]) else 0
        self.batch_shape = leading[:batched]
        self.row_shape = leading[batched:]
        self.batches = sizes.product(self.batch_shape)
        self.rows = sizes.product(self.row_shape)
        self.depth = self.contiguous = self.segment = sizes.round_up(self.x.shape[-1], VECTOR)

    def _place(self, batch: Size, row: Size) -> list[Size]:
        return sizes.unravel(batch, self.batch_shape) + sizes.unravel(row, self.row_shape)

    def source(self, batch: Size, row: Size, ky: Size, kx: Size) -> Source:
        return Source(broadcast_index([*self._place(batch, row), 0], self.x.shape))

    def _left(self, batch: Size, row: Size, k: Size, count: int, valid: Truth) -> list[Value]:
        return _run(self.x, [*self._place(batch, row), k], -1, count, valid)

    def _right(self, batch: Size, column: Size, k: Size, count: int, valid: Truth) -> list[Value]:
        return _run(self.weight, [*self._place(batch, 0)[:-1], k, column], -2, count, valid)

    def weights_batch(self, batch: Size) -> Size:
        own = self.weight.shape[:-2]
        return sizes.ravel(broadcast_index(self._place(batch, 0)[:-1], own), own)

    def as_matrix(self, weights: NDArray[Any]) -> NDArray[Any]:
        return weights.reshape(-1, *weights.shape[-2:]).transpose(0, 2, 1)

    def _result_index(self, batch: Size, row: Size, column: Size) -> list[Size]:
        return [*self._place(batch, row), column]


def _run(x: Tensor, index: list[Size], axis: int, count: int, valid: Truth) -> list[Value]:
    return x.run(broadcast_index(index, x.shape), len(x.shape) + axis, count, valid)


def problem_of(job: Job) -> Problem:
    if isinstance(job.node.op, ops.Matmul):
        return Matmul(job)
    return Pointwise(job) if is_pointwise(job.node) else Convolution(job)
