"""The portable core: each thread keeps a small tile of sums, and loads straight from memory.

Threads may split K, and then add their slices through shared memory.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from vulkite import hardware, lang, sizes
from vulkite.graph.node import INT8
from vulkite.kernels.gemm.problems import FACTOR_TYPES, Loader, Problem
from vulkite.kernels.gemm.tiles import ThreadTiles, Tile
from vulkite.lang import Value
from vulkite.sizes import Size
from vulkite.targets import Target


@dataclass(frozen=True)
class Config(ThreadTiles):
    """Its `core` is "fma" for floats, and "dot" or "integer" for int8."""

    chunk: int  # Positions of K that a thread takes at a time.
    unroll: int  # Chunks whose loads are in flight together.

    def registers(self, itemsize: int) -> int:
        """The sums, the loads in flight, and their addresses."""
        loads = sum(self.tile) * self.unroll * self.chunk * itemsize // 4
        return self.tile[0] * self.tile[1] + loads + 2 * self.tile[1] + 8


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
        if config.thread_count and fits:
            yield config


def run(problem: Problem, config: Config, tile: Tile) -> None:
    (columns, rows), (across, down), chunk = config.tile, config.threads, config.chunk
    thread_row, slice, thread_column = sizes.unravel(tile.thread, [down, config.split, across])
    first_row, first_column = tile.row + thread_row * rows, tile.column + thread_column * columns
    # Threads past an edge repeat the last row or column, so their loads need no checks.
    safe_rows = [sizes.minimum(first_row + i, problem.rows - 1) for i in range(rows)]
    last_tile = sizes.ceil_div(problem.columns, columns) - 1
    safe_column = sizes.minimum(first_column // columns, last_tile) * columns
    right = problem.right(chunk, interleave=columns)

    def step(iteration: Size, sums: list[Value]) -> list[Value]:
        starts = [
            ((iteration * config.unroll + i) * config.split + slice) * chunk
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
        pairs = [*enumerate(itertools.product(lefts, rights))]
        order = [(pair, position) for position in positions for pair in pairs]
        if problem.target.sums_in_memory:  # Visit each once.
            order.sort(key=lambda item: (item[0][0] % columns, item[0][0]))
        for (at, (row, column)), position in order:
            a, b = row[position], column[position]
            if config.core == "dot":
                sums[at] += lang.dot_product(a, b, problem.x.dtype == INT8)
            else:
                sums[at] = lang.multiply_add(a, b, sums[at])
        return sums

    place = slice, thread_row * rows, thread_column * columns
    config.prefetch(problem, tile, place)
    zeros = [lang.constant(0, problem.sum_type)] * (rows * columns)
    sums = lang.fold(
        sizes.ceil_div(problem.depth, config.split * config.unroll * chunk), zeros, step
    )
    config.finish(problem, tile, place, lang.Shared(config.partials.words, width=4), sums)
