"""Passing K through shared memory a slab at a time, while the next is fetched into registers."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from vulkite import lang, sizes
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
        per_word, dtype = lang.per_word(problem.factor_type), problem.factor_type
        # For each vector of a row that this thread stages: the sum of its values, and of squares.
        measured = -(-self.block[1] * self.depth // 4 // tile.threads) * (
            problem.epsilon is not None
        )
        count = len(sums) + 2 * measured
        # Each thread stages whole vectors: (loader, line, position along K, shared word, whether).
        staged: list[tuple[Loader, Size, Size, Size, lang.Truth]] = []
        for load, first, end, lines, run, place in (
            (problem.left, tile.row, problem.rows, self.block[1], self.runs[1], self.left),
            (
                problem.right(),
                tile.column,
                problem.columns,
                self.block[0],
                self.runs[0],
                self.right,
            ),
        ):
            for vector in range(0, lines * self.depth // 4, tile.threads):
                line, along = sizes.divide(tile.thread + vector, self.depth // 4)
                within_run, owner = sizes.divide(line, lines // run) if run > 1 else (0, line)
                source = sizes.minimum(first + owner * run + within_run, end - 1)
                needed = lang.within(line, lines)
                staged.append((load, source, along * 4 * per_word, place(line, along * 4), needed))

        def fetch(slab: Size) -> list[Value]:
            k = slab * self.depth * per_word
            vectors = (
                load(tile.batch, line, k + at, 4 * per_word) for load, line, at, *_ in staged
            )
            return [word for values in vectors for word in lang.pack(values, dtype)]

        def turn(slab: Size, state: list[Value], more: bool = True) -> list[Value]:
            """The state is the sums, the moments, and then the fetched slabs, oldest first."""
            totals, moments, fetched = state[: len(sums)], state[len(sums) : count], state[count:]
            for i, (*_, word, needed) in enumerate(staged):
                with lang.when(needed):
                    shared.write(word, fetched[4 * i : 4 * i + 4])
            lang.barrier()
            following = fetch(slab + ahead) if more else []
            for at, lane in itertools.product(range(4 * measured), range(per_word)):
                value, i = lang.unpack(fetched[at], dtype, lane), at // 4 * 2
                moments[i : i + 2] = (
                    moments[i] + value,
                    lang.multiply_add(value, value, moments[i + 1]),
                )
            return multiply(totals) + moments + fetched[4 * len(staged) :] + following

        def step(iteration: Size, state: list[Value]) -> list[Value]:
            for i in range(ahead):
                state = turn(iteration * ahead + i, state)
                lang.barrier()
            return state

        slabs = sizes.ceil_div(problem.depth, self.depth * per_word)
        # Two slabs in flight hide more of memory's latency, where the registers allow.
        deep = isinstance(slabs, int) and slabs >= 4 and slabs % 2 == 0
        ahead = 2 if deep and 4 * len(staged) <= MOST_WORDS and len(sums) <= 32 else 1
        state = sums + [lang.as_value(0.0)] * (2 * measured)
        state += [word for slab in range(ahead) for word in fetch(slab)]
        meanwhile()
        state = lang.fold(sizes.maximum(slabs // ahead - 1, 0), state, step)
        for i in range(ahead):
            if i:
                lang.barrier()
            state = turn(0, state, more=False)
        if measured:
            lang.barrier()
            for i, (*_, word, needed) in enumerate(staged[:measured]):
                with lang.when(needed):
                    shared.write(word, state[len(sums) + 2 * i :][:2] * 2)
            self._supply_deviations(problem, tile, shared)
        return state[: len(sums)]

    def _supply_deviations(self, problem: Problem, tile: Tile, shared: lang.Shared) -> None:
        """Each staged vector of a row now holds its moments."""
        rows, run, factors = self.block[1], self.runs[1], lang.Shared(self.block[1], width=1)
        share = 1 / lang.convert(problem.x.shape[-1], lang.FLOAT)
        lang.barrier()
        for first in range(0, rows, tile.threads):
            owner, within_run = sizes.divide(row := first + tile.thread, run)
            with lang.when(lang.within(row, rows)):
                word = self.left(within_run * (rows // run) + owner, 0)
                parts = shared.read(word, self.depth, lang.FLOAT)
                mean, square = (sum(parts[at + 4 :: 4], parts[at]) * share for at in (0, 1))
                variance = lang.apply("max", square - mean * mean, 0) + (problem.epsilon or 0)
                factors.write(row, [1 / lang.apply("sqrt", variance)])
        lang.barrier()
        problem.row_factor = lambda row: factors.read(row - tile.row, 1, lang.FLOAT)[0]
