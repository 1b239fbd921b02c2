"""The cooperative-matrix core, for fp16 and int8.

Subgroups divide a workgroup's block, and may split K as well. They multiply staged slabs.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from vulkite import lang
from vulkite.graph.node import UINT8
from vulkite.kernels.gemm import staging
from vulkite.kernels.gemm.problems import FACTOR_TYPES, Problem, Store
from vulkite.kernels.gemm.tiles import Partials, SubgroupTiles, Tile
from vulkite.lang import RegisterTile
from vulkite.sizes import Size
from vulkite.targets import Target


@dataclass(frozen=True)
class Config(SubgroupTiles):
    slab: int  # Words along K that are staged at a time.

    @property
    def partials(self) -> Partials:
        """One row of fragments from each subgroup."""
        return Partials(self.split, self.row_stride, self.block[0])

    @property
    def staged(self) -> staging.Slab:
        return staging.Slab(self.block, self.slab)

    @property
    def shared_bytes(self) -> int:
        return 4 * max(self.staged.words, self.partials.words)

    @property
    def registers(self) -> int:
        across, down = self.tile
        in_flight = sum(self.staged.vectors(self.thread_count))
        return 32 + 8 * across * down + 5 * in_flight + 4 * (across + down)


def suits(problem: Problem) -> bool:
    """Given that `staging` does."""
    return problem.dtype != "fp32" and problem.x.dtype != UINT8


@cache
def configs(target: Target, dtype: str) -> list[Config]:
    return [c for c in _every(target, dtype) if target.allows(c.thread_count, c.shared_bytes)]


def _every(target: Target, dtype: str) -> Iterator[Config]:
    if not (fragment := target.device.matrix_shape(dtype)):
        return
    fragment_words = fragment[2] // lang.per_word(FACTOR_TYPES[dtype])
    tiles = [(1, 1), (2, 1), (1, 2), (2, 2), (4, 2), (2, 4), (4, 4)]
    tiles += [(3, 1), (1, 3), (3, 2), (2, 3), (3, 3)]  # To match the number of cores more closely.
    arrangements = (1, 1), (2, 1), (1, 2), (2, 2), (1, 4), (4, 2), (2, 4), (2, 3)
    subgroup_size = target.device.subgroup_size
    for tile, subgroups, split, steps in itertools.product(
        tiles, arrangements, (1, 2, 4, 8), (1, 2, 4, 8)
    ):
        slab = split * steps * fragment_words
        config = Config("matrix", fragment, tile, subgroups, split, subgroup_size, slab)
        staged = sum(config.block) * slab // config.thread_count
        if (
            2 <= config.thread_count // subgroup_size <= 16
            and slab >= 4
            and staged <= staging.MOST_WORDS
        ):
            yield config


def run(problem: Problem, config: Config, tile: Tile, store: Store) -> None:
    across, down = config.tile
    slab = config.staged
    partials = config.partials
    _, fragment_columns, fragment_depth = config.fragment
    fragment_words = fragment_depth // lang.per_word(problem.factor_type)
    slice, row, column = config.place()
    fragments = lang.Fragments(problem.dtype, config.fragment)
    shared = lang.Shared(config.shared_bytes // 4, width=min(fragment_words, 4))

    rows = [row + i * config.row_stride for i in range(down)]
    columns = [column + j * fragment_columns for j in range(across)]

    def multiply(accumulators: RegisterTile) -> RegisterTile:
        for word in range(0, config.slab, config.split * fragment_words):
            along = word + slice * fragment_words
            lefts = [
                fragments.load("left", shared, slab.left(at, along), slab.stride) for at in rows
            ]
            rights = [
                fragments.load("right", shared, slab.right(at, along), slab.stride)
                for at in columns
            ]
            accumulators = accumulators.plus_outer_product(lefts, rights, fragments.multiply_add)
        return accumulators

    def meanwhile() -> None:
        if down == 1:
            partials.prefetch(problem, tile)

    zeros = RegisterTile.full(down, across, fragments.zeros())
    accumulators, store = slab.sweep(problem, tile, shared, zeros, multiply, meanwhile, store)

    def finish_row(i: Size, accumulators: RegisterTile) -> RegisterTile:
        """Only shared memory tells which thread holds which element."""
        part = tile._replace(row=tile.row + i * partials.rows)
        partials.prefetch(problem, part)
        lang.barrier()
        for fragment, at in zip(accumulators[0], columns):
            fragments.store(fragment, shared, partials.word(slice, row, at), partials.stride)
        lang.barrier()
        partials.finish(problem, shared, part, store)
        return accumulators.rolled(1)

    # A loop keeps the code short, which matters because a step starts with a cold cache.
    lang.fold(down, accumulators, finish_row)
