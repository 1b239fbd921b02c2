"""The layer norm prologue: rows' deviations, from the vectors that a workgroup loads anyway."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from vulkite import lang
from vulkite.graph import ops
from vulkite.kernels.access.computed import combined
from vulkite.kernels.gemm.problems import Problem, Store
from vulkite.kernels.gemm.tiles import Tile
from vulkite.lang import Truth, Value
from vulkite.sizes import Size


class Moments(NamedTuple):
    """Of the part of a row that one thread has loaded."""

    total: Value
    squares: Value


def no_moments(problem: Problem, rows: int) -> list[Moments]:
    """Zeros for each of a thread's rows, or nothing if the product has no layer norm."""
    zero = lang.as_value(0.0)
    return [Moments(zero, zero)] * rows if problem.is_normed else []


def accumulated(
    problem: Problem, moments: Sequence[Moments], runs: Sequence[Sequence[Value]]
) -> list[Moments]:
    """With one more run of words from each row."""
    result = []
    for (total, squares), words in zip(moments, runs):
        for value in lang.unpacked(words, problem.factor_type):
            total = total + value
            squares = lang.multiply_add(value, value, squares)
        result.append(Moments(total, squares))
    return result


def normalizing(
    problem: Problem, tile: Tile, rows: int, read: Callable[[Size], list[Moments]], store: Store
) -> Store:
    """`store`, after a division by the row's deviation. `read(row)` gives all the row's parts."""
    factors = lang.Shared(rows, width=1)
    share = 1 / lang.convert(problem.x.shape[-1], lang.FLOAT)
    for first in range(0, rows, tile.threads):
        with lang.when(lang.within(row := first + tile.thread, rows)):
            totals, squares = zip(*read(row))
            mean = sum(totals[1:], totals[0]) * share
            mean_square = sum(squares[1:], squares[0]) * share
            variance = combined("max", mean_square - mean * mean, lang.as_value(0.0))
            variance += ops.NormedMatmul.of(problem.job.node).epsilon
            factors.write(row, [1 / lang.apply("sqrt", variance)])
    lang.barrier()

    def divide_and_store(
        batch: Size, row: Size, column: Size, values: Sequence[Value], valid: Truth
    ) -> None:
        [factor] = factors.read(row - tile.row, 1, lang.FLOAT)
        store(batch, row, column, [value * factor for value in values], valid)

    return divide_and_store


def paired(values: Sequence[Value], stride: int) -> list[Moments]:
    """From words of shared memory, in which they lie `stride` apart."""
    return [Moments(*pair) for pair in zip(values[::stride], values[1::stride])]
