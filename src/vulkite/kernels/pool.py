"""Max and sum pooling, channels last. One thread takes a fixed chunk of one pixel's channels."""

from dataclasses import dataclass

from vulkite import lang, sizes
from vulkite.graph import ops
from vulkite.kernels.access.computed import combined
from vulkite.kernels.access.tensors import VECTOR
from vulkite.kernels.common.job import Job
from vulkite.kernels.common.workgroup_reduce import neutral
from vulkite.lang import Value
from vulkite.sizes import Size

_UNROLLED_TAPS = 16


@dataclass(frozen=True)
class Config:
    lanes: int


def name(job: Job) -> str:
    return "max_pool2d" if ops.Pool.of(job.node).combine == "max" else "avg_pool2d"


def candidates(job: Job) -> list[Config]:
    return [Config(lanes) for lanes in dict.fromkeys([job.lanes(job.out.itemsize), VECTOR])]


def run(job: Job, config: Config) -> None:
    x, op = job.inputs[0], ops.Pool.of(job.node)
    combine, (down, across) = op.combine, op.windows
    batch, channels, height, width = job.node.shape
    grid = batch, height, width, sizes.ceil_div(channels, config.lanes)
    with lang.each_thread(grid, job.target.threads) as (image, row, column, chunk):
        channel, nothing = chunk * config.lanes, neutral(combine, job.node.dtype)

        def add_tap(tap: Size, totals: list[Value]) -> list[Value]:
            ky, kx = sizes.divide(tap, across.size)
            y, x_at = down.source(row, ky), across.source(column, kx)
            inside = lang.all_of(lang.within(y, x.shape[2]), lang.within(x_at, x.shape[3]))
            values = x.run([image, channel, y, x_at], 1, config.lanes, inside, nothing)
            return [combined(combine, *pair) for pair in zip(totals, values)]

        taps, totals = down.size * across.size, [nothing] * config.lanes
        if taps > _UNROLLED_TAPS:
            totals = lang.fold(taps, totals, add_tap)
        else:
            for tap in range(taps):
                totals = add_tap(tap, totals)
        job.out.write([image, channel, row, column], totals)
