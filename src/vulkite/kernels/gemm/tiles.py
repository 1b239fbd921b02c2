"""What both cores share: a workgroup's tile of the result, and summing its slices of K."""

from typing import NamedTuple

from vulkite import lang, sizes
from vulkite.kernels.gemm.problems import Problem
from vulkite.kernels.tensors import VECTOR
from vulkite.sizes import Size


class Tile(NamedTuple):
    batch: Size
    row: Size
    column: Size
    thread: Size


def launch_tiles(problem: Problem, rows: int, columns: int, threads: int) -> Tile:
    tiles = sizes.ceil_div(problem.rows, rows), sizes.ceil_div(problem.columns, columns)
    group, thread = lang.launch(problem.batches * sizes.product(tiles), threads)
    batch, row, column = sizes.unravel(group, [problem.batches, *tiles])
    return Tile(batch, row * rows, column * columns, thread)


class Partials(NamedTuple):
    """Sums in shared memory, as [slices][rows][columns], with rows padded across the banks."""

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

    def finish(self, problem: Problem, shared: lang.Shared, tile: Tile, threads: int) -> None:
        """Add the slices up and store them, with the results dealt evenly to the threads."""
        widest = lang.VECTOR_BYTES // problem.job.out.itemsize
        lanes = sizes.alignment(self.columns, widest)
        while lanes > VECTOR and self.rows * self.columns < lanes * threads:
            lanes //= 2
        runs = self.rows * self.columns // lanes
        for first in range(0, runs, threads):
            run = tile.thread + first
            with lang.when(lang.within(run, runs)):
                row, column = sizes.divide(sizes.minimum(run, runs - 1), self.columns // lanes)
                totals = [lang.constant(0, problem.sum_type)] * lanes
                for slice in range(self.slices):
                    part = shared.read(
                        self.word(slice, row, column * lanes), lanes, problem.sum_type
                    )
                    totals = [a + b for a, b in zip(totals, part)]
                row += tile.row
                exists = lang.within(row, problem.rows)
                problem.write(tile.batch, row, tile.column + column * lanes, totals, exists)
