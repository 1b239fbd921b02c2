"""The portable core: a thread keeps a small tile of accumulators, and loads straight from memory.

Threads may split K, and then add their slices through shared memory.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from vulkite import hardware, lang, sizes
from vulkite.graph.node import INT8
from vulkite.kernels.gemm.problems import FACTOR_TYPES, Loader, Problem, Store
from vulkite.kernels.gemm.tiles import ThreadTiles, Tile
from vulkite.lang import RegisterTile, Value
from vulkite.sizes import Size
from vulkite.targets import Target


@dataclass(frozen=True)
class Config(ThreadTiles):
    """Its `core` is "fma" for floats, and "dot" or "integer" for int8."""

    chunk: int  # Positions of K that a thread takes at a time.
    unroll: int  # Chunks whose loads are in flight together.

    def registers(self, itemsize: int, im2col: bool = False) -> int:
        columns, rows = self.tile
        operand_bytes = 4 if self.core == "integer" else itemsize
        loads = (columns + rows) * self.unroll * self.chunk * operand_bytes // 4
        widened_weights = 2 * columns if self.core == "fma" and itemsize < 4 else 0
        addresses = (5 if im2col else 2) * rows  # Each row of im2col keeps its own coordinates.
        others = 10 if self.split > 1 else 6  # The sums of a split stay live for longer.
        return columns * rows + loads + widened_weights + addresses + others


@cache
def configs(target: Target, dtype: str) -> list[Config]:
    return [c for c in _every(target, dtype) if target.allows(c.thread_count, c.shared_bytes)]


def _every(target: Target, dtype: str) -> Iterator[Config]:
    itemsize, cores = FACTOR_TYPES[dtype].itemsize, ["fma"]
    if dtype == "int8":
        cores = ["dot"] * (hardware.DOT_PRODUCT in target.device.features) + ["integer"]
    if target.shares_columns:
        # A CPU runs threads as SIMD lanes. It is fast only where all load from one address, so
        # they share their columns.
        for core, rows in itertools.product(cores, (1, 2, 4)):
            yield Config(core, (16, rows), (1, 8), split=1, chunk=4, unroll=1)
    tiles = (4, 1), (4, 2), (4, 4), (8, 2), (8, 4), (8, 8)
    for core, tile, across, split, count, unroll in itertools.product(
        cores, tiles, (2, 4, 8, 16), (1, 2, 4, 8, 16, 32, 64), (64, 128, 256), (1, 2, 4)
    ):
        chunk = max(target.thread_bytes // itemsize, 4)
        small = target.unrolls_loops and tile[0] * tile[1] * chunk * unroll <= 512
        config = Config(core, tile, (across, count // (across * split)), split, chunk, unroll)
        fits = config.registers(itemsize) <= target.registers and (small or unroll == 1)
        if config.thread_count and (fits or (tile == tiles[0] and unroll == 1)):  # Never none.
            yield config


def run(problem: Problem, config: Config, tile: Tile, store: Store) -> None:
    columns, rows = config.tile
    across, down = config.threads
    chunk = config.chunk
    thread_row, slice, thread_column = sizes.unravel(tile.thread, [down, config.split, across])
    first_row = tile.row + thread_row * rows
    first_column = tile.column + thread_column * columns
    # Threads past an edge repeat the last row or column, so their loads need no checks.
    safe_rows = [sizes.minimum(first_row + i, problem.rows - 1) for i in range(rows)]
    last_tile = sizes.ceil_div(problem.columns, columns) - 1
    safe_column = sizes.minimum(first_column // columns, last_tile) * columns
    right = problem.right(chunk, interleave=columns)

    def multiply_add(a: Value, b: Value, total: Value) -> Value:
        if config.core == "dot":
            return total + lang.dot_product(a, b, problem.x.dtype == INT8)
        return lang.multiply_add(a, b, total)

    def step(trip: Size, accumulators: RegisterTile) -> RegisterTile:
        starts = [
            ((trip * config.unroll + i) * config.split + slice) * chunk
            for i in range(config.unroll)
        ]

        def values(load: Loader, line: Size) -> list[Value]:
            return [value for k in starts for value in load(tile.batch, line, k, chunk)]

        lefts = [values(problem.left, row) for row in safe_rows]
        rights = [values(right, safe_column + j) for j in range(columns)]
        if config.core == "dot":
            lefts = [lang.pack(values, problem.x.dtype) for values in lefts]
            rights = [lang.pack(values, INT8) for values in rights]
            positions = [*range(len(lefts[0]))]
        else:
            places = (k + i for k in starts for i in range(chunk))
            positions = [at for at, k in enumerate(places) if not problem.is_padding(k)]
        if problem.target.sums_in_memory:  # Accumulators lie in memory: visit each once.
            totals = [list(row) for row in accumulators]
            for j, i, k in itertools.product(range(columns), range(rows), positions):
                totals[i][j] = multiply_add(lefts[i][k], rights[j][k], totals[i][j])
            return RegisterTile(totals)
        for k in positions:
            accumulators = accumulators.plus_outer_product(
                [row[k] for row in lefts], [column[k] for column in rights], multiply_add
            )
        return accumulators

    place = slice, thread_row * rows, thread_column * columns
    config.prefetch(problem, tile, place)
    zeros = RegisterTile.full(rows, columns, lang.constant(0, problem.sum_type))
    trip_count = sizes.ceil_div(problem.depth, config.split * config.unroll * chunk)
    accumulators = lang.fold(trip_count, zeros, step)
    shared = lang.Shared(config.partials.words, width=4)
    config.finish(problem, tile, place, shared, accumulators, store)
