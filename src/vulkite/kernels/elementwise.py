"""A step of views and elementwise ops alone. One thread writes one run of the innermost axis."""

from dataclasses import dataclass

from vulkite import lang, sizes
from vulkite.kernels.access.tensors import VECTOR, Stored, memory_order
from vulkite.kernels.common.job import Job


@dataclass(frozen=True)
class Config:
    lanes: int


def name(job: Job) -> str:
    return "elementwise"


def candidates(job: Job) -> list[Config]:
    return [Config(lanes) for lanes in dict.fromkeys([job.lanes(job.out.itemsize), VECTOR])]


def run(job: Job, config: Config) -> None:
    axis, shape = job.out.axis, list(job.node.shape)
    shape[axis] = sizes.ceil_div(shape[axis], config.lanes)
    # A model's input may lie across the bus, where the order of reads matters more than of writes.
    reads_input = any(
        isinstance(x, Stored) and x.axis is None and x.shape == job.node.shape for x in job.inputs
    )
    order = memory_order(len(shape), None if reads_input else axis)
    with lang.each_thread([shape[each] for each in order], job.target.threads) as position:
        index = [position[order.index(each)] for each in range(len(shape))]
        index[axis] *= config.lanes
        job.out.write(index, [lang.as_value(0)] * config.lanes)
