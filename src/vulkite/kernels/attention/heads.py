"""One head's queries, keys, values and scores."""

import math
from collections.abc import Iterable
from functools import partial, reduce

from vulkite import lang, sizes
from vulkite.graph import ops
from vulkite.kernels.access.tensors import VECTOR, Tensor, broadcast_index
from vulkite.kernels.common.job import Job
from vulkite.lang import Value
from vulkite.sizes import Size

HIGHEST = 3.4028234e38
LOWEST = -HIGHEST  # Finite, so that a wholly masked block gives zeros and not NaN.
SMALLEST_TOTAL = 1e-30


class Head:
    """That of a workgroup which owns this many queries, from `first_query`."""

    def __init__(self, job: Job, queries: int, threads: int) -> None:
        self.op = ops.Attention.of(job.node)
        *batch_shape, self.queries, _ = job.node.shape
        self.job = job
        self.keys = job.inputs[1].shape[-2]
        grid = [*batch_shape, sizes.ceil_div(self.queries, queries)]
        group, self.thread = lang.launch(sizes.product(grid), threads)
        *self.batch, block = sizes.unravel(group, grid)
        self.first_query = block * queries

    def run(self, x: Tensor, row: Size, start: Size, length: int) -> list[Value]:
        """Part of one row, with zeros beyond the tensor."""
        count = sizes.alignment(sizes.round_up(x.shape[-1], VECTOR), length)
        values = []
        for offset in range(0, length, count):
            index = [*self.batch, row, start + offset]
            exists = lang.all_of(*map(lang.within, index[-2:], x.shape[-2:]))
            values += x.run(broadcast_index(index, x.shape), len(x.shape) - 1, count, exists)
        return values

    def score(self, row: Size, key: Size, product: Value, exists: bool = False) -> Value:
        """`exists` says that the key is known to."""
        index = [*self.batch, self.first_query + row, key]
        bias, kept = (x.at(broadcast_index(index, x.shape)) for x in self.job.inputs[3:])
        score = lang.select(kept, product * self.op.scale, 0.0) + bias
        if self.op.zeroed == "all":  # NaN becomes a maximum that `factor` knows.
            score = lang.select(score < HIGHEST, score, HIGHEST)
        return lang.select(exists or lang.within(key, self.keys), score, -math.inf)

    def factor(self, row_max: Value, row_sum: Value) -> Value:
        """What a row's outputs are multiplied by, given its maximum and the sum of its weights."""
        factor = 1 / lang.apply("max", row_sum, SMALLEST_TOTAL)
        if self.op.zeroed == "all":
            return lang.select(row_max < HIGHEST, factor, 0.0)
        if self.op.zeroed == "none":
            masked = lang.all_of(lang.within(0, self.keys), row_sum < SMALLEST_TOTAL)
            return lang.select(masked, math.nan, factor)
        return factor

    def write(self, row: Size, column: Size, values: list[Value]) -> None:
        query = self.first_query + row
        self.job.out.write([*self.batch, query, column], values, lang.within(query, self.queries))


def exp_below(score: Value, row_max: Value) -> Value:
    """`exp(score - row_max)`: a score's weight, or the rescale for an earlier row max."""
    return lang.apply("exp", score - row_max)


def combined(op: str, values: Iterable[Value]) -> Value:
    return reduce(partial(lang.apply, op), values)
