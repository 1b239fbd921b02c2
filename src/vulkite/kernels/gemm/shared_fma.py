"""Floats without matrix units: a thread keeps a tile of accumulators, and reads staged slabs."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from vulkite import lang, sizes
from vulkite.kernels.gemm import staging
from vulkite.kernels.gemm.problems import Problem, Store
from vulkite.kernels.gemm.tiles import ThreadTiles, Tile
from vulkite.lang import RegisterTile, Value
from vulkite.sizes import Size
from vulkite.targets import Target


@dataclass(frozen=True)
class Config(ThreadTiles):
    slab: int  # Words along K that are staged at a time.

    @property
    def staged(self) -> staging.Slab:
        return staging.Slab(self.block, self.slab, self.tile)

    @property
    def shared_bytes(self) -> int:
        return max(4 * self.staged.words, super().shared_bytes)

    @property
    def registers(self) -> int:
        columns, rows = self.tile
        in_flight = sum(self.staged.vectors(self.thread_count))
        return 24 + rows * columns + 8 * in_flight + 4 * (rows + columns)


@cache
def configs(target: Target, dtype: str) -> list[Config]:
    if dtype == "int8" or not target.uses_staged_core:
        return []
    return [c for c in _every() if target.allows(c.thread_count, c.shared_bytes)]


def _every() -> Iterator[Config]:
    tiles = (4, 2), (4, 4), (8, 4), (4, 7), (8, 8)
    arrangements = (4, 4), (4, 7), (8, 4), (4, 8), (8, 7), (8, 8), (8, 16), (16, 8), (16, 16)
    for tile, threads, split, steps in itertools.product(
        tiles, arrangements, (1, 2, 4, 8, 16), (2, 4, 8)
    ):
        config = Config("staged", tile, threads, split, 4 * split * steps)
        count = config.thread_count
        if 64 <= count <= 512 and sum(config.block) * config.slab <= staging.MOST_WORDS * count:
            yield config


def run(problem: Problem, config: Config, tile: Tile, store: Store) -> None:
    columns, rows = config.tile
    across, down = config.threads
    slab = config.staged
    slice, thread_row, thread_column = sizes.unravel(tile.thread, [config.split, down, across])
    place = slice, thread_row * rows, thread_column * columns
    shared = lang.Shared(config.shared_bytes // 4, width=4)

    def read(word: Size) -> list[Value]:
        return lang.unpacked(shared.read(word, 4), problem.factor_type)

    def step(trip: Size, accumulators: RegisterTile) -> RegisterTile:
        word = 4 * (trip * config.split + slice)
        lefts = RegisterTile(read(slab.left(i * down + thread_row, word)) for i in range(rows))
        rights = RegisterTile(
            read(slab.right(j * across + thread_column, word)) for j in range(columns)
        )
        for left, right in zip(lefts.columns(), rights.columns()):
            accumulators = accumulators.plus_outer_product(left, right)
        return accumulators

    def multiply(accumulators: RegisterTile) -> RegisterTile:
        return lang.fold(config.slab // 4 // config.split, accumulators, step)

    def meanwhile() -> None:
        config.prefetch(problem, tile, place)

    zeros = RegisterTile.full(rows, columns, lang.as_value(0.0))
    accumulators, store = slab.sweep(problem, tile, shared, zeros, multiply, meanwhile, store)
    if config.split > 1:
        lang.barrier()
    config.finish(problem, tile, place, shared, accumulators, store)
