"""The portable core: each thread keeps a small tile of sums, and loads straight from memory.

Threads may split K, and then add their slices through shared memory.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from vulkite import hardware, lang, sizes
from vulkite.graph.node import INT8
from vulkite.kernels.gemm.problems import Problem
from vulkite.kernels.gemm.tiles import Partials, launch_tiles
from vulkite.lang import Value
from vulkite.sizes import Size


@dataclass(frozen=True)
class Config:
    core: str  # "fma" for floats; "dot" or "integer" for int8.
    tile: tuple[int, int]  # Columns and rows of one thread.
    threads: tuple[int, int]  # Along columns and rows.
    split: int
    chunk: int  # Positions of K that a thread takes at a time.

    @property
    def block(self) -> tuple[int, int]:
        return self.tile[0] * self.threads[0], self.tile[1] * self.threads[1]

    @property
    def thread_count(self) -> int:
        return self.threads[0] * self.threads[1] * self.split

    @property
    def partials(self) -> Partials:
        return Partials(self.split, self.block[1], self.block[0])

    @property
    def shared_bytes(self) -> int:
        return 4 * self.partials.words if self.split > 1 else 0


def configs(problem: Problem) -> Iterator[Config]:
    target, itemsize = problem.target, problem.factor_type.itemsize
    cores = ["fma"]
    if problem.dtype == "int8":
        cores = ["dot"] * (hardware.DOT_PRODUCT in target.device.features) + ["integer"]
    tiles = (4, 1), (4, 2), (4, 4), (8, 2), (8, 4), (8, 8)
    for core, tile, across, split, count in itertools.product(
        cores, tiles, (2, 4, 8, 16), (1, 2, 4, 8, 16, 32, 64), (64, 128, 256)
    ):
        chunk = max(target.thread_bytes // itemsize, 4)
        registers = tile[0] * tile[1] + sum(tile) * chunk * itemsize // 4 + 2 * tile[1] + 8
        if count >= across * split and registers <= target.registers:
            yield Config(core, tile, (across, count // (across * split)), split, chunk)


def run(problem: Problem, config: Config) -> None:
    (columns, rows), (across, down), chunk = config.tile, config.threads, config.chunk
    tile = launch_tiles(problem, config.block[1], config.block[0], config.thread_count)
    thread_row, slice, thread_column = sizes.unravel(tile.thread, [down, config.split, across])
    first_row, first_column = tile.row + thread_row * rows, tile.column + thread_column * columns
    # Threads past an edge repeat the last row or column, so their loads need no checks.
    safe_rows = [sizes.minimum(first_row + i, problem.rows - 1) for i in range(rows)]
    last_tile = sizes.ceil_div(problem.columns, columns) - 1
    safe_column = sizes.minimum(first_column // columns, last_tile) * columns
    right = problem.right(chunk, interleave=columns)

    def step(iteration: Size, sums: list[Value]) -> list[Value]:
        k = (iteration * config.split + slice) * chunk
        lefts = [problem.left(tile.batch, row, k, chunk) for row in safe_rows]
        rights = [right(tile.batch, safe_column + j, k, chunk) for j in range(columns)]
        if config.core == "dot":
            lefts = [lang.pack(values, problem.x.dtype) for values in lefts]
            rights = [lang.pack(values, INT8) for values in rights]
        for position in range(len(lefts[0])):
            for at, (row, column) in enumerate(itertools.product(lefts, rights)):
                a, b = row[position], column[position]
                if config.core == "dot":
                    sums[at] += lang.dot_product(a, b, problem.x.dtype == INT8)
                else:
                    sums[at] = lang.multiply_add(a, b, sums[at])
        return sums

    zeros = [lang.constant(0, problem.sum_type)] * (rows * columns)
    sums = lang.fold(sizes.ceil_div(problem.depth, config.split * chunk), zeros, step)
    by_row = [sums[i * columns : (i + 1) * columns] for i in range(rows)]
    if config.split == 1:
        for i, values in enumerate(by_row):
            exists = lang.within(first_row + i, problem.rows)
            problem.write(tile.batch, first_row + i, first_column, values, exists)
        return
    partials = config.partials
    shared = lang.Shared(partials.words, width=4)
    for i, values in enumerate(by_row):
        word = partials.word(slice, thread_row * rows + i, thread_column * columns)
        shared.write(word, values)
    lang.barrier()
    partials.finish(problem, shared, tile, config.thread_count)
