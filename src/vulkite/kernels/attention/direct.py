"""Scores that never leave the registers: a fragment of sums becomes the next product's left one.

A subgroup owns some queries and a slice of the keys. The slices meet once, in shared memory.
"""

import itertools
import math
from dataclasses import dataclass

from vulkite import lang, sizes
from vulkite.graph.node import FLOAT16
from vulkite.kernels.attention.heads import LOWEST, SMALLEST_TOTAL, Head, combined
from vulkite.kernels.holding import Holding, holding, looked_up, parts, transposed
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
        layout = job.target.device.matrix_layouts("fp16")[0]
        depth, width = (sizes.evaluate(job.inputs[i].shape[-1]) for i in (0, 2))
        self.held = holding(layout, side, self.lanes, 8 if depth > side else VECTOR)
        self.values = holding(
            transposed(layout, side), side, self.lanes, 8 if width > 32 else VECTOR
        )
        self.depth = depth + -depth % self.held.order.size
        self.width = width + -width % self.values.order.size
        self.stride = self.width + VECTOR  # A row of results ends in its maximum and its total.

    def rows(self, config: Config) -> int:
        return self.side * config.tile[1] * config.subgroups


def candidates(job: Job) -> list[Config]:
    target, shape = job.target, job.target.device.matrix_shape(job.dtype)
    if not shape or len(set(shape)) > 1 or len({*target.device.matrix_layouts(job.dtype)}) != 1:
        return []
    shapes, times = _Shapes(job, shape[0]), {}
    heads = job.estimate(sizes.product(job.node.shape[:-2]))
    queries, keys = job.estimate(job.node.shape[-2]), job.estimate(job.inputs[1].shape[-2])
    for across, down, subgroups, split in itertools.product(
        (1, 2, 4), (1, 2), (1, 2, 4), range(1, 9)
    ):
        config = Config("direct", (across, down), subgroups, split)
        rows, threads = shapes.rows(config), subgroups * split * shapes.lanes
        loads = (shapes.depth + shapes.width) * across
        registers = 30 + loads // 2 + down * (shapes.depth // 4 + shapes.width // 2 + 8 * across)
        fits = registers <= min(target.registers + 16, 65536 // threads)
        if fits and target.allows(threads, 4 * split * rows * shapes.stride):
            groups = heads * math.ceil(queries / rows)
            warps = math.ceil(groups / target.cores) * subgroups * split
            waves = math.ceil(warps * shapes.lanes * registers / 65536)
            turns, results = math.ceil(keys / (shapes.side * across * split)), down * shapes.width
            # Nanoseconds, fitted on an H100: what each wave waits for, and what each warp does.
            waits = turns * (133 + down * (0.44 * loads + 53 * across)) + 25 * results / split
            work = turns * (0.46 * loads + 13 * across * down) + 1.7 * results
            times[config] = waves * waits + warps * work
    return sorted(times, key=times.__getitem__)


def run(job: Job, config: Config) -> None:
    shape = job.target.device.matrix_shape("fp16")
    assert shape is not None
    shapes, fragments, (across, down) = (
        _Shapes(job, shape[0]),
        lang.Fragments("fp16", shape),
        config.tile,
    )
    held, side, count = shapes.held, shapes.side, config.subgroups * config.split
    head, lane = (
        Head(job, shapes.rows(config), count * shapes.lanes),
        lang.lane_number(shapes.lanes),
    )
    slice, subgroup = sizes.divide(lang.subgroup_number(count), config.subgroups)
    first_rows, own = [(subgroup * down + i) * side for i in range(down)], len(held.lines)
    line, place = held.corner(lane)[0], looked_up(held.place_of[:, 0], lane)
    ranks = [held.lines.index(each) for each in held.line_of[0]]

    def fetch(x: Tensor, how: Holding, first: Size, length: int) -> list[Value]:
        """A fragment's worth of rows, whole, as this lane's words."""
        line, start = how.corner(lane)
        places = itertools.product(range(0, length, how.order.size), how.lines)
        runs = (head.run(x, first + line + each, start + at, how.run) for at, each in places)
        return [word for values in runs for word in lang.pack(values, FLOAT16)]

    def filled(use: str, how: Holding, words: list[Value]) -> list[Value]:
        values = lang.unpacked(words, FLOAT16)
        bundles = parts(values, len(values) // (how.run * len(how.lines)))
        return [fragments.of_elements(use, own) for runs in bundles for own in how.elements(runs)]

    def first_keys(turn: Size) -> list[Size]:
        return [((turn * config.split + slice) * across + j) * side for j in range(across)]

    def fetch_turn(turn: Size) -> list[Value]:
        kinds = (job.inputs[1], held, shapes.depth), (job.inputs[2], shapes.values, shapes.width)
        return [
            w
            for x, how, length in kinds
            for first in first_keys(turn)
            for w in fetch(x, how, first, length)
        ]

    def across_lanes(op: str, value: Value) -> Value:
        for bit in (1 << n for n in range(shapes.lanes.bit_length() - 1)):
            if held.place_of[bit, 0]:
                value = lang.apply(op, value, lang.from_lane(value, bit))
        return value

    def scores(i: int, keys: list[Value], first_key: Size) -> list[Value]:
        total = fragments.zeros()
        for query, key in zip(queries[i], keys):
            total = fragments.multiply_add(query, key, total)
        places = zip(
            held.line_of[0].tolist(),
            held.place_of[0].tolist(),
            fragments.elements(total, shapes.lanes),
        )
        return [
            head.score(first_rows[i] + line + y, first_key + place + x, product)
            for y, x, product in places
        ]

    def step(turn: Size, state: list[Value]) -> list[Value]:
        """For each fragment of queries, its maxima, totals and outputs; then the fetched words."""
        words, split_at = (
            state[down * len(start) :],
            across * shapes.depth * side // 2 // shapes.lanes,
        )
        following, new = fetch_turn(turn + 1), []
        keys = [filled("right", held, some) for some in parts(words[:split_at], across)]
        values = [filled("right", shapes.values, some) for some in parts(words[split_at:], across)]
        for i, old in enumerate(parts(state[: down * len(start)], down)):
            blocks = [scores(i, *pair) for pair in zip(keys, first_keys(turn))]
            highest = [
                across_lanes("max", combined("max", [old[r], *_of_row(blocks, ranks, r)]))
                for r in range(own)
            ]
            fades = [lang.apply("exp", a - b) for a, b in zip(old, highest)]
            weights = [
                [lang.apply("exp", x - highest[r]) for x, r in zip(block, ranks)]
                for block in blocks
            ]
            new += highest
            new += (
                old[own + r] * fades[r] + combined("add", _of_row(weights, ranks, r))
                for r in range(own)
            )
            lefts = [fragments.of_elements("left", block) for block in weights]
            for so_far, rights in zip(parts(old[2 * own :], shapes.width // side), zip(*values)):
                total = fragments.of_elements("sum", [x * fades[r] for x, r in zip(so_far, ranks)])
                for left, right in zip(lefts, rights):
                    total = fragments.multiply_add(left, right, total)
                new += fragments.elements(total, shapes.lanes)
        return new + following

    words = [
        fetch(job.inputs[0], held, head.first_query + first, shapes.depth) for first in first_rows
    ]
    start = [lang.as_value(LOWEST)] * own + [lang.as_value(0.0)] * (
        own + len(ranks) * shapes.width // side
    )
    state = start * down + fetch_turn(0)
    queries = [filled("left", held, some) for some in words]
    state = lang.fold(
        sizes.ceil_div(head.keys, side * across * config.split), state, step, short=True
    )
    results = _Results(shapes, config, lane)
    for first, final in zip(first_rows, parts(state[: down * len(start)], down)):
        totals = [across_lanes("add", total) for total in final[own : 2 * own]]
        results.put(slice, first + line, final[:own], totals, final[2 * own :])
    lang.barrier()
    results.finish(head, count * shapes.lanes)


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
                fades = [lang.apply("exp", each - combined("max", maxima)) for each in maxima]
                total, *sums = (
                    combined("add", map(Value.__mul__, fades, each))
                    for each in (totals, *zip(*read(row, column)))
                )
                factor = 1 / lang.apply("max", total, SMALLEST_TOTAL)
                head.write(row, column, [each * factor for each in sums])
            return state

        lang.fold(math.ceil(rows * width / VECTOR / threads), [], finish_vector, short=True)
