"""Each row's standard deviation, gathered from the vectors that a workgroup loads anyway."""

from collections.abc import Callable, Iterable, Sequence

from vulkite import lang
from vulkite.kernels.computed import combined
from vulkite.kernels.gemm.problems import Problem
from vulkite.kernels.gemm.tiles import Tile
from vulkite.lang import Value
from vulkite.sizes import Size


def with_runs(
    problem: Problem, moments: Sequence[Value], runs: Iterable[Sequence[Value]]
) -> list[Value]:
    """`moments` has a sum and a sum of squares for each of the first `runs` of words."""
    dtype, result = problem.factor_type, list[Value]()
    for words, total, squares in zip(runs, moments[::2], moments[1::2]):
        for value in lang.unpacked(words, dtype):
            total, squares = total + value, lang.multiply_add(value, value, squares)
        result += total, squares
    return result


def supply(
    problem: Problem, tile: Tile, rows: int, moments: Callable[[Size], list[Value]], stride: int
) -> None:
    """Make `problem` divide by them. `moments(row)` gives pairs to add up, `stride` apart."""
    factors, share = lang.Shared(rows, width=1), 1 / lang.convert(problem.x.shape[-1], lang.FLOAT)
    for first in range(0, rows, tile.threads):
        with lang.when(lang.within(row := first + tile.thread, rows)):
            parts = moments(row)
            mean, square = (sum(parts[at + stride :: stride], parts[at]) * share for at in (0, 1))
            variance = combined("max", square - mean * mean, lang.as_value(0.0))
            variance += problem.job.node["epsilon"]
            factors.write(row, [1 / lang.apply("sqrt", variance)])
    lang.barrier()
    problem.row_factor = lambda row: factors.read(row - tile.row, 1, lang.FLOAT)[0]
