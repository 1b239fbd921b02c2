"""What the cores share: a workgroup's tile of the result, and the sum that ends a split-K."""

from dataclasses import dataclass
from typing import NamedTuple

from vulkite import lang, sizes
from vulkite.graph import ops
from vulkite.kernels.access.tensors import VECTOR
from vulkite.kernels.gemm.problems import Problem, Store
from vulkite.lang import RegisterTile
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
    if isinstance(problem.job.node.op, ops.Conv):  # Its groups lie side by side in each pixel.
        row, batch, column = sizes.unravel(group, [tiles[0], problem.batches, tiles[1]])
    else:
        batch, row, column = sizes.unravel(group, [problem.batches, *tiles])
    return Tile(batch, row * rows, column * columns, thread, threads)


class Partials(NamedTuple):
    """Split-K's partial sums in shared memory, as [slices][rows][columns], padded across the banks.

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
        lanes, trip_count = self._deal(problem, tile)
        for trip in range(trip_count if trip_count <= _UNROLLED_RUNS else 0):
            row, column, _ = self._run(tile, lanes, trip)
            problem.prefetch(tile.batch, tile.row + row, tile.column + column, lanes)

    def finish(self, problem: Problem, shared: lang.Shared, tile: Tile, store: Store) -> None:
        """Add the slices up, and store the results."""
        lanes, trip_count = self._deal(problem, tile)

        def finish_run(trip: Size) -> None:
            row, column, needed = self._run(tile, lanes, trip)
            with lang.when(needed):
                totals = [lang.constant(0, problem.sum_type)] * lanes
                for slice in range(self.slices):
                    part = shared.read(self.word(slice, row, column), lanes, problem.sum_type)
                    totals = [a + b for a, b in zip(totals, part)]
                exists = lang.within(tile.row + row, problem.rows)
                store(tile.batch, tile.row + row, tile.column + column, totals, exists)

        if trip_count > _UNROLLED_RUNS:
            lang.loop(trip_count, finish_run)
        else:
            for trip in range(trip_count):
                finish_run(trip)

    def _deal(self, problem: Problem, tile: Tile) -> tuple[int, int]:
        """The length of a run, and how many runs a thread takes."""
        lanes = sizes.alignment(self.columns, VECTOR if problem.job.out.itemsize == 4 else 8)
        while lanes > VECTOR and self.rows * self.columns < lanes * tile.threads:
            lanes //= 2
        return lanes, -(-self.rows * self.columns // (lanes * tile.threads))

    def _run(self, tile: Tile, lanes: int, trip: Size) -> tuple[Size, Size, lang.Truth]:
        run = trip * tile.threads + tile.thread
        runs = self.rows * self.columns // lanes
        row, column = sizes.divide(sizes.minimum(run, runs - 1), self.columns // lanes)
        return row, column * lanes, lang.within(run, runs)


@dataclass(frozen=True)
class SubgroupTiles:
    """A configuration whose subgroups each keep a tile of fragments, for one slice of K."""

    core: str
    fragment: tuple[int, int, int]  # M, N and K.
    tile: tuple[int, int]  # Fragments of one subgroup, along columns and rows.
    subgroups: tuple[int, int]  # Along columns and rows.
    split: int
    subgroup_size: int

    @property
    def block(self) -> tuple[int, int]:
        rows, columns, _ = self.fragment
        return self.tile[0] * self.subgroups[0] * columns, self.tile[1] * self.subgroups[1] * rows

    @property
    def thread_count(self) -> int:
        return self.subgroups[0] * self.subgroups[1] * self.split * self.subgroup_size

    def place(self) -> tuple[Size, Size, Size]:
        """This subgroup's slice, and its first row and column within the workgroup's block."""
        number = lang.subgroup_number(self.thread_count // self.subgroup_size)
        slice, row, column = sizes.unravel(number, [self.split, *reversed(self.subgroups)])
        return slice, row * self.fragment[0], column * self.tile[0] * self.fragment[1]

    @property
    def row_stride(self) -> int:
        """Between a subgroup's rows of fragments. Its neighbours' lie between them."""
        return self.subgroups[1] * self.fragment[0]


@dataclass(frozen=True)
class ThreadTiles:
    """A configuration whose threads each keep a tile of accumulators, for one slice of K.

    A thread's `place` is its slice, and its first row and column within the workgroup's block.
    """

    core: str
    tile: tuple[int, int]  # Columns and rows of one thread.
    threads: tuple[int, int]  # Along columns and rows.
    split: int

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

    def prefetch(self, problem: Problem, tile: Tile, place: tuple[Size, Size, Size]) -> None:
        if self.split > 1:
            self.partials.prefetch(problem, tile)
        else:
            problem.prefetch(tile.batch, tile.row + place[1], tile.column + place[2], self.tile[0])

    def finish(
        self,
        problem: Problem,
        tile: Tile,
        place: tuple[Size, Size, Size],
        shared: lang.Shared,
        accumulators: RegisterTile,
        store: Store,
    ) -> None:
        slice, first_row, column = place
        for i, values in enumerate(accumulators):
            row = first_row + i
            if self.split > 1:
                shared.write(self.partials.word(slice, row, column), values)
            else:
                exists = lang.within(tile.row + row, problem.rows)
                store(tile.batch, tile.row + row, tile.column + column, values, exists)
        if self.split > 1:
            lang.barrier()
            self.partials.finish(problem, shared, tile, store)
