"""Flash attention for a small GPU. Keys and values come straight from memory.

The threads that share a query each own some columns of its output. They each score one block of
keys, and pass the weights round.
"""

from collections.abc import Callable
from typing import NamedTuple

from vulkite import lang, sizes
from vulkite.kernels.access.tensors import VECTOR, Tensor, broadcast_index
from vulkite.kernels.attention.heads import LOWEST, Head, combined, exp_below
from vulkite.kernels.attention.lean_configs import TOGETHER, Config, candidates, padded_sizes
from vulkite.kernels.common.arithmetic import Arithmetic, Packed, arithmetic_named
from vulkite.kernels.common.job import Job
from vulkite.lang import RegisterTile, Value
from vulkite.sizes import Size

__all__ = ["Config", "candidates", "run"]


class _Softmax(NamedTuple):
    """The online softmax of a thread's queries."""

    row_max: list[Value]
    row_sum: list[Value]
    outputs: RegisterTile  # Not yet divided.


class _Block(NamedTuple):
    """One query's weights for some keys. Being against their own maximum keeps them large."""

    highest: Value
    total: Value
    weights: list[Value]  # As operands.


def run(job: Job, config: Config) -> None:
    (keys, queries), chunk = config.tile, config.chunk
    neighbours = job.target.threads // config.sharers
    head = Head(job, neighbours * queries, neighbours * config.sharers)
    neighbour, sharer = sizes.divide(head.thread, config.sharers)
    rows = [neighbour * queries + i for i in range(queries)]
    # Columns that would pass the row's end are moved back, and are written a second time.
    last_start = (padded_sizes(job)[1] - config.columns) // chunk
    column = sizes.minimum(sharer * config.columns // chunk, last_start) * chunk
    blocks, rest = sizes.divide(head.keys, keys)
    is_needed = config.exchange == "shared" or lang.within(head.first_query + rows[0], head.queries)
    with lang.when(is_needed):
        # Whole blocks need no checks, and then the last few keys come one by one.
        thread = _Thread(
            head, config, arithmetic_named(config.arithmetic, job.target), keys, rows, column
        )
        one_by_one = _Thread(head, config, Arithmetic(), 1, rows, column)

        def add_round(number: Size, state: _Softmax) -> _Softmax:
            first = number * config.sharers
            own = thread.weigh(sizes.minimum(first + sharer, blocks - 1) * keys)
            passed_by = _exchange(config, own, head.thread, neighbours * config.sharers)
            count = sizes.minimum(blocks - first, config.sharers)
            return lang.fold(
                count, state, lambda i, old: thread.add((first + i) * keys, passed_by(i), old)
            )

        zero = lang.as_value(0.0)
        outputs = RegisterTile.full(queries, config.columns, zero)
        state = _Softmax([lang.as_value(LOWEST)] * queries, [zero] * queries, outputs)
        if config.exchange == "none":
            state = lang.fold(blocks, state, lambda i, old: thread.weigh_and_add(i * keys, old))
        else:
            state = lang.fold(sizes.ceil_div(blocks, config.sharers), state, add_round)
        state = lang.fold(
            rest, state, lambda i, old: one_by_one.weigh_and_add(blocks * keys + i, old)
        )
        for row, row_max, row_sum, results in zip(rows, *state):
            factor = head.factor(row_max, row_sum)
            for at in range(0, config.columns, chunk):
                head.write(row, column + at, [x * factor for x in results[at : at + chunk]])


def _exchange(
    config: Config, own: list[_Block], thread: Size, threads: int
) -> Callable[[Size], list[_Block]]:
    """A function from one of the query's sharers to that one's blocks."""
    values, sharer = lang.flattened(own), thread % config.sharers
    words = [lang.bitcast(value, lang.INT) for value in values]
    length = len(words) + -len(words) % VECTOR
    shared = lang.Shared(threads * length, VECTOR)
    if config.exchange == "shared":
        lang.barrier()  # The last round's have been read.
        shared.write(thread * length, (words * VECTOR)[:length])
        lang.barrier()

    def passed_by(other: Size) -> list[_Block]:
        if config.exchange == "shared":
            passed = shared.read((thread - sharer + other) * length, length)
        else:
            passed = [lang.from_neighbour(word, lang.as_value(sharer) ^ other) for word in words]
        return lang.shaped_like(own, [lang.bitcast(a, b.type) for a, b in zip(passed, values)])

    return passed_by


class _Thread:
    """Takes `count` keys at a time.

    Only weights and values are multiplied in fp16, scaled so that no partial sum exceeds a value.
    In a score, the exponential would turn a sum's small relative error into a large one.
    """

    def __init__(
        self,
        head: Head,
        config: Config,
        arithmetic: Arithmetic,
        count: int,
        rows: list[Size],
        column: Size,
    ) -> None:
        self.head, self.config, self.arithmetic = head, config, arithmetic
        self.count, self.rows, self.column = count, rows, column
        self.query, self.key, self.value = head.job.inputs[:3]
        self.queries = [sizes.minimum(head.first_query + row, head.queries - 1) for row in rows]
        self.steps = padded_sizes(head.job)[0] // config.chunk
        self.weight_scale = (
            arithmetic.headroom / (2 * count) if isinstance(arithmetic, Packed) else 1
        )

    def weigh_and_add(self, first: Size, old: _Softmax) -> _Softmax:
        return self.add(first, self.weigh(first), old)

    def weigh(self, first: Size) -> list[_Block]:
        blocks = []
        for row, products in zip(self.rows, self._products(first)):
            scores = [
                self.head.score(row, first + j, x, exists=True) for j, x in enumerate(products)
            ]
            highest = combined("max", [lang.as_value(LOWEST), *scores])
            weights = [exp_below(score, highest) for score in scores]
            operands = self.arithmetic.side_by_side([x * self.weight_scale for x in weights])
            blocks.append(_Block(highest, combined("add", weights), operands))
        return blocks

    def add(self, first: Size, blocks: list[_Block], old: _Softmax) -> _Softmax:
        row_max = [lang.apply("max", a, block.highest) for a, block in zip(old.row_max, blocks)]
        rescales = [*map(exp_below, old.row_max, row_max)]
        factors = [exp_below(block.highest, highest) for block, highest in zip(blocks, row_max)]
        row_sum = [
            so_far * rescale + block.total * factor
            for so_far, rescale, block, factor in zip(old.row_sum, rescales, blocks, factors)
        ]
        outputs: list[list[Value]] = [[] for _ in self.rows]
        for start in range(0, self.config.columns, self.config.span):
            for i, sums in enumerate(self._weighted_values(first, blocks, start)):
                factor = factors[i] * (1 / self.weight_scale)
                for so_far, new in zip(old.outputs[i][start:], self.arithmetic.widened(sums)):
                    outputs[i].append(lang.multiply_add(new, factor, so_far * rescales[i]))
        return _Softmax(row_max, row_sum, RegisterTile(outputs))

    def _products(self, first: Size) -> RegisterTile:
        """Of each query and each key."""

        def step(number: Size, sums: RegisterTile) -> RegisterTile:
            at = number * self.config.chunk
            lefts = RegisterTile(self._chunk(self.query, query, at) for query in self.queries)
            columns = []
            for j, column in enumerate(sums.columns()):  # One key at a time, to save registers.
                for left, right in zip(lefts.columns(), self._chunk(self.key, first + j, at)):
                    column = tuple(map(lang.multiply_add, left, [right] * len(left), column))
                columns.append(column)
            return RegisterTile(zip(*columns))

        zeros = RegisterTile.full(len(self.rows), self.count, lang.as_value(0.0))
        return lang.fold(self.steps, zeros, step)

    def _weighted_values(self, first: Size, blocks: list[_Block], start: int) -> RegisterTile:
        """For one span of the columns. The weights wait in a queue, with a row for each trip."""
        arithmetic, span, chunk = self.arithmetic, self.config.span, self.config.chunk
        together = min(TOGETHER, self.count)
        each = together // arithmetic.sums_in_a_register
        queue = RegisterTile(
            [weight for block in blocks for weight in block.weights[at : at + each]]
            for at in range(0, len(blocks[0].weights), each)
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
        zeros = RegisterTile.full(len(blocks), registers, arithmetic.zero())
        return lang.fold(len(queue), (zeros, queue), step)[0]

    def _chunk(self, x: Tensor, row: Size, start: Size) -> list[Value]:
        index = broadcast_index([*self.head.batch, row, start], x.shape)
        return x.run_inside(index, len(x.shape) - 1, self.config.chunk)

    def _operands(self, x: Tensor, row: Size, start: Size) -> list[Value]:
        return self.arithmetic.side_by_side(self._chunk(x, row, start))
