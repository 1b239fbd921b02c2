"""Flash attention whose two products read shared memory, by plain FMA or cooperative matrices.

A workgroup owns a block of queries. The threads that share a query each keep some of its output.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from vulkite import lang, sizes
from vulkite.graph.node import FLOAT16, FLOAT32
from vulkite.kernels.access.tensors import VECTOR, Tensor
from vulkite.kernels.attention.heads import LOWEST, Head, combined, exp_below
from vulkite.kernels.common.job import Job
from vulkite.lang import Value
from vulkite.sizes import Size


@dataclass(frozen=True)
class Config:
    core: str  # "fma" or "matrix"
    queries: int
    keys: int
    sharers: int  # Threads for each query.


class _Plan:
    """Where each matrix lies in shared memory, in words. Rows are padded across the banks."""

    def __init__(self, job: Job, config: Config) -> None:
        self.dtype = FLOAT16 if config.core == "matrix" else FLOAT32
        self.per_word = lang.per_word(self.dtype)
        self.depth = _round_up(job.inputs[0].shape[-1], 16)
        self.width = _round_up(job.inputs[2].shape[-1], max(16, VECTOR * config.sharers))
        self.query = _Region(0, config.queries, self.depth // self.per_word)
        self.key = _Region(self.query.end, config.keys, self.depth // self.per_word)
        self.value = _Region(self.key.end, config.keys, self.width // self.per_word)
        self.weights = _Region(self.value.end, config.queries, config.keys // self.per_word)
        self.parts = _Region(self.weights.end, config.queries, VECTOR * config.sharers)
        products = max(config.keys, self.width) if config.core == "matrix" else 0
        self.product = _Region(self.parts.end, config.queries * bool(products), products)


class _Region:
    def __init__(self, start: int, rows: int, words: int) -> None:
        self.start = start
        self.rows = rows
        self.words = words
        self.stride = words + 4
        self.end = start + rows * self.stride

    def at(self, row: Size, word: Size) -> Size:
        return self.start + row * self.stride + word


def _round_up(size: Size, multiple: int) -> int:
    return sizes.evaluate(sizes.round_up(size, multiple))


def candidates(job: Job) -> list[Config]:
    target, device = job.target, job.target.device
    fragment = target.device.matrix_shape(job.dtype)
    rows = job.estimate(sizes.product(job.node.shape[:-1]))
    keys = job.estimate(job.inputs[1].shape[-2])
    configs = []
    for core, queries, block, sharers in itertools.product(
        ["fma", "matrix"][: 1 + bool(fragment)], (4, 16, 32), (8, 16, 32, 64), (2, 4, 8)
    ):
        config, threads = Config(core, queries, block, sharers), queries * sharers
        share = block // sharers
        if core == "matrix":
            whole = min(queries, block) >= 16 and threads % device.subgroup_size == 0 and share >= 8
        else:
            whole = share >= VECTOR
        fits = 4 * _Plan(job, config).product.end <= device.max_shared_bytes
        if whole and fits and threads <= device.max_threads:
            configs.append(config)

    def rank(c: Config) -> tuple[float, ...]:
        full = rows >= target.costs.attention.queries_to_fill_a_core * target.cores
        queries = 32 if full else 16
        slower_core = (c.core == "matrix") != (target.use_matrices and bool(fragment))
        return slower_core, abs(c.queries - queries), math.ceil(keys / c.keys), -c.sharers, c.keys

    return sorted(configs, key=rank)


class _Loaded(NamedTuple):
    """The words of each vector that one thread carries into shared memory, for a block of keys."""

    keys: list[list[Value]]
    values: list[list[Value]]


class _Softmax(NamedTuple):
    """A thread's part of one query's online softmax."""

    row_max: Value
    row_sum: Value  # Of its own weights only, until the loop ends.
    outputs: list[Value]  # Not yet divided.


def run(job: Job, config: Config) -> None:
    query, key, value = job.inputs[:3]
    plan = _Plan(job, config)
    threads = config.queries * config.sharers
    head = Head(job, config.queries, threads)
    row, sharer = sizes.divide(head.thread, config.sharers)
    shared = lang.Shared(plan.product.end, width=4)
    own_keys = config.keys // config.sharers
    own_outputs = plan.width // config.sharers
    products = _MatrixProducts if config.core == "matrix" else _ThreadProducts
    multiply = products(job, config, plan, shared, row, sharer)

    def places(region: _Region) -> list[tuple[Size, Size]]:
        """The row and the number of each of this thread's vectors."""
        firsts = range(0, region.rows * region.words // 4, threads)
        return [sizes.divide(head.thread + first, region.words // 4) for first in firsts]

    def load_rows(x: Tensor, region: _Region, first: Size) -> list[list[Value]]:
        length = 4 * plan.per_word
        return [
            lang.pack(head.run(x, first + line, vector * length, length), plan.dtype)
            for line, vector in places(region)
        ]

    def load(block: Size) -> _Loaded:
        first = block * config.keys
        return _Loaded(load_rows(key, plan.key, first), load_rows(value, plan.value, first))

    def stage(region: _Region, vectors: list[list[Value]]) -> None:
        for (line, vector), words in zip(places(region), vectors, strict=True):
            with lang.when(lang.within(line, region.rows)):
                shared.write(region.at(line, 4 * vector), words)

    def across_sharers(op: str, own: Value) -> Value:
        shared.write(plan.parts.at(row, VECTOR * sharer), [own] * VECTOR)
        lang.barrier()
        parts = shared.read(plan.parts.at(row, 0), VECTOR * config.sharers, lang.FLOAT)
        return combined(op, parts[::VECTOR])

    def step(trip: lang.Trip[_Loaded], old: _Softmax) -> tuple[_Softmax, _Loaded | None]:
        stage(plan.key, trip.loaded.keys)
        stage(plan.value, trip.loaded.values)
        lang.barrier()
        following = trip.load_ahead()
        first_key = trip.number * config.keys + sharer * own_keys
        scores = [head.score(row, first_key + i, x) for i, x in enumerate(multiply.scores())]
        row_max = across_sharers("max", combined("max", [old.row_max, *scores]))
        weights = [exp_below(score, row_max) for score in scores]
        rescale = exp_below(old.row_max, row_max)
        word = plan.weights.at(row, sharer * own_keys // plan.per_word)
        shared.write(word, lang.pack(weights, plan.dtype))
        lang.barrier()
        outputs = [so_far * rescale + new for so_far, new in zip(old.outputs, multiply.outputs())]
        row_sum = old.row_sum * rescale + combined("add", weights)
        return _Softmax(row_max, row_sum, outputs), following

    first_keys = load_rows(key, plan.key, 0)
    zero = lang.as_value(0.0)
    start = _Softmax(lang.as_value(LOWEST), zero, [zero] * own_outputs)
    in_flight = [_Loaded(first_keys, load_rows(value, plan.value, 0))]
    stage(plan.query, load_rows(query, plan.query, head.first_query))
    trip_count = sizes.ceil_div(head.keys, config.keys)
    final = lang.pipelined(trip_count, start, step, load, in_flight, drain=False)
    factor = head.factor(final.row_max, across_sharers("add", final.row_sum))
    for at in range(0, own_outputs, VECTOR):
        results = [output * factor for output in final.outputs[at : at + VECTOR]]
        head.write(row, sharer * own_outputs + at, results)


@dataclass
class _ThreadProducts:
    """Each gives this thread's share of a row, and `outputs` frees the keys and values."""

    job: Job
    config: Config
    plan: _Plan
    shared: lang.Shared
    row: Size
    sharer: Size

    def _read(self, region: _Region, row: Size, word: Size, count: int = VECTOR) -> list[Value]:
        return self.shared.read(region.at(row, word), count, lang.FLOAT)

    def _sums(
        self, count: int, steps: int, pairs: Callable[[Size], list[list[tuple[Value, Value]]]]
    ) -> list[Value]:
        def step(i: Size, accumulators: list[Value]) -> list[Value]:
            for at, terms in enumerate(pairs(i * VECTOR)):
                for a, b in terms:
                    accumulators[at] = lang.multiply_add(a, b, accumulators[at])
            return accumulators

        return lang.fold(steps // VECTOR, [lang.as_value(0.0)] * count, step)

    def scores(self) -> list[Value]:
        plan = self.plan
        count = self.config.keys // self.config.sharers

        def pairs(k: Size) -> list[list[tuple[Value, Value]]]:
            query = self._read(plan.query, self.row, k)
            keys = (self._read(plan.key, self.sharer * count + i, k) for i in range(count))
            return [[*zip(query, key)] for key in keys]

        return self._sums(count, plan.depth, pairs)

    def outputs(self) -> list[Value]:
        plan = self.plan
        count = plan.width // self.config.sharers

        def pairs(k: Size) -> list[list[tuple[Value, Value]]]:
            weights = self._read(plan.weights, self.row, k)
            rows = [
                self._read(plan.value, k + i, self.sharer * count, count) for i in range(VECTOR)
            ]
            return [[*zip(weights, column)] for column in zip(*rows)]

        sums = self._sums(count, self.config.keys, pairs)
        lang.barrier()
        return sums


class _MatrixProducts(_ThreadProducts):
    def scores(self) -> list[Value]:
        return self._product(self.plan.query, self.plan.key, self.config.keys, by_rows=False)

    def outputs(self) -> list[Value]:
        return self._product(self.plan.weights, self.plan.value, self.plan.width, by_rows=True)

    def _product(self, left: _Region, right: _Region, width: int, by_rows: bool) -> list[Value]:
        config = self.config
        shared = self.shared
        shape = self.job.target.device.matrix_shape("fp16")
        assert shape is not None
        fragments = lang.Fragments("fp16", shape)
        rows, columns, depth = shape
        subgroups = config.queries * config.sharers // self.job.target.device.subgroup_size
        count = config.queries // rows * (width // columns)
        product = self.plan.product
        for first in range(0, count, subgroups):
            number = lang.subgroup_number(subgroups) + first
            down, across = sizes.divide(number, width // columns)
            row = down * rows
            column = across * columns
            with lang.when(lang.within(number, count)):
                accumulator = fragments.zeros()
                for k in range(0, 2 * left.words, depth):
                    a = fragments.load("left", shared, left.at(row, k // 2), left.stride)
                    word = right.at(k, column // 2) if by_rows else right.at(column, k // 2)
                    b = fragments.load("right", shared, word, right.stride, by_rows)
                    accumulator = fragments.multiply_add(a, b, accumulator)
                fragments.store(accumulator, shared, product.at(row, column), product.stride)
        lang.barrier()
        share = width // config.sharers
        return self._read(product, self.row, self.sharer * share, share)
