"""What both cores share: a workgroup's tile of the result, and summing its slices of K."""

from typing import NamedTuple

from vulkite import lang, sizes
from vulkite.kernels.gemm.problems import Problem
from vulkite.kernels.tensors import VECTOR
from vulkite.lang import Value
from vulkite.sizes import Size

_UNROLLED_RUNS = 4


class Tile(NamedTuple):
    batch: Size
    row: Size
    column: Size
    thread: Size
    threads: int


def launch_tiles(problem: Problem, rows: int, columns: int, threads: int) -> Tile:
    tiles = sizes.ceil_div(problem.rows, rows), sizes.ceil_div(problem.columns, columns)
    group, thread = lang.launch(problem.batches * sizes.product(tiles), threads)
    if problem.job.node.op == "conv":  # Its groups lie side by side in each pixel.
        row, batch, column = sizes.unravel(group, [tiles[0], problem.batches, tiles[1]])
    else:
        batch, row, column = sizes.unravel(group, [problem.batches, *tiles])
    return Tile(batch, row * rows, column * columns, thread, threads)


class Partials(NamedTuple):
    """Sums in shared memory, as [slices][rows][columns], with rows padded across the banks.

    To finish, the results are dealt evenly to the threads, in runs of columns.
    """

    slices: int
    rows: int
    columns: int

    @property
    def stride(self) -> int:
        return self.columns + VECTOR

    @property
    def words(self) -> int:
        return self.slices * self.rows * self.stride

    def word(self, slice: Size, row: Size, column: Size) -> Size:
        return (slice * self.rows + row) * self.stride + column

    def prefetch(self, problem: Problem, tile: Tile) -> None:
        """Start the loads that `finish` will need."""
        lanes, turns = self._deal(problem, tile)
        for turn in range(turns if turns <= _UNROLLED_RUNS else 0):
            row, column, _ = self._run(tile, lanes, turn)
            problem.prefetch(tile.batch, tile.row + row, tile.column + column, lanes)

    def finish(self, problem: Problem, shared: lang.Shared, tile: Tile) -> None:
        """Add the slices up, and store the results."""
        lanes, turns = self._deal(problem, tile)

        def finish_run(turn: Size, state: list[Value]) -> list[Value]:
            row, column, needed = self._run(tile, lanes, turn)
            with lang.when(needed):
                totals = [lang.constant(0, problem.sum_type)] * lanes
                for slice in range(self.slices):
                    part = shared.read(self.word(slice, row, column), lanes, problem.sum_type)
                    totals = [a + b for a, b in zip(totals, part)]
                exists = lang.within(tile.row + row, problem.rows)
                problem.write(tile.batch, tile.row + row, tile.column + column, totals, exists)
            return state

        if turns > _UNROLLED_RUNS:
            lang.fold(turns, [], finish_run)
        else:
            for turn in range(turns):
                finish_run(turn, [])

    def _deal(self, problem: Problem, tile: Tile) -> tuple[int, int]:
        """The length of a run, and how many runs a thread takes."""
        lanes = sizes.alignment(self.columns, VECTOR if problem.job.out.itemsize == 4 else 8)
        while lanes > VECTOR and self.rows * self.columns < lanes * tile.threads:
            lanes //= 2
        return lanes, -(-self.rows * self.columns // (lanes * tile.threads))

    def _run(self, tile: Tile, lanes: int, turn: Size) -> tuple[Size, Size, lang.Truth]:
        run, runs = turn * tile.threads + tile.thread, self.rows * self.columns // lanes
        row, column = sizes.divide(sizes.minimum(run, runs - 1), self.columns // lanes)
        return row, column * lanes, lang.within(run, runs)
