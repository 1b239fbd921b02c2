"""The cooperative-matrix core, for fp16 and int8.

A workgroup stages a slab of both operands in shared memory, and fetches the next slab into
registers while its subgroups multiply. Subgroups divide the tile, and may split K as well.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from vulkite import lang, sizes
from vulkite.graph.node import UINT8
from vulkite.kernels.gemm.problems import FACTOR_TYPES, Loader, Problem
from vulkite.kernels.gemm.tiles import Partials, Tile
from vulkite.kernels.tensors import Constant
from vulkite.kernels.weights import fits_half
from vulkite.lang import Value
from vulkite.sizes import Size
from vulkite.targets import Target

_MOST_STAGED_WORDS = 48  # For each thread.


@dataclass(frozen=True)
class Config:
    core: str
    fragment: tuple[int, int, int]  # M, N and K.
    tile: tuple[int, int]  # Fragments of one subgroup, along columns and rows.
    subgroups: tuple[int, int]  # Along columns and rows.
    split: int
    slab: int  # Words along K that are staged at a time.
    subgroup_size: int

    @property
    def block(self) -> tuple[int, int]:
        rows, columns, _ = self.fragment
        return self.tile[0] * self.subgroups[0] * columns, self.tile[1] * self.subgroups[1] * rows

    @property
    def thread_count(self) -> int:
        return self.subgroups[0] * self.subgroups[1] * self.split * self.subgroup_size

    @property
    def partials(self) -> Partials:
        """One row of fragments from each subgroup."""
        return Partials(self.split, self.subgroups[1] * self.fragment[0], self.block[0])

    @property
    def stride(self) -> int:
        return self.slab + 4  # Rows then begin in different banks.

    @property
    def shared_bytes(self) -> int:
        return 4 * max(sum(self.block) * self.stride, self.partials.words)


def suits(problem: Problem) -> bool:
    too_large = isinstance(problem.weight, Constant) and not fits_half(problem.weight.data)
    return problem.dtype != "fp32" and problem.x.dtype != UINT8 and not too_large


@cache
def configs(target: Target, dtype: str) -> list[Config]:
    return [c for c in _every(target, dtype) if target.allows(c.thread_count, c.shared_bytes)]


def _every(target: Target, dtype: str) -> Iterator[Config]:
    if not (fragment := target.matrix_shape(dtype)):
        return
    fragment_words = fragment[2] // lang.per_word(FACTOR_TYPES[dtype])
    tiles = (1, 1), (2, 1), (1, 2), (2, 2), (4, 2), (2, 4), (4, 4)
    arrangements = (1, 1), (2, 1), (1, 2), (2, 2), (1, 4), (4, 2), (2, 4)
    subgroup_size = target.device.subgroup_size
    for tile, subgroups, split, steps in itertools.product(
        tiles, arrangements, (1, 2, 4, 8), (1, 2, 4, 8)
    ):
        slab = split * steps * fragment_words
        config = Config("matrix", fragment, tile, subgroups, split, slab, subgroup_size)
        staged = sum(config.block) * slab // config.thread_count
        if (
            2 <= config.thread_count // subgroup_size <= 16
            and slab >= 4
            and staged <= _MOST_STAGED_WORDS
        ):
            yield config


def run(problem: Problem, config: Config, tile: Tile) -> None:
    (across, down), (block_columns, block_rows) = config.tile, config.block
    fragment_rows, fragment_columns, fragment_depth = config.fragment
    per_word, threads = lang.per_word(problem.factor_type), config.thread_count
    fragment_words = fragment_depth // per_word
    slice, subgroup_row, subgroup_column = sizes.unravel(
        lang.subgroup_number(threads // config.subgroup_size),
        [config.split, *reversed(config.subgroups)],
    )
    fragments = lang.Fragments(problem.dtype, config.fragment)
    shared = lang.Shared(config.shared_bytes // 4, width=min(fragment_words, 4))
    right_start = block_rows * config.stride

    # Each thread stages whole vectors: (loader, line, position along K, shared word, whether).
    staged: list[tuple[Loader, Size, Size, Size, lang.Truth]] = []
    for load, first, end, lines, start in (
        (problem.left, tile.row, problem.rows, block_rows, 0),
        (problem.right(), tile.column, problem.columns, block_columns, right_start),
    ):
        for vector in range(0, lines * config.slab // 4, threads):
            line, along = sizes.divide(tile.thread + vector, config.slab // 4)
            word = start + line * config.stride + along * 4
            safe_line = sizes.minimum(first + line, end - 1)
            staged.append((load, safe_line, along * 4 * per_word, word, lang.within(line, lines)))

    def fetch(slab: Size) -> list[Value]:
        k = slab * config.slab * per_word
        vectors = (load(tile.batch, line, k + at, 4 * per_word) for load, line, at, *_ in staged)
        return [word for values in vectors for word in lang.pack(values, problem.factor_type)]

    def stage(words: list[Value]) -> None:
        for i, (*_, word, needed) in enumerate(staged):
            with lang.when(needed):
                shared.write(word, words[4 * i : 4 * i + 4])
        lang.barrier()

    def row_of(i: int) -> Size:
        return (i * config.subgroups[1] + subgroup_row) * fragment_rows

    def column_of(j: int) -> Size:
        return (subgroup_column * across + j) * fragment_columns

    def multiply(sums: list[Value]) -> list[Value]:
        for word in range(0, config.slab, config.split * fragment_words):
            along, stride = word + slice * fragment_words, config.stride
            lefts = [
                fragments.load("left", shared, row_of(i) * stride + along, stride)
                for i in range(down)
            ]
            rights = [
                fragments.load("right", shared, right_start + column_of(j) * stride + along, stride)
                for j in range(across)
            ]
            pairs = itertools.product(lefts, rights)
            sums = [fragments.multiply_add(*pair, total) for pair, total in zip(pairs, sums)]
        return sums

    def turn(slab: Size, state: list[Value], more: bool = True) -> list[Value]:
        """The state is the sums, and then the fetched slabs, oldest first."""
        sums, fetched = state[: across * down], state[across * down :]
        stage(fetched[: 4 * len(staged)])
        following = fetch(slab + ahead) if more else []
        return multiply(sums) + fetched[4 * len(staged) :] + following

    def step(iteration: Size, state: list[Value]) -> list[Value]:
        for i in range(ahead):
            state = turn(iteration * ahead + i, state)
            lang.barrier()
        return state

    slabs = sizes.ceil_div(problem.depth, config.slab * per_word)
    # Two slabs in flight hide more of memory's latency, where the registers allow.
    deep = isinstance(slabs, int) and slabs >= 4 and slabs % 2 == 0
    ahead = 2 if deep and 4 * len(staged) <= _MOST_STAGED_WORDS else 1
    partials, state = config.partials, [fragments.zeros()] * (across * down)
    state += [word for slab in range(ahead) for word in fetch(slab)]
    if down == 1:
        partials.prefetch(problem, tile)
    state = lang.fold(sizes.maximum(slabs // ahead - 1, 0), state, step)
    for i in range(ahead):
        if i:
            lang.barrier()
        state = turn(0, state, more=False)

    def finish_row(i: Size, sums: list[Value]) -> list[Value]:
        """Only shared memory tells which thread holds which sum."""
        rows = tile._replace(row=tile.row + i * partials.rows)
        partials.prefetch(problem, rows)
        lang.barrier()
        for j in range(across):
            word = partials.word(slice, subgroup_row * fragment_rows, column_of(j))
            fragments.store(sums[j], shared, word, partials.stride)
        lang.barrier()
        partials.finish(problem, shared, rows)
        return sums[across:] + sums[-across:]

    # A loop keeps the code short, which matters because a step starts with a cold cache.
    lang.fold(down, state, finish_row)
