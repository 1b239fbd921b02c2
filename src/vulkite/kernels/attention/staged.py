"""Both products read shared memory, by plain FMA or cooperative matrices.

A workgroup owns a block of queries. The threads that share a query each keep some of its output.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from vulkite import lang, sizes
from vulkite.graph.node import FLOAT16, FLOAT32
from vulkite.kernels.attention.heads import LOWEST, Head, combined
from vulkite.kernels.job import Job
from vulkite.kernels.tensors import VECTOR, Tensor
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
        self.start, self.rows, self.words, self.stride = start, rows, words, words + 4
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


def run(job: Job, config: Config) -> None:
    (query, key, value, *_), plan = job.inputs, _Plan(job, config)
    threads = config.queries * config.sharers
    head = Head(job, config.queries, threads)
    row, sharer = sizes.divide(thread := head.thread, config.sharers)
    shared = lang.Shared(plan.product.end, width=4)
    own_keys, own_outputs = config.keys // config.sharers, plan.width // config.sharers
    products = _MatrixProducts if config.core == "matrix" else _ThreadProducts
    multiply = products(job, config, plan, shared, row, sharer)

    def fetch(x: Tensor, region: _Region, first: Size) -> list[Value]:
        """This thread's part of a block of rows."""
        words = []
        for at in range(0, region.rows * region.words // 4, threads):
            line, vector = sizes.divide(thread + at, region.words // 4)
            values = head.run(x, first + line, vector * 4 * plan.per_word, 4 * plan.per_word)
            words += lang.pack(values, plan.dtype)
        return words

    def stage(region: _Region, words: list[Value]) -> None:
        for i in range(0, len(words), 4):
            line, vector = sizes.divide(thread + i // 4 * threads, region.words // 4)
            with lang.when(lang.within(line, region.rows)):
                shared.write(region.at(line, 4 * vector), words[i : i + 4])

    def across_sharers(op: str, own: Value) -> Value:
        shared.write(plan.parts.at(row, VECTOR * sharer), [own] * VECTOR)
        lang.barrier()
        parts = shared.read(plan.parts.at(row, 0), VECTOR * config.sharers, lang.FLOAT)
        return combined(op, parts[::VECTOR])

    def step(block: Size, state: list[Value]) -> list[Value]:
        highest, total, *rest = state
        outputs, fetched = rest[:own_outputs], rest[own_outputs:]
        stage(plan.key, fetched[:key_words])
        stage(plan.value, fetched[key_words:])
        lang.barrier()
        following = fetch_block(block + 1)
        first_key = block * config.keys + sharer * own_keys
        scores = [head.score(row, first_key + i, x) for i, x in enumerate(multiply.scores())]
        new_highest = across_sharers("max", combined("max", [highest, *scores]))
        weights = [lang.apply("exp", score - new_highest) for score in scores]
        fade = lang.apply("exp", highest - new_highest)
        word = plan.weights.at(row, sharer * own_keys // plan.per_word)
        shared.write(word, lang.pack(weights, plan.dtype))
        lang.barrier()
        outputs = [old * fade + new for old, new in zip(outputs, multiply.outputs())]
        return [new_highest, total * fade + combined("add", weights), *outputs, *following]

    def fetch_block(block: Size) -> list[Value]:
        first = block * config.keys
        return fetch(key, plan.key, first) + fetch(value, plan.value, first)

    key_words = len(fetch(key, plan.key, 0))
    zero = lang.as_value(0.0)
    start = [lang.as_value(LOWEST), zero, *[zero] * own_outputs, *fetch_block(0)]
    stage(plan.query, fetch(query, plan.query, head.first_query))
    highest, total, *rest = lang.fold(sizes.ceil_div(head.keys, config.keys), start, step)
    factor = head.factor(highest, across_sharers("add", total))
    for at in range(0, own_outputs, VECTOR):
        results = [output * factor for output in rest[at : at + VECTOR]]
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
        def step(i: Size, sums: list[Value]) -> list[Value]:
            for at, terms in enumerate(pairs(i * VECTOR)):
                for a, b in terms:
                    sums[at] = lang.multiply_add(a, b, sums[at])
            return sums

        return lang.fold(steps // VECTOR, [lang.as_value(0.0)] * count, step)

    def scores(self) -> list[Value]:
        plan, count = self.plan, self.config.keys // self.config.sharers

        def pairs(k: Size) -> list[list[tuple[Value, Value]]]:
            query = self._read(plan.query, self.row, k)
            keys = (self._read(plan.key, self.sharer * count + i, k) for i in range(count))
            return [[*zip(query, key)] for key in keys]

        return self._sums(count, plan.depth, pairs)

    def outputs(self) -> list[Value]:
        plan, count = self.plan, self.plan.width // self.config.sharers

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
        shape, config, shared = (
            self.job.target.device.matrix_shape("fp16"),
            self.config,
            self.shared,
        )
        assert shape is not None
        fragments, (rows, columns, depth) = lang.Fragments("fp16", shape), shape
        subgroups = config.queries * config.sharers // self.job.target.device.subgroup_size
        count, product = config.queries // rows * (width // columns), self.plan.product
        for first in range(0, count, subgroups):
            number = lang.subgroup_number(subgroups) + first
            down, across = sizes.divide(number, width // columns)
            row, column = down * rows, across * columns
            with lang.when(lang.within(number, count)):
                total = fragments.zeros()
                for k in range(0, 2 * left.words, depth):
                    a = fragments.load("left", shared, left.at(row, k // 2), left.stride)
                    word = right.at(k, column // 2) if by_rows else right.at(column, k // 2)
                    b = fragments.load("right", shared, word, right.stride, by_rows)
                    total = fragments.multiply_add(a, b, total)
                fragments.store(total, shared, product.at(row, column), product.stride)
        lang.barrier()
        share = width // config.sharers
        return self._read(product, self.row, self.sharer * share, share)
