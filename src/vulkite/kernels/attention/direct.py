"""Scores that never leave the registers: a fragment of sums becomes the next product's left one.

A subgroup owns some queries and a slice of the keys. The slices meet once, in shared memory.
"""

import itertools
import math
from dataclasses import dataclass

from vulkite import lang, sizes
from vulkite.graph.node import FLOAT16
from vulkite.kernels.attention.heads import LOWEST, Head, combined
from vulkite.kernels.holding import Holding, holding, looked_up, parts
from vulkite.kernels.job import Job
from vulkite.kernels.tensors import VECTOR, Tensor
from vulkite.lang import Value
from vulkite.sizes import Size


@dataclass(frozen=True)
class Config:
    core: str
    tile: tuple[int, int]  # Fragments of one subgroup's scores, along keys and queries.
    subgroups: int  # Along queries.
    split: int


class _Shapes:
    """`held` is how a lane holds queries, keys and scores, and `values` how it holds those."""

    def __init__(self, job: Job, side: int) -> None:
        self.side, self.lanes = side, job.target.device.subgroup_size
        assert job.target.layouts is not None
        layout = job.target.layouts.left
        depth, width = (sizes.evaluate(job.inputs[i].shape[-1]) for i in (0, 2))
        self.held = holding(layout, side, self.lanes, 8 if depth > side else VECTOR)
        self.values = holding(
            layout.transposed(side), side, self.lanes, 8 if width > 32 else VECTOR
        )
        self.depth = depth + -depth % self.held.order.size
        self.width = width + -width % self.values.order.size
        self.stride = self.width + VECTOR  # A row of results ends in its maximum and its total.

    def rows(self, config: Config) -> int:
        return self.side * config.tile[1] * config.subgroups


def candidates(job: Job) -> list[Config]:
    target, shape = job.target, job.target.device.matrix_shape("fp16")
    if job.dtype != "fp16" or not (shape and target.layouts):
        return []
    if len(set(shape)) > 1 or len(set(target.layouts)) > 1:  # Sums could not become operands.
        return []
    shapes, times = _Shapes(job, shape[0]), {}
    latency, work = target.costs.attention.latency, target.costs.attention.work
    register_file = target.costs.occupancy.registers
    heads = job.estimate(sizes.product(job.node.shape[:-2]))
    queries, keys = job.estimate(job.node.shape[-2]), job.estimate(job.inputs[1].shape[-2])
    for across, down, subgroups, split in itertools.product(
        (1, 2, 4), (1, 2), (1, 2, 4), range(1, 9)
    ):
        config = Config("direct", (across, down), subgroups, split)
        rows, threads = shapes.rows(config), subgroups * split * shapes.lanes
        loads = (shapes.depth + shapes.width) * across
        registers = 30 + loads // 2 + down * (shapes.depth // 4 + shapes.width // 2 + 8 * across)
        fits = registers <= min(target.registers + 16, register_file // threads)
        if fits and target.allows(threads, 4 * split * rows * shapes.stride):
            groups = heads * math.ceil(queries / rows)
            warps = math.ceil(groups / target.cores) * subgroups * split
            waves = math.ceil(warps * shapes.lanes * registers / register_file)
            turns, results = math.ceil(keys / (shapes.side * across * split)), down * shapes.width
            each_wait = down * (latency.load * loads + latency.fragment * across)
            waits = turns * (latency.iteration + each_wait) + latency.result * results / split
            each_work = work.load * loads + work.fragment * across * down
            works = turns * (work.iteration + each_work) + work.result * results
            times[config] = waves * waits + warps * works
    return sorted(times, key=times.__getitem__)


def run(job: Job, config: Config) -> None:
    subgroup, (across, down) = _Subgroup(job, config), config.tile
    shapes, head, own = subgroup.shapes, subgroup.head, len(subgroup.held.lines)
    query_words = subgroup.fetch_queries()
    outputs = len(subgroup.ranks) * shapes.width // shapes.side
    # For each fragment of queries: its rows' maxima, their totals, and the outputs so far.
    start = ([lang.as_value(LOWEST)] * own + [lang.as_value(0.0)] * (own + outputs)) * down
    first_words = subgroup.fetch_turn(0)
    queries = [subgroup.filled("left", subgroup.held, words) for words in query_words]

    def step(turn: Size, state: list[Value]) -> list[Value]:
        following, new = subgroup.fetch_turn(turn + 1), []
        keys, values = subgroup.keys_and_values(state[len(start) :])
        for row, query, old in zip(subgroup.first_rows, queries, parts(state[: len(start)], down)):
            pairs = zip(keys, subgroup.first_keys(turn))
            scores = [subgroup.scores(query, row, *pair) for pair in pairs]
            new += subgroup.absorb(old, scores, values)
        return new + following

    turns = sizes.ceil_div(head.keys, shapes.side * across * config.split)
    state = lang.fold(turns, start + first_words, step, short=True)
    results = _Results(shapes, config, subgroup.lane)
    for row, final in zip(subgroup.first_rows, parts(state[: len(start)], down)):
        totals = [subgroup.across_lanes("add", total) for total in final[own : 2 * own]]
        results.put(subgroup.slice, row + subgroup.line, final[:own], totals, final[2 * own :])
    lang.barrier()
    results.finish(head, config.subgroups * config.split * shapes.lanes)


class _Subgroup:
    """One lane's part in it. `line` and `place` are its corner in a fragment of scores."""

    def __init__(self, job: Job, config: Config) -> None:
        shape, count = job.target.device.matrix_shape("fp16"), config.subgroups * config.split
        assert shape is not None
        self.job, self.config, self.fragments = job, config, lang.Fragments("fp16", shape)
        self.shapes = shapes = _Shapes(job, shape[0])
        self.head = Head(job, shapes.rows(config), count * shapes.lanes)
        self.held, self.lane = shapes.held, lang.lane_number(shapes.lanes)
        self.slice, number = sizes.divide(lang.subgroup_number(count), config.subgroups)
        down = config.tile[1]
        self.first_rows = [(number * down + i) * shapes.side for i in range(down)]
        self.line = self.held.corner(self.lane)[0]
        self.place = looked_up(self.held.place_of[:, 0], self.lane)
        self.ranks = [self.held.lines.index(line) for line in self.held.line_of[0]]  # By element.

    def first_keys(self, turn: Size) -> list[Size]:
        first = (turn * self.config.split + self.slice) * self.config.tile[0]
        return [(first + j) * self.shapes.side for j in range(self.config.tile[0])]

    def fetch_queries(self) -> list[list[Value]]:
        rows = (self.head.first_query + row for row in self.first_rows)
        return [self._fetch(self.job.inputs[0], self.held, row, self.shapes.depth) for row in rows]

    def fetch_turn(self, turn: Size) -> list[Value]:
        """The words of its keys, and then of its values."""
        (_, keys, values, *_), shapes, words = self.job.inputs, self.shapes, []
        for x, held, length in (
            (keys, self.held, shapes.depth),
            (values, shapes.values, shapes.width),
        ):
            for first in self.first_keys(turn):
                words += self._fetch(x, held, first, length)
        return words

    def _fetch(self, x: Tensor, held: Holding, first: Size, length: int) -> list[Value]:
        """A fragment's worth of rows, whole, as this lane's words."""
        line, start = held.corner(self.lane)
        places = itertools.product(range(0, length, held.order.size), held.lines)
        runs = (self.head.run(x, first + line + y, start + at, held.run) for at, y in places)
        return [word for values in runs for word in lang.pack(values, FLOAT16)]

    def filled(self, use: str, held: Holding, words: list[Value]) -> list[Value]:
        values = lang.unpacked(words, FLOAT16)
        bundles = map(held.elements, parts(values, len(values) // (held.run * len(held.lines))))
        return [self.fragments.of_elements(use, own) for bundle in bundles for own in bundle]

    def keys_and_values(self, words: list[Value]) -> tuple[list[list[Value]], list[list[Value]]]:
        shapes, across = self.shapes, self.config.tile[0]
        middle = len(words) * shapes.depth // (shapes.depth + shapes.width)
        return (
            [self.filled("right", self.held, some) for some in parts(words[:middle], across)],
            [self.filled("right", shapes.values, some) for some in parts(words[middle:], across)],
        )

    def scores(self, queries: list[Value], row: Size, keys: list[Value], key: Size) -> list[Value]:
        """This lane's elements of the fragment that begins at this row and key."""
        total = self.fragments.zeros()
        for left, right in zip(queries, keys):
            total = self.fragments.multiply_add(left, right, total)
        products = self.fragments.elements(total, self.shapes.lanes)
        places = zip(self.held.line_of[0].tolist(), self.held.place_of[0].tolist())
        return [
            self.head.score(row + self.line + y, key + self.place + x, product)
            for (y, x), product in zip(places, products)
        ]

    def absorb(
        self, old: list[Value], scores: list[list[Value]], values: list[list[Value]]
    ) -> list[Value]:
        """The maxima, totals and outputs of a fragment of queries, after some more keys."""
        fragments, ranks, own = self.fragments, self.ranks, len(self.held.lines)
        mine = (combined("max", [old[r], *_of_row(scores, ranks, r)]) for r in range(own))
        highest = [self.across_lanes("max", each) for each in mine]
        fades = [lang.apply("exp", a - b) for a, b in zip(old, highest)]
        weights = [[lang.apply("exp", x - highest[r]) for x, r in zip(s, ranks)] for s in scores]
        new = list(highest)
        for r, fade in enumerate(fades):
            new.append(old[own + r] * fade + combined("add", _of_row(weights, ranks, r)))
        lefts = [fragments.of_elements("left", block) for block in weights]
        for so_far, rights in zip(parts(old[2 * own :], len(values[0])), zip(*values)):
            total = fragments.of_elements("sum", [x * fades[r] for x, r in zip(so_far, ranks)])
            for left, right in zip(lefts, rights):
                total = fragments.multiply_add(left, right, total)
            new += fragments.elements(total, self.shapes.lanes)
        return new

    def across_lanes(self, op: str, value: Value) -> Value:
        """Combined over the lanes that hold the same row."""
        for bit in (1 << n for n in range(self.shapes.lanes.bit_length() - 1)):
            if self.held.place_of[bit, 0]:
                value = lang.apply(op, value, lang.from_lane(value, bit))
        return value


def _of_row(blocks: list[list[Value]], ranks: list[int], rank: int) -> list[Value]:
    return [value for block in blocks for value, own in zip(block, ranks) if own == rank]


class _Results:
    """Each slice's outputs in shared memory, as [slice][row][column]."""

    def __init__(self, shapes: _Shapes, config: Config, lane: Size) -> None:
        self.shapes, self.shape = shapes, (config.split, shapes.rows(config), shapes.stride)
        held, order = shapes.held, shapes.values.order
        self.column = looked_up(order[0, held.place_of[:, 0]], lane)
        self.places = [
            (int(y), first + int(columns[x]))
            for first in range(0, shapes.width, order.size)
            for columns in order
            for y, x in zip(held.line_of[0], held.place_of[0])
        ]
        in_vectors = all((y, x ^ i) in self.places for y, x in self.places for i in range(VECTOR))
        self.shared = lang.Shared(math.prod(self.shape), VECTOR if in_vectors else 1)

    def put(
        self,
        slice: Size,
        row: Size,
        highest: list[Value],
        totals: list[Value],
        outputs: list[Value],
    ) -> None:
        by_place, width = dict(zip(self.places, outputs)), self.shared.memory.width
        for y, x in (place for place in by_place if place[1] % width == 0):
            word = sizes.ravel([slice, row + y, self.column + x], self.shape)
            self.shared.write(word, [by_place[y, x + i] for i in range(width)])
        with lang.when(lang.within(self.column, 1)):
            for y, *pair in zip(self.shapes.held.lines, highest, totals):
                self.shared.write(
                    sizes.ravel([slice, row + y, self.shapes.width], self.shape), pair * 2
                )

    def finish(self, head: Head, threads: int) -> None:
        (slices, rows, _), width = self.shape, self.shapes.width

        def read(row: Size, column: Size) -> list[list[Value]]:
            words = (sizes.ravel([slice, row, column], self.shape) for slice in range(slices))
            return [self.shared.read(word, VECTOR, lang.FLOAT) for word in words]

        def finish_vector(turn: Size, state: list[Value]) -> list[Value]:
            row, column = sizes.divide((turn * threads + head.thread) * VECTOR, width)
            with lang.when(lang.within(row, rows)):
                maxima, totals, *_ = zip(*read(row, width))
                highest = combined("max", maxima)
                fades = [lang.apply("exp", each - highest) for each in maxima]
                total, *sums = (
                    combined("add", map(Value.__mul__, fades, each))
                    for each in (totals, *zip(*read(row, column)))
                )
                factor = head.factor(highest, total)
                head.write(row, column, [each * factor for each in sums])
            return state

        lang.fold(math.ceil(rows * width / VECTOR / threads), [], finish_vector, short=True)
