"""Passing K through shared memory a slab at a time, while the next is loaded into registers."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from vulkite import lang, sizes
from vulkite.kernels.access.tensors import Constant
from vulkite.kernels.access.weights import fits_half
from vulkite.kernels.gemm import layer_norm_prologue
from vulkite.kernels.gemm.layer_norm_prologue import Moments
from vulkite.kernels.gemm.problems import Loader, Problem, Store
from vulkite.kernels.gemm.tiles import Tile
from vulkite.lang import RegisterTile, Value
from vulkite.sizes import Size

MOST_WORDS = 48  # In flight, for each thread.
_COLUMNS, _ROWS = range(2)  # The sides of a block, in the order of every configuration.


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


class _Loaded(NamedTuple):
    """One thread's share of a slab: the words of each of its vectors."""

    lefts: list[list[Value]]
    rights: list[list[Value]]


class _State(NamedTuple):
    accumulators: RegisterTile
    moments: list[Moments]  # For each of the thread's left vectors.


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

    def vectors(self, threads: int) -> tuple[int, int]:
        """How many of the columns' and of the rows' each thread carries."""
        columns, rows = (math.ceil(lines * self.depth / 4 / threads) for lines in self.block)
        return columns, rows

    def left(self, line: Size, word: Size) -> Size:
        return line * self.stride + word

    def right(self, line: Size, word: Size) -> Size:
        return self.left(self.block[1] + line, word)

    def sweep(
        self,
        problem: Problem,
        tile: Tile,
        shared: lang.Shared,
        accumulators: RegisterTile,
        multiply: Callable[[RegisterTile], RegisterTile],
        meanwhile: Callable[[], None],
        store: Store,
    ) -> tuple[RegisterTile, Store]:
        """`accumulators = multiply(accumulators)` for each slab, while it lies in `shared`.

        `meanwhile` overlaps the first loads. Also returns `store`, behind any layer norm.
        """
        per_word = lang.per_word(problem.factor_type)
        lefts = self._vectors(tile, _ROWS, problem.left, tile.row, problem.rows)
        rights = self._vectors(tile, _COLUMNS, problem.right(), tile.column, problem.columns)
        start = _State(accumulators, layer_norm_prologue.no_moments(problem, len(lefts)))

        def load(slab: Size) -> _Loaded:
            def words(vector: _Vector) -> list[Value]:
                k = (slab * self.depth + vector.along) * per_word
                values = vector.load(tile.batch, vector.line, k, 4 * per_word)
                return lang.pack(values, problem.factor_type)

            return _Loaded([*map(words, lefts)], [*map(words, rights)])

        def step(trip: lang.Trip[_Loaded], state: _State) -> tuple[_State, _Loaded | None]:
            _stage(shared, lefts, trip.loaded.lefts)
            _stage(shared, rights, trip.loaded.rights)
            lang.barrier()
            following = trip.load_ahead()
            moments = layer_norm_prologue.accumulated(problem, state.moments, trip.loaded.lefts)
            accumulators = multiply(state.accumulators)
            if not trip.is_last:
                lang.barrier()  # The next slab takes this one's place.
            return _State(accumulators, moments), following

        slabs = sizes.ceil_div(problem.depth, self.depth * per_word)
        ahead = _slabs_in_flight(slabs, 4 * (len(lefts) + len(rights)), accumulators)
        in_flight = [load(slab) for slab in range(ahead)]
        meanwhile()
        final = lang.pipelined(slabs, start, step, load, in_flight)
        if final.moments:  # Each takes the place of the vector that it was gathered from.
            lang.barrier()
            _stage(shared, lefts, [[*moments] * 2 for moments in final.moments])
            lang.barrier()
            read = partial(self._read_moments, shared)
            store = layer_norm_prologue.normalizing(problem, tile, self.block[_ROWS], read, store)
        return final.accumulators, store

    def _vectors(
        self, tile: Tile, side: int, load: Loader, first: Size, end: Size
    ) -> list[_Vector]:
        """This thread's share of the `_COLUMNS` or the `_ROWS`."""
        lines = self.block[side]
        run = self.runs[side]
        word_of = self.left if side == _ROWS else self.right
        vectors = []
        for number in range(0, lines * self.depth // 4, tile.threads):
            line, along = sizes.divide(tile.thread + number, self.depth // 4)
            within_run, owner = sizes.divide(line, lines // run) if run > 1 else (0, line)
            source = sizes.minimum(first + owner * run + within_run, end - 1)
            word = word_of(line, 4 * along)
            vectors.append(_Vector(load, source, 4 * along, word, lang.within(line, lines)))
        return vectors

    def _read_moments(self, shared: lang.Shared, row: Size) -> list[Moments]:
        owner, within_run = sizes.divide(row, self.runs[_ROWS])
        line = within_run * (self.block[_ROWS] // self.runs[_ROWS]) + owner
        return layer_norm_prologue.paired(
            shared.read(self.left(line, 0), self.depth, lang.FLOAT), 4
        )


def _stage(shared: lang.Shared, vectors: list[_Vector], words: list[list[Value]]) -> None:
    for vector, own in zip(vectors, words, strict=True):
        with lang.when(vector.needed):
            shared.write(vector.word, own)


def _slabs_in_flight(slabs: Size, words: int, accumulators: RegisterTile) -> int:
    """Two hide more of memory's latency, where the registers allow."""
    deep = isinstance(slabs, int) and slabs >= 4 and slabs % 2 == 0
    return 2 if deep and words <= MOST_WORDS and sum(map(len, accumulators)) <= 32 else 1
