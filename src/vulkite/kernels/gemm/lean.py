"""The core for small GPUs, whose time follows the instructions that they execute.

A thread keeps a tile of sums, and loops over the taps outside and their channels inside. So the
inner loop only loads, multiplies and steps: a tap in the padding reads some pixel that exists, and
its partial sums are dropped afterwards.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from vulkite import lang, sizes
from vulkite.graph.node import INT8, INT32, is_numeric
from vulkite.graph.windows import always_has_pixels
from vulkite.kernels.access.tensors import VECTOR, Constant, moved
from vulkite.kernels.common.arithmetic import Arithmetic, arithmetic_named
from vulkite.kernels.gemm.problems import Convolution, Problem, Source, Store, TiledConvolution
from vulkite.kernels.gemm.tiles import ThreadTiles, Tile
from vulkite.lang import RegisterTile, Value
from vulkite.sizes import Size

_LONG_EPILOGUE = 16  # With this many ops, a loop takes the rows, or a compiler would spill.


@dataclass(frozen=True)
class Config(ThreadTiles):
    """Its `core` is that of the portable configuration for the same operands."""

    arithmetic: str
    chunk: int  # Channels that a thread takes in one step.
    # Padding is masked out of each tap's "sums", or out of the "loads". That suits few channels,
    # since a partial sum then takes a whole row of taps.
    masks: str


def suits(problem: Problem) -> bool:
    if isinstance(problem, Convolution) and (
        problem.overhangs or not always_has_pixels(problem.job.node)
    ):
        return False
    return (
        isinstance(problem.weight, Constant)
        and is_numeric(problem.job.node.inputs[1])
        and problem.weight.data.size > 0
    )


def pixel_tile(rows: int, area: Sequence[int]) -> tuple[int, int]:
    """The height and width of `rows` pixels that cover this area with least to spare."""
    tiles = [(height, rows // height) for height in range(1, rows + 1) if rows % height == 0]
    return min(tiles, key=lambda tile: math.prod(-(-n // k) for n, k in zip(area, tile)))


def tiled(problem: Problem, config: Config) -> Problem:
    """The problem, with its rows in the order that this configuration takes them."""
    if type(problem) is not Convolution:
        return problem
    area = [*map(problem.job.estimate, problem.pixels[1:])]
    return TiledConvolution(problem.job, pixel_tile(config.tile[1], area))


class _State(NamedTuple):
    sums: RegisterTile
    weights: Value  # The number of the next vector of them.


def run(problem: Problem, config: Config, tile: Tile, store: Store) -> None:
    columns, rows = config.tile
    across, down = config.threads
    thread_row, slice, thread_column = sizes.unravel(tile.thread, [down, config.split, across])
    place = slice, thread_row * rows, thread_column * columns
    first_row = tile.row + place[1]
    is_needed = config.split > 1 or lang.within(first_row, problem.rows)
    # Threads past an edge repeat the last rows or columns, so their loads need no checks.
    together = sizes.alignment(problem.rows, rows)
    if together < rows and config.split == 1 and sizes.surely_at_most(rows, problem.rows):
        first_row = sizes.minimum(first_row, problem.rows - rows)  # Rows then share an address.
        place, together = (slice, first_row - tile.row, place[2]), 1
    last_run = problem.rows // together - 1
    safe_rows = [
        sizes.minimum((first_row + i) // together, last_run) * together + i % together
        for i in range(rows)
    ]
    last_tile = sizes.ceil_div(problem.columns, columns) - 1
    column_tile = sizes.minimum((tile.column + place[2]) // columns, last_tile)
    shared = lang.Shared(config.partials.words, width=4)
    with lang.when(is_needed):
        sums = Thread(problem, config, tile.batch, safe_rows, column_tile, slice).sums()
        if config.split > 1 or len(problem.job.out.final.computed) < _LONG_EPILOGUE:
            config.finish(problem, tile, place, shared, sums, store)
            return

        def finish_row(i: Size, rest: RegisterTile) -> RegisterTile:
            exists = lang.within(first_row + i, problem.rows)
            store(tile.batch, first_row + i, tile.column + place[2], rest[0], exists)
            return rest.rolled(1)

        lang.fold(rows, sums, finish_row)


class Thread:
    """The loops of a thread that owns these rows and columns, and one slice of each segment."""

    def __init__(
        self,
        problem: Problem,
        config: Config,
        batch: Size,
        rows: list[Size],
        column_tile: Size,
        slice: Size,
    ) -> None:
        self.problem, self.config, self.batch, self.rows = problem, config, batch, rows
        self.arithmetic = arithmetic_named(
            config.arithmetic, problem.target, problem.x.dtype == INT8
        )
        self.weights = _Weights(problem, config, self.arithmetic, batch, slice, column_tile)
        self.first_step = slice * self.weights.steps
        self.kernel_rows, self.kernel_columns = (window.size for window in problem.windows)
        self.fill = problem.job.inputs[2].at(()) if isinstance(problem, Convolution) else 0

    def sums(self) -> RegisterTile:
        zero = lang.constant(0, self.problem.sum_type)
        start = _State(RegisterTile.full(*self.config.tile[::-1], zero), self.weights.first)
        final = lang.fold(self.kernel_rows, start, self._add_kernel_row)
        if scales := self.weights.scales():
            return final.sums.map(lang.scaled, scales)
        return final.sums

    def _add_kernel_row(self, ky: Size, state: _State) -> _State:
        if self.config.masks == "sums":
            return lang.fold(self.kernel_columns, state, partial(self._add_tap, ky))

        def add_masked_tap(kx: Size, state: _State) -> _State:
            step = partial(self._step, self._sources(ky, kx), self.first_step)
            return lang.fold(self.weights.steps, state, step)

        if self.arithmetic.terms == math.inf:
            return lang.fold(self.kernel_columns, state, add_masked_tap)
        part = lang.fold(self.kernel_columns, self._fresh(state), add_masked_tap)
        return _State(state.sums.plus(self._widened(part.sums)), part.weights)

    def _add_tap(self, ky: Size, kx: Size, state: _State) -> _State:
        sources = self._sources(ky, kx)
        steps = self.weights.steps
        blocks, length = self.arithmetic.blocks(steps, self.config.chunk)
        is_padded = any(source.is_inside is not True for source in sources)
        if self.arithmetic.terms == math.inf and not is_padded:
            return lang.fold(steps, state, partial(self._step, sources, self.first_step))

        def add_block(block: Size, state: _State) -> _State:
            step = partial(self._step, sources, self.first_step + block * length)
            count = sizes.minimum(steps - block * length, length)
            part = lang.fold(count, self._fresh(state), step)
            kept = RegisterTile(
                [lang.select(source.is_inside, value, self.arithmetic.zero()) for value in row]
                for source, row in zip(sources, part.sums)
            )
            return _State(state.sums.plus(self._widened(kept)), part.weights)

        state = lang.fold(blocks, state, add_block)
        if not (is_padded and self.problem.pads_with_a_number):
            return state
        padding = [self.fill * total for total in self.weights.totals(ky, kx)]
        missing = RegisterTile(
            [lang.select(source.is_inside, 0, value) for value in padding] for source in sources
        )
        return state._replace(sums=state.sums.plus(missing))

    def _step(self, sources: list[Source], first: Size, number: Size, state: _State) -> _State:
        arithmetic, x, chunk = self.arithmetic, self.problem.x, self.config.chunk
        axis, channel = self.problem.depth_axis % len(x.shape), (first + number) * chunk

        def operands(source: Source) -> list[Value]:
            values = x.run_inside(moved(source.start, axis, channel), axis, chunk)
            if self.config.masks == "loads":
                values = lang.masked(values, source.is_inside, self.fill, x.stored_type)
            return arithmetic.one_by_one(values, x.dtype)

        lefts, sums = RegisterTile(map(operands, sources)), state.sums
        rights = self.weights.load(state.weights)
        for k, left, right in zip(
            range(0, chunk, arithmetic.terms_in_a_register), lefts.columns(), rights
        ):
            if not self.problem.is_padding(channel + k):
                sums = sums.plus_outer_product(left, right, arithmetic.multiply_add)
        return _State(sums, state.weights + self.weights.stride)

    def _sources(self, ky: Size, kx: Size) -> list[Source]:
        return [self.problem.source(self.batch, row, ky, kx) for row in self.rows]

    def _fresh(self, state: _State) -> _State:
        columns, rows = self.config.tile
        registers = columns // self.arithmetic.sums_in_a_register
        return state._replace(sums=RegisterTile.full(rows, registers, self.arithmetic.zero()))

    def _widened(self, sums: RegisterTile) -> RegisterTile:
        return RegisterTile(map(self.arithmetic.widened, sums))


class _Weights:
    """Packed in the order in which a thread reads them, with its neighbours' vectors between."""

    def __init__(
        self,
        problem: Problem,
        config: Config,
        arithmetic: Arithmetic,
        batch: Size,
        slice: Size,
        column_tile: Size,
    ) -> None:
        assert isinstance(problem.weight, Constant)
        self.problem, self.arithmetic, self.columns = problem, arithmetic, config.tile[0]
        self.steps = sizes.evaluate(problem.segment) // config.chunk // config.split
        self.owner = problem.weights_batch(batch), slice, column_tile
        data = problem.as_matrix(problem.weight.data)
        data = np.pad(
            data, [(0, 0), (0, -data.shape[1] % self.columns), (0, -data.shape[2] % VECTOR)]
        )
        batches, tiles = len(data), data.shape[1] // self.columns
        taps = (window.size for window in problem.windows)
        data = data.reshape(batches, tiles, self.columns, *taps, config.split, -1)
        # [batch][slice][tile][column][ky][kx][channel]
        self.data = data = data.transpose(0, 5, 1, 2, 3, 4, 6)
        self._scales = arithmetic.scales(partial(self._largest_sums, config))
        if self._scales is not None:
            data = data / self._scales[..., None, None, None]
        data = arithmetic.stored(data, problem.dtype)
        together = arithmetic.terms_in_a_register
        data = data.reshape(*data.shape[:4], -1, config.chunk // together, together)
        # [batch][slice][step][tile][channel][column][channel]
        data = data.transpose(0, 1, 4, 2, 5, 3, 6)
        self.lanes = lang.VECTOR_BYTES // data.itemsize
        data = data.reshape(*data.shape[:4], -1, self.lanes).swapaxes(3, 4)
        self.array = replace(problem.job.constants.add(data), clamps=False)
        self.vectors, self.tiles = data.shape[3], tiles
        self.stride = self.vectors * tiles
        self.first = lang.as_value(
            sizes.ravel([*self.owner[:2], 0, 0, column_tile], data.shape[:5])
        )

    def _largest_sums(self, config: Config) -> np.ndarray:
        magnitudes = np.abs(self.data, dtype=np.float32)
        if config.masks == "loads":
            return np.asarray(magnitudes.sum((5, 6)).max(4))
        _, length = self.arithmetic.blocks(self.steps, config.chunk)
        starts = range(0, self.data.shape[-1], length * config.chunk)
        return np.asarray(np.add.reduceat(magnitudes, starts, -1).max((4, 5, 6)))

    def load(self, vector: Value) -> RegisterTile:
        """One step's, with a row for each of its channels."""
        first = lang.as_index(vector, self.array.size)
        values = [
            value
            for number in range(self.vectors)
            for value in self.array.read((first + number * self.tiles) * self.lanes, self.lanes)
        ]
        length = self.columns * self.arithmetic.terms_in_a_register
        return RegisterTile(
            self.arithmetic.side_by_side(values[at : at + length])
            for at in range(0, len(values), length)
        )

    def scales(self) -> list[Value]:
        """What the sums of this thread's columns must be multiplied by, if anything."""
        return [] if self._scales is None else self._own(self._scales)

    def totals(self, ky: Size, kx: Size) -> list[Value]:
        """The sum of each column's weights for one tap."""
        return self._own(self.data.sum(-1, INT32).transpose(4, 5, 0, 1, 2, 3), ky, kx)

    def _own(self, table: np.ndarray, *index: Size) -> list[Value]:
        position = sizes.ravel([*index, *self.owner, 0], table.shape)
        return self.problem.job.constants.add(table).read(position, self.columns)
