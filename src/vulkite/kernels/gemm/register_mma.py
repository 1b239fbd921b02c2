"""Cooperative matrices that are filled straight from memory, where the fragment layout is known.

No operand passes through shared memory, and subgroups wait for each other only to end a split-K.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from vulkite import lang, sizes
from vulkite.graph.node import FLOAT16
from vulkite.kernels.access.tensors import VECTOR, Constant
from vulkite.kernels.common.fragments import RelabelledLayout, parts, relabelled
from vulkite.kernels.gemm import layer_norm_prologue
from vulkite.kernels.gemm.layer_norm_prologue import Moments
from vulkite.kernels.gemm.problems import Problem, Store
from vulkite.kernels.gemm.tiles import Partials, SubgroupTiles, Tile
from vulkite.lang import RegisterTile, Value
from vulkite.sizes import Size
from vulkite.targets import Target

_UNROLLED_OUTPUTS, _HALVES_IN_A_LOAD = 32, 8


@dataclass(frozen=True)
class Config(SubgroupTiles):
    ahead: int  # Chunks of K whose loads are in flight.
    passes: int  # Over its rows of fragments, to finish them.

    @property
    def partials(self) -> Partials:
        return Partials(self.split, self.block[1] // self.passes, self.block[0])

    @property
    def shared_bytes(self) -> int:
        return 4 * self.partials.words if self.split > 1 else 0

    @property
    def registers(self) -> int:
        return 30 + 8 * self.tile[0] * self.tile[1] + 8 * self.ahead * sum(self.tile)


class _Layouts(NamedTuple):
    """The driver's fragment layouts, relabelled so that a lane's elements are neighbours."""

    left: RelabelledLayout
    right: RelabelledLayout
    sum: RelabelledLayout


def _layouts(target: Target, columns_in_a_run: int = VECTOR) -> _Layouts:
    device = target.device
    shape = device.matrix_shape("fp16")
    assert shape is not None and target.layouts is not None
    _, columns, depth = shape
    left, right, total = target.layouts
    return _Layouts(
        relabelled(left, depth, device.subgroup_size, _HALVES_IN_A_LOAD),
        relabelled(right, depth, device.subgroup_size, 1),
        relabelled(total, columns, device.subgroup_size, columns_in_a_run),
    )


def suits(problem: Problem) -> bool:
    """Given that `shared_mma` does. No layout is known for int8, which gained nothing from one."""
    fixed = isinstance(problem.weight, Constant) and isinstance(problem.depth, int)
    return fixed and problem.dtype == "fp16" and problem.target.layouts is not None


def moment_words(target: Target, config: Config) -> int:
    """Of shared memory for each row, where the lanes that hold it add up its deviation."""
    return 2 * (config.split * _layouts(target).left.sharers + 1)  # Padded across the banks.


def arranged(
    target: Target, tile: tuple[int, int], subgroups: tuple[int, int], split: int, ahead: int
) -> Iterator[Config]:
    """The configuration with these choices, if there is one."""
    fragment, lanes = target.device.matrix_shape("fp16"), target.device.subgroup_size
    if not fragment or tile[0] % _layouts(target).sum.count:
        return
    for passes in 1, tile[1]:
        c = Config("direct", fragment, tile, subgroups, split, lanes, ahead, passes)
        short = passes == tile[1] or c.block[0] * c.block[1] <= _UNROLLED_OUTPUTS * c.thread_count
        # A kernel that comes within a few registers of its share spills, and takes twice as long.
        threads = sizes.evaluate(sizes.round_up(c.thread_count, 4 * lanes))
        share = target.costs.occupancy.registers // threads
        registers = min(target.registers, share - 16)
        if short and c.registers <= registers and target.allows(c.thread_count, c.shared_bytes):
            yield c
            return


@cache
def configs(target: Target) -> list[Config]:
    tiles = itertools.product((1, 2, 3, 4), (1, 2, 3, 4))
    arrangements = (1, 1), (2, 1), (1, 2), (2, 2), (3, 1), (4, 1), (1, 4), (4, 2)
    return [
        config
        for tile, subgroups, split, ahead in itertools.product(
            tiles, arrangements, (1, 2, 4, 6, 8, 12, 16), (1, 2, 3, 4)
        )
        if 2 <= subgroups[0] * subgroups[1] * split <= 16
        for config in arranged(target, tile, subgroups, split, ahead)
    ]


class _Loaded(NamedTuple):
    """One lane's words of a chunk of K."""

    lefts: list[list[Value]]  # A run of each of its rows.
    rights: list[list[list[Value]]]  # By step along the chunk, and then by fragment.


class _State(NamedTuple):
    accumulators: RegisterTile  # Of fragments.
    moments: list[Moments]  # For each of the lane's rows.


def run(problem: Problem, config: Config, tile: Tile, store: Store) -> None:
    """A subgroup accumulates a tile of fragments, over every `split`th chunk of K."""
    across, down = config.tile
    fragments = lang.Fragments("fp16", config.fragment)
    layouts = _layouts_for(problem, config)
    lane = lang.lane_number(config.subgroup_size)
    slice, row, column = config.place()
    chunk = layouts.left.order.size
    line, start = layouts.left.corner(lane)
    rows = [row + i * config.row_stride + line + y for i in range(down) for y in layouts.left.lines]
    safe_rows = [sizes.minimum(tile.row + each, problem.rows - 1) for each in rows]
    weights = _weights(problem, across, layouts, tile.batch, tile.column + column, lane)

    def load(trip: Size) -> _Loaded:
        number = trip * config.split + slice
        k = number * chunk + start
        lefts = [problem.left(tile.batch, each, k, layouts.left.run) for each in safe_rows]
        rights = weights(number)
        return _Loaded(_packed(lefts), [_packed(step) for step in rights])

    def step(trip: lang.Trip[_Loaded], state: _State) -> tuple[_State, _Loaded | None]:
        runs = _unpacked(trip.loaded.lefts)
        rights = [_unpacked(step) for step in trip.loaded.rights]
        lefts = zip(*map(layouts.left.elements, parts(runs, down)))
        accumulators = state.accumulators
        for left, right in zip(lefts, rights, strict=True):
            accumulators = accumulators.plus_outer_product(
                [fragments.of_elements("left", own) for own in left],
                [fragments.of_elements("right", own) for own in right],
                fragments.multiply_add,
            )
        moments = layer_norm_prologue.accumulated(problem, state.moments, trip.loaded.lefts)
        return _State(accumulators, moments), trip.load_ahead()

    epilogue = _Epilogue(problem, config, layouts.sum, lane)
    trip_count = math.ceil(sizes.evaluate(problem.depth) / (chunk * config.split))
    in_flight = [load(trip) for trip in range(min(config.ahead, trip_count))]
    if config.passes == 1:
        epilogue.prefetch(tile)
    moments = layer_norm_prologue.no_moments(problem, len(rows))
    zeros = RegisterTile.full(down, across, fragments.zeros())
    final = lang.pipelined(trip_count, _State(zeros, moments), step, load, in_flight, short=True)
    if final.moments:
        sharer = slice * layouts.left.sharers + start // layouts.left.run
        read = _shared_moments(problem, config, dict(zip(rows, final.moments)), sharer, column)
        store = layer_norm_prologue.normalizing(problem, tile, config.block[1], read, store)
    epilogue.finish(tile, final.accumulators, store)


def _layouts_for(problem: Problem, config: Config) -> _Layouts:
    """Wide stores change the weights' order, which the variants for open sizes should share."""
    wide = _layouts(problem.target, _HALVES_IN_A_LOAD)
    narrow = config.split > 1 or problem.job.out.itemsize > 2 or problem.job.dimensions
    return _layouts(problem.target) if narrow or config.tile[0] % wide.sum.count else wide


def _packed(runs: list[list[Value]]) -> list[list[Value]]:
    return [lang.pack(values, FLOAT16) for values in runs]


def _unpacked(runs: list[list[Value]]) -> list[list[Value]]:
    return [lang.unpacked(words, FLOAT16) for words in runs]


def _weights(
    problem: Problem, across: int, layouts: _Layouts, batch: Size, column: Size, lane: Size
) -> Callable[[Size], list[list[list[Value]]]]:
    """From a chunk's number to this lane's elements of its fragments, by step and then column."""
    data = problem.constant_matrix()
    batches, columns, depth = data.shape
    width = layouts.sum.order.size
    chunk = layouts.left.order.size
    data = np.pad(data, [(0, 0), (0, -columns % width), (0, -depth % chunk)])
    data = data.reshape(batches, -1, width, data.shape[2] // chunk, chunk).swapaxes(2, 3)
    columns_of = layouts.sum.order[:, None, layouts.right.line_of]
    order = columns_of * chunk + layouts.left.order[:, layouts.right.place_of]
    data = data.reshape(*data.shape[:3], -1).take(order, axis=-1)
    _, bundles, chunks, fragments_in_a_bundle, steps, _, elements = data.shape
    packed = problem.job.constants.add(data)
    batch = problem.weights_batch(batch)

    def load(number: Size, step: int, j: int) -> list[Value]:
        bundle, fragment = divmod(j, fragments_in_a_bundle)
        safe_bundle = sizes.minimum(column // width + bundle, bundles - 1)
        at = sizes.ravel([batch, safe_bundle, number, fragment, step, lane, 0], data.shape)
        values = packed.read(at, elements, lang.within(number, chunks))
        return [lang.convert(value, lang.FLOAT) for value in values]  # They may be int8.

    return lambda number: [[load(number, step, j) for j in range(across)] for step in range(steps)]


def _shared_moments(
    problem: Problem, config: Config, by_row: dict[Size, Moments], sharer: Size, column: Size
) -> Callable[[Size], list[Moments]]:
    """From a row to the moments of all the lanes that hold it, of which this one is `sharer`."""
    words = moment_words(problem.target, config)
    shared = lang.Shared(config.block[1] * words, width=2)
    with lang.when(lang.within(column, 1)):  # The subgroups beside it have the same rows.
        for row, moments in by_row.items():
            shared.write(row * words + 2 * sharer, moments)
    lang.barrier()
    return lambda row: layer_norm_prologue.paired(
        shared.read(row * words, words - 2, lang.FLOAT), 2
    )


class _Epilogue:
    """Each lane stores its own runs of accumulators, unless a split-K must first be added up."""

    def __init__(
        self, problem: Problem, config: Config, layout: RelabelledLayout, lane: Size
    ) -> None:
        self.problem = problem
        self.config = config
        self.layout = layout
        self.rows_in_a_pass = config.tile[1] // config.passes  # Of fragments.
        self.slice, row, column = config.place()
        line, start = layout.corner(lane)
        self.places = [
            (row + i * config.row_stride + line + own, column + j * config.fragment[1] + start)
            for i in range(self.rows_in_a_pass)
            for j in range(0, config.tile[0], layout.count)
            for own in layout.lines
        ]

    def prefetch(self, tile: Tile) -> None:
        if self.config.split > 1:
            self.config.partials.prefetch(self.problem, tile)
            return
        for row, column in self.places:
            self.problem.prefetch(tile.batch, tile.row + row, tile.column + column, self.layout.run)

    def finish(self, tile: Tile, accumulators: RegisterTile, store: Store) -> None:
        def one_pass(number: Size, accumulators: RegisterTile) -> RegisterTile:
            part = tile._replace(row=tile.row + number * self.config.partials.rows)
            self.prefetch(part)
            runs = [run for row in accumulators[: self.rows_in_a_pass] for run in self._runs(row)]
            if self.config.split > 1:
                self._add_slices(part, runs, store)
            else:
                self._store(part, runs, store)
            return accumulators.rolled(self.rows_in_a_pass)

        lang.fold(self.config.passes, accumulators, one_pass, short=True)

    def _runs(self, row: Sequence[Value]) -> list[list[Value]]:
        """This lane's runs of columns in a row of fragments, in the order of `places`."""
        fragments = lang.Fragments("fp16", self.config.fragment)
        elements = [fragments.elements(fragment, self.config.subgroup_size) for fragment in row]
        bundles = parts(elements, len(row) // self.layout.count)
        return [run for bundle in bundles for run in self.layout.runs(bundle)]

    def _store(self, tile: Tile, runs: list[list[Value]], store: Store) -> None:
        for (row, column), values in zip(self.places, runs, strict=True):
            exists = lang.within(tile.row + row, self.problem.rows)
            store(tile.batch, tile.row + row, tile.column + column, values, exists)

    def _add_slices(self, tile: Tile, runs: list[list[Value]], store: Store) -> None:
        partials = self.config.partials
        shared = lang.Shared(partials.words, width=4)
        if self.config.passes > 1:
            lang.barrier()
        for (row, column), values in zip(self.places, runs, strict=True):
            shared.write(partials.word(self.slice, row, column), values)
        lang.barrier()
        partials.finish(self.problem, shared, tile, store)
