"""Each patch of an image times a small matrix on both sides. A thread takes four channels."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from vulkite import lang, sizes
from vulkite.graph import ops
from vulkite.kernels.access.tensors import VECTOR
from vulkite.kernels.common.job import Job
from vulkite.lang import Value


@dataclass(frozen=True)
class Config:
    threads: int


def name(job: Job) -> str:
    return "winograd_transform"


def candidates(job: Job) -> list[Config]:
    return [Config(job.target.threads)]


def run(job: Job, config: Config) -> None:
    op = ops.WinogradTransform.of(job.node)
    x, matrix, (down, across) = job.inputs[0], op.matrix, op.patches
    (batch, channels, *area), side = job.node.shape, len(matrix)
    grid = batch, *(sizes.ceil_div(size, side) for size in area), sizes.ceil_div(channels, VECTOR)

    def times_matrix(vectors: Sequence[list[Value]]) -> list[list[Value]]:
        return [[_dot(row, lane) for lane in zip(*vectors)] for row in matrix]

    with lang.each_thread(grid, config.threads) as (image, top, left, vector):

        def pixel(ky: int, kx: int) -> list[Value]:
            at = down.source(top, ky), across.source(left, kx)
            inside = lang.all_of(*map(lang.within, at, x.shape[2:]))
            return x.run([image, vector * VECTOR, *at], 1, VECTOR, inside)

        rows = [
            times_matrix([pixel(ky, kx) for kx in range(across.size)]) for ky in range(down.size)
        ]
        columns = [times_matrix(column) for column in zip(*rows)]
        for dy, dx in itertools.product(range(side), repeat=2):
            at = top * side + dy, left * side + dx
            exists = lang.all_of(*map(lang.within, at, area))
            job.out.write([image, vector * VECTOR, *at], columns[dx][dy], exists)


def _dot(factors: Sequence[float], values: Sequence[Value]) -> Value:
    terms = (
        -value if factor == -1 else value * factor
        for factor, value in zip(factors, values)
        if factor
    )
    return reduce(operator.add, terms)
