"""Flash attention whose scores never leave the registers.

A fragment of scores is the next product's left operand as it lies. A subgroup owns some queries and
a slice of the keys, and the slices of that split-K meet once, in shared memory.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vulkite import lang, sizes
from vulkite.graph.node import FLOAT16
from vulkite.kernels.access.tensors import VECTOR, Tensor
from vulkite.kernels.attention.heads import LOWEST, Head, combined, exp_below
from vulkite.kernels.common.fragments import RelabelledLayout, looked_up, parts, relabelled
from vulkite.kernels.common.job import Job
from vulkite.lang import RegisterTile, Value
from vulkite.sizes import Size


@dataclass(frozen=True)
class Config:
    core: str
    tile: tuple[int, int]  # Fragments of one subgroup's scores, along keys and queries.
    subgroups: int  # Along queries.
    split: int


class _Shapes:
    """`layout` is how a lane holds queries, keys and scores. Values lie the other way round."""

    def __init__(self, job: Job, side: int) -> None:
        assert job.target.layouts is not None
        layout = job.target.layouts.left
        depth, width = (sizes.evaluate(job.inputs[i].shape[-1]) for i in (0, 2))
        self.side = side
        self.lanes = job.target.device.subgroup_size
        self.layout = relabelled(layout, side, self.lanes, 8 if depth > side else VECTOR)
        self.value_layout = relabelled(
            layout.transposed(side), side, self.lanes, 8 if width > 32 else VECTOR
        )
        self.depth = depth + -depth % self.layout.order.size
        self.width = width + -width % self.value_layout.order.size
        self.stride = self.width + VECTOR  # A row of outputs ends in its row max and its row sum.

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
            trips, results = math.ceil(keys / (shapes.side * across * split)), down * shapes.width
            each_wait = down * (latency.load * loads + latency.fragment * across)
            waits = trips * (latency.iteration + each_wait) + latency.result * results / split
            each_work = work.load * loads + work.fragment * across * down
            works = trips * (work.iteration + each_work) + work.result * results
            times[config] = waves * waits + warps * works
    return sorted(times, key=times.__getitem__)


_Runs = list[list[Value]]  # A lane's words of one fragment's worth of rows, a run at a time.


class _Loaded(NamedTuple):
    """For each fragment of one trip's keys."""

    keys: list[_Runs]
    values: list[_Runs]


class _Softmax(NamedTuple):
    """A lane's part of the online softmax of one fragment of queries."""

    row_max: list[Value]  # For each of its rows.
    row_sum: list[Value]  # Of its own weights only, until the loop ends.
    outputs: RegisterTile  # Its elements of each fragment of the output, not yet divided.


def run(job: Job, config: Config) -> None:
    subgroup = _Subgroup(job, config)
    shapes = subgroup.shapes
    query_runs = subgroup.load_queries()
    start = [subgroup.empty_softmax() for _ in subgroup.first_rows]
    in_flight = [subgroup.load(0)]
    queries = [subgroup.operands("left", shapes.layout, runs) for runs in query_runs]

    def step(
        trip: lang.Trip[_Loaded], state: list[_Softmax]
    ) -> tuple[list[_Softmax], _Loaded | None]:
        following = trip.load_ahead()
        keys = [subgroup.operands("right", shapes.layout, runs) for runs in trip.loaded.keys]
        values = RegisterTile(
            subgroup.operands("right", shapes.value_layout, runs) for runs in trip.loaded.values
        )
        updated = []
        for first_row, query, softmax in zip(subgroup.first_rows, queries, state):
            scores = RegisterTile(
                subgroup.scores(query, first_row, key, first_key)
                for key, first_key in zip(keys, subgroup.first_keys(trip.number))
            )
            updated.append(subgroup.online_softmax(softmax, scores, values))
        return updated, following

    trip_count = sizes.ceil_div(subgroup.head.keys, shapes.side * config.tile[0] * config.split)
    final = lang.pipelined(
        trip_count, start, step, subgroup.load, in_flight, drain=False, short=True
    )
    slices = _Slices(shapes, config, subgroup.lane)
    for first_row, softmax in zip(subgroup.first_rows, final):
        row_sum = [subgroup.across_lanes("add", own) for own in softmax.row_sum]
        slices.put(subgroup.slice, first_row + subgroup.line, softmax._replace(row_sum=row_sum))
    lang.barrier()
    slices.merge(subgroup.head, config.subgroups * config.split * shapes.lanes)


class _Subgroup:
    """One lane's part in it. `line` and `place` are the lane's corner in a fragment of scores."""

    def __init__(self, job: Job, config: Config) -> None:
        shape = job.target.device.matrix_shape("fp16")
        assert shape is not None
        self.config = config
        self.query, self.key, self.value = job.inputs[:3]
        self.fragments = lang.Fragments("fp16", shape)
        self.shapes = shapes = _Shapes(job, shape[0])
        self.layout = layout = shapes.layout
        count = config.subgroups * config.split
        self.head = Head(job, shapes.rows(config), count * shapes.lanes)
        self.lane = lang.lane_number(shapes.lanes)
        self.slice, number = sizes.divide(lang.subgroup_number(count), config.subgroups)
        down = config.tile[1]
        self.first_rows = [(number * down + i) * shapes.side for i in range(down)]
        self.line = layout.corner(self.lane)[0]
        self.place = looked_up(layout.place_of[:, 0], self.lane)
        # For each of the lane's elements of a fragment, which of the lane's rows it is in.
        self.row_of = [layout.lines.index(line) for line in layout.line_of[0]]

    def first_keys(self, trip: Size) -> list[Size]:
        across = self.config.tile[0]
        first = (trip * self.config.split + self.slice) * across
        return [(first + j) * self.shapes.side for j in range(across)]

    def load_queries(self) -> list[_Runs]:
        rows = (self.head.first_query + row for row in self.first_rows)
        return [self._load(self.query, self.layout, row, self.shapes.depth) for row in rows]

    def load(self, trip: Size) -> _Loaded:
        shapes = self.shapes
        rows = self.first_keys(trip)
        return _Loaded(
            keys=[self._load(self.key, shapes.layout, row, shapes.depth) for row in rows],
            values=[self._load(self.value, shapes.value_layout, row, shapes.width) for row in rows],
        )

    def _load(self, x: Tensor, layout: RelabelledLayout, first_row: Size, length: int) -> _Runs:
        line, start = layout.corner(self.lane)
        return [
            lang.pack(self.head.run(x, first_row + line + y, start + at, layout.run), FLOAT16)
            for at in range(0, length, layout.order.size)
            for y in layout.lines
        ]

    def operands(self, use: str, layout: RelabelledLayout, words: _Runs) -> list[Value]:
        """The fragments along those rows."""
        runs = [lang.unpacked(run, FLOAT16) for run in words]
        bundles = map(layout.elements, parts(runs, len(runs) // len(layout.lines)))
        return [self.fragments.of_elements(use, own) for bundle in bundles for own in bundle]

    def scores(
        self, query: list[Value], first_row: Size, key: list[Value], first_key: Size
    ) -> list[Value]:
        """This lane's elements of one fragment of `query @ key.T`, scaled and masked."""
        products = self._plus_product(self.fragments.zeros(), query, key)
        places = zip(self.layout.line_of[0].tolist(), self.layout.place_of[0].tolist())
        return [
            self.head.score(first_row + self.line + y, first_key + self.place + x, product)
            for (y, x), product in zip(places, products)
        ]

    def empty_softmax(self) -> _Softmax:
        rows = len(self.layout.lines)
        lowest = lang.as_value(LOWEST)
        zero = lang.as_value(0.0)
        outputs = RegisterTile.full(self.shapes.width // self.shapes.side, len(self.row_of), zero)
        return _Softmax([lowest] * rows, [zero] * rows, outputs)

    def online_softmax(self, old: _Softmax, scores: RegisterTile, values: RegisterTile) -> _Softmax:
        """After more keys. For each fragment of them, `scores` and `values` have a row.

        row_max = max(old.row_max, max(scores))
        rescale = exp(old.row_max - row_max)
        weights = exp(scores - row_max)
        row_sum = old.row_sum * rescale + sum(weights)
        outputs = old.outputs * rescale + weights @ values
        """
        rows = range(len(self.layout.lines))
        row_max = [
            self.across_lanes("max", combined("max", [old.row_max[i], *self._row(scores, i)]))
            for i in rows
        ]
        rescale = [exp_below(old.row_max[i], row_max[i]) for i in rows]
        weights = scores.map(exp_below, [row_max[i] for i in self.row_of])
        row_sum = [
            old.row_sum[i] * rescale[i] + combined("add", self._row(weights, i)) for i in rows
        ]
        lefts = [self.fragments.of_elements("left", elements) for elements in weights]
        outputs = []
        for elements, rights in zip(old.outputs, values.columns()):
            rescaled = [element * rescale[i] for element, i in zip(elements, self.row_of)]
            accumulator = self.fragments.of_elements("sum", rescaled)
            outputs.append(self._plus_product(accumulator, lefts, rights))
        return _Softmax(row_max, row_sum, RegisterTile(outputs))

    def across_lanes(self, op: str, value: Value) -> Value:
        """Combined over the lanes that hold the same row."""
        for bit in (1 << n for n in range(self.shapes.lanes.bit_length() - 1)):
            if self.layout.place_of[bit, 0]:
                value = lang.apply(op, value, lang.from_lane(value, bit))
        return value

    def _plus_product(
        self, accumulator: Value, lefts: Sequence[Value], rights: Sequence[Value]
    ) -> list[Value]:
        """This lane's elements of `accumulator + lefts @ rights`."""
        for left, right in zip(lefts, rights, strict=True):
            accumulator = self.fragments.multiply_add(left, right, accumulator)
        return self.fragments.elements(accumulator, self.shapes.lanes)

    def _row(self, fragments: RegisterTile, row: int) -> list[Value]:
        """From this lane's elements of some fragments, those in one of its rows."""
        return [x for elements in fragments for x, i in zip(elements, self.row_of) if i == row]


class _Slices:
    """Each slice's softmax in shared memory, as [slice][row][column]."""

    def __init__(self, shapes: _Shapes, config: Config, lane: Size) -> None:
        layout = shapes.layout
        order = shapes.value_layout.order
        self.shapes = shapes
        self.shape = config.split, shapes.rows(config), shapes.stride
        self.column = looked_up(order[0, layout.place_of[:, 0]], lane)
        self.places = [  # Of a lane's outputs, from its corner.
            (int(y), first + int(columns[x]))
            for first in range(0, shapes.width, order.size)
            for columns in order
            for y, x in zip(layout.line_of[0], layout.place_of[0])
        ]
        in_vectors = all((y, x ^ i) in self.places for y, x in self.places for i in range(VECTOR))
        self.shared = lang.Shared(math.prod(self.shape), VECTOR if in_vectors else 1)

    def put(self, slice: Size, row: Size, softmax: _Softmax) -> None:
        outputs = dict(zip(self.places, itertools.chain(*softmax.outputs)))
        width = self.shared.memory.width
        for y, x in (place for place in outputs if place[1] % width == 0):
            word = sizes.ravel([slice, row + y, self.column + x], self.shape)
            self.shared.write(word, [outputs[y, x + i] for i in range(width)])
        lines = self.shapes.layout.lines
        with lang.when(lang.within(self.column, 1)):
            for y, row_max, row_sum in zip(lines, softmax.row_max, softmax.row_sum):
                word = sizes.ravel([slice, row + y, self.shapes.width], self.shape)
                self.shared.write(word, [row_max, row_sum] * 2)  # A whole vector.

    def merge(self, head: Head, threads: int) -> None:
        """Rescale the slices to one row max, add them up, divide, and store."""
        slices, rows, _ = self.shape
        width = self.shapes.width

        def read(row: Size, column: Size) -> RegisterTile:
            words = (sizes.ravel([slice, row, column], self.shape) for slice in range(slices))
            return RegisterTile(self.shared.read(word, VECTOR, lang.FLOAT) for word in words)

        def merge_vector(trip: Size) -> None:
            row, column = sizes.divide((trip * threads + head.thread) * VECTOR, width)
            with lang.when(lang.within(row, rows)):
                maxima, sums, *_ = read(row, width).columns()
                row_max = combined("max", maxima)
                rescale = [exp_below(each, row_max) for each in maxima]
                partials = read(row, column)
                row_sum = _dot(rescale, sums)
                outputs = [_dot(rescale, each) for each in partials.columns()]
                factor = head.factor(row_max, row_sum)
                head.write(row, column, [output * factor for output in outputs])

        lang.loop(math.ceil(rows * width / VECTOR / threads), merge_vector, short=True)


def _dot(lefts: Sequence[Value], rights: Sequence[Value]) -> Value:
    return combined("add", (left * right for left, right in zip(lefts, rights)))
