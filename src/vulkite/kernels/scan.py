"""A running sum or product. One thread walks the whole axis, for one vector of lines."""

from dataclasses import dataclass

from vulkite import lang, sizes
from vulkite.graph import ops
from vulkite.kernels.access.tensors import VECTOR, memory_order, moved
from vulkite.kernels.common.job import Job
from vulkite.kernels.common.workgroup_reduce import neutral
from vulkite.lang import Value
from vulkite.sizes import Size


@dataclass(frozen=True)
class Config:
    threads: int


def name(job: Job) -> str:
    return "scan"


def candidates(job: Job) -> list[Config]:
    return [Config(job.target.threads)]


def run(job: Job, config: Config) -> None:
    x, op, inner = job.inputs[0], ops.Scan.of(job.node), job.out.axis
    axis, combine = op.axis, op.combine
    shape = list(x.shape)
    shape[inner] = sizes.ceil_div(shape[inner], VECTOR)
    length, shape[axis] = shape[axis], 1
    order = memory_order(len(shape), inner)
    with lang.each_thread([shape[each] for each in order], config.threads) as place:
        start = [place[order.index(each)] for each in range(len(shape))]

        def step(position: Size, totals: list[Value]) -> list[Value]:
            index = moved(start, axis, position)
            index[inner] *= VECTOR
            results = []
            for lane, value in enumerate(x.run(index, inner, VECTOR)):
                line = lane % len(totals)
                totals[line] = lang.apply(combine, totals[line], value)
                results.append(totals[line])
            job.out.write(index, results)
            return totals

        lang.fold(length, [neutral(combine, x.dtype)] * (1 if axis == inner else VECTOR), step)
