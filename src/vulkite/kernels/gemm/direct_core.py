"""Cooperative matrices that are filled straight from memory, where the driver's layout is known.

No operand passes through shared memory, and subgroups wait for each other only to add slices of K.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from vulkite import lang, sizes
from vulkite.graph.node import FLOAT16
from vulkite.kernels.gemm import deviations
from vulkite.kernels.gemm.problems import Problem
from vulkite.kernels.gemm.tiles import Partials, SubgroupTiles, Tile
from vulkite.kernels.holding import Holding, holding, parts
from vulkite.kernels.tensors import VECTOR, Constant
from vulkite.lang import Value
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


class _Holdings(NamedTuple):
    left: Holding
    right: Holding
    sum: Holding


def _holdings(target: Target, columns_in_a_run: int = VECTOR) -> _Holdings:
    device, shape = target.device, target.device.matrix_shape("fp16")
    assert shape is not None and target.layouts is not None
    (_, columns, depth), (left, right, total) = shape, target.layouts
    return _Holdings(
        holding(left, depth, device.subgroup_size, _HALVES_IN_A_LOAD),
        holding(right, depth, device.subgroup_size, 1),
        holding(total, columns, device.subgroup_size, columns_in_a_run),
    )


def suits(problem: Problem) -> bool:
    """Given that `matrix_core` does. No layout is known for int8, which gained nothing from one."""
    fixed = isinstance(problem.weight, Constant) and isinstance(problem.depth, int)
    return fixed and problem.dtype == "fp16" and problem.target.layouts is not None


def moment_words(target: Target, config: Config) -> int:
    """Of shared memory for each row, where the lanes that hold it add up its deviation."""
    return 2 * (config.split * _holdings(target).left.sharers + 1)  # Padded across the banks.


def arranged(
    target: Target, tile: tuple[int, int], subgroups: tuple[int, int], split: int, ahead: int
) -> Iterator[Config]:
    """The configuration with these choices, if there is one."""
    fragment, lanes = target.device.matrix_shape("fp16"), target.device.subgroup_size
    if not fragment or tile[0] % _holdings(target).sum.count:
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


def run(problem: Problem, config: Config, tile: Tile) -> None:
    (across, down), fragments = config.tile, lang.Fragments("fp16", config.fragment)
    held = _holdings(problem.target, _HALVES_IN_A_LOAD)
    # Wide stores change the weights' order, which the variants for open sizes should share.
    narrow = config.split > 1 or problem.job.out.itemsize > 2 or problem.job.dimensions
    if narrow or across % held.sum.count:
        held = _holdings(problem.target)
    lane, (slice, row, column) = lang.lane_number(config.subgroup_size), config.place()
    chunk, (line, start) = held.left.order.size, held.left.corner(lane)
    rows = [row + i * config.row_stride + line + y for i in range(down) for y in held.left.lines]
    safe_rows = [sizes.minimum(tile.row + each, problem.rows - 1) for each in rows]
    weights = _weights(problem, across, held, tile.batch, tile.column + column, lane)
    count, left_words = across * down, len(rows) * held.left.run // 2

    def fetch(turn: Size) -> list[Value]:
        number = turn * config.split + slice
        k = number * chunk + start
        runs = (problem.left(tile.batch, each, k, held.left.run) for each in safe_rows)
        return lang.pack([*itertools.chain(*runs, *weights(number))], FLOAT16)

    def multiply(state: list[Value], words: list[Value]) -> list[Value]:
        """The state is the sums, and then any moments of the rows."""
        sums, values = state[:count], lang.unpacked(words, FLOAT16)
        lefts = zip(*map(held.left.elements, parts(values[: 2 * left_words], down)))
        for left, right in zip(lefts, parts(values[2 * left_words :], held.left.count)):
            pairs = itertools.product(
                [fragments.of_elements("left", own) for own in left],
                [fragments.of_elements("right", own) for own in parts(right, across)],
            )
            sums = [fragments.multiply_add(*pair, total) for pair, total in zip(pairs, sums)]
        runs = parts(words[:left_words], len(rows))
        return sums + deviations.with_runs(problem, state[count:], runs)

    finish = _Finish(problem, config, tile, held.sum, lane)
    turns = math.ceil(sizes.evaluate(problem.depth) / (chunk * config.split))
    fetched = [fetch(turn) for turn in range(min(config.ahead, turns))]
    if config.passes == 1:
        finish.prefetch(tile)
    moments = [lang.as_value(0.0)] * (2 * len(rows) * problem.is_normed)
    state = _pipelined(turns, [fragments.zeros()] * count + moments, fetched, fetch, multiply)
    if moments:
        sharer = slice * held.left.sharers + start // held.left.run
        words = moment_words(problem.target, config)
        shared = lang.Shared(config.block[1] * words, width=2)
        with lang.when(lang.within(column, 1)):
            for each, pair in zip(rows, parts(state[count:], len(rows))):
                shared.write(each * words + 2 * sharer, pair)
        lang.barrier()
        read = partial(shared.read, count=words - 2, type=lang.FLOAT)
        deviations.supply(problem, tile, config.block[1], lambda each: read(each * words), 2)
    lang.fold(config.passes, state[:count], finish.one_pass, short=True)


def _pipelined(
    turns: int,
    state: list[Value],
    fetched: list[list[Value]],
    fetch: Callable[[Size], list[Value]],
    use: Callable[[list[Value], list[Value]], list[Value]],
) -> list[Value]:
    """`state = use(state, fetch(turn))` for each turn, of which the first are `fetched` already."""
    ahead, count = len(fetched), len(state)

    def lap(number: Size, carried: list[Value]) -> list[Value]:
        state, following = carried[:count], []
        for i, words in enumerate(parts(carried[count:], ahead)):
            state = use(state, words)
            following += fetch((number + 1) * ahead + i)
        return state + following

    carried = lang.fold(turns // ahead - 1, [*state, *itertools.chain(*fetched)], lap, short=True)
    state, queue = carried[:count], parts(carried[count:], ahead)
    for turn in range(turns - turns % ahead, turns + ahead):
        state = use(state, queue.pop(0))
        if turn < turns:
            queue.append(fetch(turn))
    return state


def _weights(
    problem: Problem, across: int, held: _Holdings, batch: Size, column: Size, lane: Size
) -> Callable[[Size], list[list[Value]]]:
    """From a chunk's number to this lane's elements of its fragments, by step and then column."""
    data, width = problem.constant_matrix(), held.sum.order.size
    chunk, (batches, columns, depth) = held.left.order.size, data.shape
    data = np.pad(data, [(0, 0), (0, -columns % width), (0, -depth % chunk)])
    data = data.reshape(batches, -1, width, data.shape[2] // chunk, chunk).swapaxes(2, 3)
    columns_of = held.sum.order[:, None, held.right.line_of]
    order = columns_of * chunk + held.left.order[:, held.right.place_of]
    # As [batch][bundle of columns][chunk][fragment of the bundle][step][lane][element].
    data = data.reshape(*data.shape[:3], -1).take(order, axis=-1)
    packed, batch = problem.job.constants.add(data), problem.weights_batch(batch)

    def load(number: Size, step: int, j: int) -> list[Value]:
        bundle = sizes.minimum(column // width + j // held.sum.count, data.shape[1] - 1)
        at = sizes.ravel([batch, bundle, number, j % held.sum.count, step, lane, 0], data.shape)
        values = packed.read(at, data.shape[-1], lang.within(number, data.shape[2]))
        return [lang.convert(value, lang.FLOAT) for value in values]  # They may be int8.

    order_of_use = [*itertools.product(range(held.left.count), range(across))]
    return lambda number: [load(number, *place) for place in order_of_use]


class _Finish:
    """Each lane stores its own runs of sums, unless slices of K must first be added up."""

    def __init__(
        self, problem: Problem, config: Config, tile: Tile, held: Holding, lane: Size
    ) -> None:
        self.problem, self.config, self.tile, self.held = problem, config, tile, held
        (self.slice, row, column), (line, start) = config.place(), held.corner(lane)
        self.places = [
            (row + i * config.row_stride + line + own, column + j * config.fragment[1] + start)
            for i in range(config.tile[1] // config.passes)
            for j in range(0, config.tile[0], held.count)
            for own in held.lines
        ]

    def prefetch(self, tile: Tile) -> None:
        if self.config.split > 1:
            self.config.partials.prefetch(self.problem, tile)
            return
        for row, column in self.places:
            self.problem.prefetch(tile.batch, tile.row + row, tile.column + column, self.held.run)

    def one_pass(self, number: Size, sums: list[Value]) -> list[Value]:
        """Finish the first rows of fragments, and bring the next ones' sums to the front."""
        problem, config, partials = self.problem, self.config, self.config.partials
        tile = self.tile._replace(row=self.tile.row + number * partials.rows)
        fragments, count = lang.Fragments("fp16", config.fragment), len(sums) // config.passes
        self.prefetch(tile)
        elements = [fragments.elements(total, config.subgroup_size) for total in sums[:count]]
        bundles = (elements[j : j + self.held.count] for j in range(0, count, self.held.count))
        runs = zip(self.places, itertools.chain(*map(self.held.runs, bundles)))
        if config.split == 1:
            for (row, column), values in runs:
                exists = lang.within(tile.row + row, problem.rows)
                problem.write(tile.batch, tile.row + row, tile.column + column, values, exists)
        else:
            shared = lang.Shared(partials.words, width=4)
            if config.passes > 1:
                lang.barrier()
            for (row, column), values in runs:
                shared.write(partials.word(self.slice, row, column), values)
            lang.barrier()
            partials.finish(problem, shared, tile)
        return sums[count:] + sums[-count:]
