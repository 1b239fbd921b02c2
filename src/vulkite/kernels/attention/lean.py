"""Flash attention for a small GPU, with no shared memory and no barriers.

A thread owns a few queries and a slice of their output's columns, and works out their scores for
itself. Its neighbours own the next queries, so they all load the same keys and values.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from vulkite import lang, sizes
from vulkite.graph.node import FLOAT16
from vulkite.kernels.access.tensors import VECTOR, Tensor, broadcast_index
from vulkite.kernels.attention.heads import LOWEST, Head, combined, exp_below
from vulkite.kernels.common.arithmetic import Arithmetic, Packed, arithmetic_named
from vulkite.kernels.common.job import Job
from vulkite.lang import RegisterTile, Value
from vulkite.sizes import Size
from vulkite.targets.chips import Chip, Work

_TOGETHER = 2  # Keys whose values one trip takes.


@dataclass(frozen=True)
class Config:
    core: str
    arithmetic: str
    tile: tuple[int, int]  # Keys and queries, of the scores that a thread works out together.
    columns: int  # Of the output, that a thread owns,
    span: int  # and that it adds to in one loop.
    chunk: int  # Numbers in one load.


def _padded(job: Job) -> tuple[int, int]:
    """The depth of a key, and the width of a value."""
    depth, width = (sizes.evaluate(sizes.round_up(x.shape[-1], VECTOR)) for x in job.inputs[1:3])
    return depth, width


def candidates(job: Job) -> list[Config]:
    target, (depth, width) = job.target, _padded(job)
    halves = all(x.stored_type == FLOAT16 for x in job.inputs[:3])
    packs = halves and job.dtype == "fp16" and target.multiplies_halves
    chunks = {VECTOR, math.gcd(depth, width, 8 if halves else VECTOR)}
    configs = [
        Config("fma", arithmetic, (keys, queries), span * spans, span, chunk)
        for arithmetic, keys, queries, chunk, span, spans in itertools.product(
            ("fp32", "fp16")[: 1 + packs],
            (4, 8),
            (1, 2),
            sorted(chunks),
            (4, 8, 16, 32),
            (1, 2, 3, 4),
        )
        if chunk <= span and span * spans <= width <= span * spans * target.threads and depth
    ]
    chip = target.counted

    def rank(config: Config) -> tuple[float, int]:
        work = _work(job, config, chip, itemsize=2 if halves else 4)
        return chip.cycles(work, target.cores), work.registers

    return sorted(configs, key=rank)


def _work(job: Job, c: Config, chip: Chip, itemsize: int) -> Work:
    (keys, queries), (depth, width) = c.tile, _padded(job)
    arithmetic = arithmetic_named(c.arithmetic, job.target)
    each, words = arithmetic.instructions(chip, itemsize), c.chunk * itemsize / 4
    loads = ((keys + queries) * depth + keys * c.columns) / c.chunk
    trips = depth / c.chunk + c.columns / c.span * keys / _TOGETHER
    instructions = queries * keys * ((depth + c.columns) * each.product + 16)
    instructions += loads * (chip.load + c.chunk * each.operand) + trips * (5 + queries * keys / 2)
    instructions += queries * c.columns * (1 + each.widening)
    scoring, adding = (keys + queries) * words, _TOGETHER * c.span * itemsize / 4
    if chip.hoists == "none":
        scoring, adding = (1 + queries) * words, 2 * words
    per_register = arithmetic.sums_in_a_register
    scoring = scoring * chip.registers_for_a_word + queries * (keys + 1) * per_register
    adding = adding * chip.registers_for_a_word + queries * (c.span + 2 * keys) / per_register
    widened = (1 + queries) * c.chunk / 2 * (each.operand > 0)
    registers = queries * (c.columns + 4) + max(scoring, adding) + widened + 10
    blocks = job.estimate(job.inputs[1].shape[-2]) / keys
    rows = job.estimate(sizes.product(job.node.shape[:-1]))
    threads = math.ceil(rows / queries) * math.ceil(width / c.columns)
    moved = sum(job.estimate(x.size) for x in (job.node, *job.node.inputs[:3])) * itemsize
    cached = threads / job.target.threads * blocks * keys * (depth + width) * itemsize
    return Work(threads, round(registers), blocks * instructions, blocks * loads, cached, moved)


class _Softmax(NamedTuple):
    """The online softmax of a thread's queries."""

    row_max: list[Value]
    row_sum: list[Value]
    outputs: RegisterTile  # Not yet divided.


def run(job: Job, config: Config) -> None:
    keys, queries = config.tile
    width = _padded(job)[1]
    slices = math.ceil(width / config.columns)
    neighbours = job.target.threads // slices
    head = Head(job, neighbours * queries, neighbours * slices)
    slice, neighbour = sizes.divide(head.thread, neighbours)
    rows = [neighbour * queries + i for i in range(queries)]
    # The last slice is moved back to end with the row, and writes some results a second time.
    first_chunk = sizes.minimum(
        slice * config.columns // config.chunk, (width - config.columns) // config.chunk
    )
    column = first_chunk * config.chunk
    with lang.when(lang.within(head.first_query + rows[0], head.queries)):
        zero = lang.as_value(0.0)
        outputs = RegisterTile.full(queries, config.columns, zero)
        state = _Softmax([lang.as_value(LOWEST)] * queries, [zero] * queries, outputs)
        arithmetic = arithmetic_named(config.arithmetic, job.target)
        # Whole blocks need no checks, and then the last few keys come one by one.
        blocks, rest = sizes.divide(head.keys, keys)
        thread = _Thread(head, config, arithmetic, rows, column)
        state = lang.fold(blocks, state, lambda i, old: thread.add_keys(i * keys, keys, old))
        last = _Thread(head, config, Arithmetic(), rows, column)
        state = lang.fold(rest, state, lambda i, old: last.add_keys(blocks * keys + i, 1, old))
        for row, row_max, row_sum, results in zip(rows, *state):
            factor = head.factor(row_max, row_sum)
            for at in range(0, config.columns, config.chunk):
                head.write(row, column + at, [x * factor for x in results[at : at + config.chunk]])


class _Thread:
    """In fp16, queries and weights are scaled so that no partial sum exceeds a key or a value."""

    def __init__(
        self, head: Head, config: Config, arithmetic: Arithmetic, rows: list[Size], column: Size
    ) -> None:
        self.head, self.config, self.arithmetic = head, config, arithmetic
        self.rows, self.column = rows, column
        self.query, self.key, self.value = head.job.inputs[:3]
        self.queries = [sizes.minimum(head.first_query + row, head.queries - 1) for row in rows]
        self.steps = _padded(head.job)[0] // config.chunk
        self.exponents: list[Value] = []
        self.weight_scale = 1.0
        if isinstance(arithmetic, Packed):
            room = round(math.log2(arithmetic.terms / arithmetic.headroom)) + 1
            self.exponents = [
                lang.clamp(lang.exponent_of(self._largest(query)) + room, -20, 22)
                for query in self.queries
            ]
            self.weight_scale = arithmetic.headroom / (2 * config.tile[0])

    def add_keys(self, first: Size, count: int, old: _Softmax) -> _Softmax:
        products = self._products(first, count)
        row_max, row_sum, weights, rescales, factors = [], [], [], [], []
        for i, row in enumerate(self.rows):
            scores = [
                self.head.score(row, first + j, x, exists=True) for j, x in enumerate(products[i])
            ]
            # Weights are taken against their own block's maximum, which keeps them large for fp16.
            block_max = combined("max", [lang.as_value(LOWEST), *scores])
            own = [exp_below(score, block_max) for score in scores]
            row_max.append(lang.apply("max", old.row_max[i], block_max))
            rescales.append(exp_below(old.row_max[i], row_max[i]))
            factor = exp_below(block_max, row_max[i])
            row_sum.append(old.row_sum[i] * rescales[i] + combined("add", own) * factor)
            weights.append([weight * self.weight_scale for weight in own])
            factors.append(factor * (1 / self.weight_scale))
        outputs: list[list[Value]] = [[] for _ in self.rows]
        for start in range(0, self.config.columns, self.config.span):
            for i, sums in enumerate(self._weighted_values(first, weights, start)):
                for so_far, new in zip(old.outputs[i][start:], self.arithmetic.widened(sums)):
                    outputs[i].append(lang.multiply_add(new, factors[i], so_far * rescales[i]))
        return _Softmax(row_max, row_sum, RegisterTile(outputs))

    def _products(self, first: Size, count: int) -> RegisterTile:
        """Of each query and key. In fp16, a register's two halves take turns along the depth."""
        arithmetic = self.arithmetic
        blocks, length = arithmetic.blocks(self.steps, self.config.chunk)
        shrinkings = [_two_factors(-exponent) for exponent in self.exponents]

        def step(start: Size, number: Size, sums: RegisterTile) -> RegisterTile:
            at = (start + number) * self.config.chunk
            lefts = [self._operands(self.query, query, at) for query in self.queries]
            for i, (a, b) in enumerate(shrinkings):
                lefts[i] = [pair * a * b for pair in lefts[i]]
            columns = []
            for j, column in enumerate(sums.columns()):
                for left, right in zip(zip(*lefts), self._operands(self.key, first + j, at)):
                    column = tuple(
                        lang.multiply_add(a, right, total) for a, total in zip(left, column)
                    )
                columns.append(column)
            return RegisterTile(zip(*columns))

        def add_block(block: Size, totals: RegisterTile) -> RegisterTile:
            steps = sizes.minimum(self.steps - block * length, length)
            zeros = RegisterTile.full(len(self.rows), count, arithmetic.zero())
            sums = lang.fold(steps, zeros, partial(step, block * length))
            return RegisterTile(
                [combined("add", [total, *arithmetic.widened([new])]) for total, new in zip(*rows)]
                for rows in zip(totals, sums)
            )

        zeros = RegisterTile.full(len(self.rows), count, lang.as_value(0.0))
        totals = lang.fold(blocks, zeros, add_block)
        if not self.exponents:
            return totals
        scales = map(lang.power_of_two, self.exponents)
        return RegisterTile([x * scale for x in row] for row, scale in zip(totals, scales))

    def _weighted_values(self, first: Size, weights: list[list[Value]], start: int) -> RegisterTile:
        """For one span of the columns. The weights wait in a queue, with a row for each trip."""
        arithmetic, span, chunk = self.arithmetic, self.config.span, self.config.chunk
        together = min(_TOGETHER, len(weights[0]))
        queue = RegisterTile(
            [x for own in weights for x in arithmetic.side_by_side(own[at : at + together])]
            for at in range(0, len(weights[0]), together)
        )

        def step(
            trip: Size, state: tuple[RegisterTile, RegisterTile]
        ) -> tuple[RegisterTile, RegisterTile]:
            sums, queue = state
            lefts = arithmetic.spread(queue[0])
            for j in range(together):
                key = first + trip * together + j
                columns = range(start, start + span, chunk)
                rights = [
                    x for at in columns for x in self._operands(self.value, key, self.column + at)
                ]
                sums = sums.plus_outer_product(lefts[j::together], rights)
            return sums, queue.rolled(1)

        registers = span // arithmetic.sums_in_a_register
        zeros = RegisterTile.full(len(weights), registers, arithmetic.zero())
        return lang.fold(len(queue), (zeros, queue), step)[0]

    def _largest(self, query: Size) -> Value:
        def step(number: Size, largest: Value) -> Value:
            values = self._chunk(self.query, query, number * self.config.chunk)
            return combined("max", [largest, *(lang.apply("abs", x) for x in values)])

        return lang.fold(self.steps, lang.as_value(0.0), step)

    def _chunk(self, x: Tensor, row: Size, start: Size) -> list[Value]:
        index = broadcast_index([*self.head.batch, row, start], x.shape)
        return x.run_inside(index, len(x.shape) - 1, self.config.chunk)

    def _operands(self, x: Tensor, row: Size, start: Size) -> list[Value]:
        return self.arithmetic.side_by_side(self._chunk(x, row, start))


def _two_factors(exponent: Value) -> Sequence[Value]:
    """Whose product is this power of two, which fp16 alone might not hold."""
    halves = exponent >> 1, exponent - (exponent >> 1)
    return [lang.as_half2(lang.splat(lang.power_of_two(half), FLOAT16)) for half in halves]
