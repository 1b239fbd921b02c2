"""Passing K through shared memory a slab at a time, while the next is fetched into registers."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from vulkite import lang, sizes
from vulkite.kernels.gemm import deviations
from vulkite.kernels.gemm.problems import Loader, Problem
from vulkite.kernels.gemm.tiles import Tile
from vulkite.kernels.tensors import Constant
from vulkite.kernels.weights import fits_half
from vulkite.lang import Value
from vulkite.sizes import Size

MOST_WORDS = 48  # In flight, for each thread.


def suits(problem: Problem) -> bool:
    """Whether the weights fit the type that they would be staged in."""
    weight = problem.weight
    return problem.dtype != "fp16" or not isinstance(weight, Constant) or fits_half(weight.data)


class _Vector(NamedTuple):
    """Four words that one thread carries from memory into each slab."""

    load: Loader
    line: Size
    along: Size  # In words.
    word: Size  # Of shared memory.
    needed: lang.Truth


class Slab(NamedTuple):
    """`depth` words along K of each of a block's rows, and then of each of its columns.

    A thread may own `runs` of columns and rows. Those lie apart, with its neighbours' between.
    """

    block: tuple[int, int]
    depth: int
    runs: tuple[int, int] = (1, 1)

    @property
    def stride(self) -> int:
        return self.depth + 4  # Lines then begin in different banks.

    @property
    def words(self) -> int:
        return sum(self.block) * self.stride

    def left(self, line: Size, word: Size) -> Size:
        return line * self.stride + word

    def right(self, line: Size, word: Size) -> Size:
        return self.left(self.block[1] + line, word)

    def sweep(
        self,
        problem: Problem,
        tile: Tile,
        shared: lang.Shared,
        sums: list[Value],
        multiply: Callable[[list[Value]], list[Value]],
        meanwhile: Callable[[], None],
    ) -> list[Value]:
        """`sums = multiply(sums)` for each slab. `meanwhile` overlaps the first fetch."""
        dtype, per_word = problem.factor_type, lang.per_word(problem.factor_type)
        lefts = self._vectors(tile, 1, problem.left, tile.row, problem.rows)
        vectors = lefts + self._vectors(tile, 0, problem.right(), tile.column, problem.columns)
        moments = [lang.as_value(0.0)] * (2 * len(lefts) * problem.is_normed)
        count, words = len(sums) + len(moments), 4 * len(vectors)

        def fetch(slab: Size) -> list[Value]:
            runs = (
                v.load(tile.batch, v.line, (slab * self.depth + v.along) * per_word, 4 * per_word)
                for v in vectors
            )
            return [word for values in runs for word in lang.pack(values, dtype)]

        def stage(some: list[_Vector], values: list[Value]) -> None:
            for i, vector in enumerate(some):
                with lang.when(vector.needed):
                    shared.write(vector.word, values[4 * i : 4 * i + 4])
            lang.barrier()

        def turn(slab: Size, state: list[Value], more: bool = True) -> list[Value]:
            """The state is the sums, the moments, and then the fetched slabs, oldest first."""
            stage(vectors, fetched := state[count:])
            following = fetch(slab + ahead) if more else []
            runs = (fetched[at : at + 4] for at in range(0, words, 4))
            moments = deviations.with_runs(problem, state[len(sums) : count], runs)
            return multiply(state[: len(sums)]) + moments + fetched[words:] + following

        def step(iteration: Size, state: list[Value]) -> list[Value]:
            for i in range(ahead):
                state = turn(iteration * ahead + i, state)
                lang.barrier()
            return state

        slabs = sizes.ceil_div(problem.depth, self.depth * per_word)
        # Two slabs in flight hide more of memory's latency, where the registers allow.
        deep = isinstance(slabs, int) and slabs >= 4 and slabs % 2 == 0
        ahead = 2 if deep and words <= MOST_WORDS and len(sums) <= 32 else 1
        state = sums + moments + [word for slab in range(ahead) for word in fetch(slab)]
        meanwhile()
        state = lang.fold(sizes.maximum(slabs // ahead - 1, 0), state, step)
        for i in range(ahead):
            if i:
                lang.barrier()
            state = turn(0, state, more=False)
        if moments := state[len(sums) :]:
            lang.barrier()
            stage(lefts, [x for pair in zip(moments[::2], moments[1::2]) for x in pair * 2])
            deviations.supply(problem, tile, self.block[1], partial(self._read_row, shared), 4)
        return state[: len(sums)]

    def _vectors(
        self, tile: Tile, side: int, load: Loader, first: Size, end: Size
    ) -> list[_Vector]:
        """This thread's share of the columns (`side` 0) or the rows (1)."""
        lines, run, found = self.block[side], self.runs[side], []
        for vector in range(0, lines * self.depth // 4, tile.threads):
            line, along = sizes.divide(tile.thread + vector, self.depth // 4)
            within_run, owner = sizes.divide(line, lines // run) if run > 1 else (0, line)
            source = sizes.minimum(first + owner * run + within_run, end - 1)
            word = (self.right, self.left)[side](line, 4 * along)
            found.append(_Vector(load, source, 4 * along, word, lang.within(line, lines)))
        return found

    def _read_row(self, shared: lang.Shared, row: Size) -> list[Value]:
        owner, within_run = sizes.divide(row, self.runs[1])
        line = within_run * (self.block[1] // self.runs[1]) + owner
        return shared.read(self.left(line, 0), self.depth, lang.FLOAT)
