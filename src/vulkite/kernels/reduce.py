"""A sum, product, maximum or minimum over any axes."""

from vulkite import lang
from vulkite.graph import ops
from vulkite.kernels.common import workgroup_reduce
from vulkite.kernels.common.job import Job

candidates = workgroup_reduce.candidates


def name(job: Job) -> str:
    return "reduce"


def run(job: Job, config: workgroup_reduce.Config) -> None:
    threads = workgroup_reduce.WorkgroupReduce(job, config)
    totals = threads.total(ops.Reduce.of(job.node).combine)
    job.out.write(
        threads.index(0), totals, lang.all_of(threads.exists, lang.within(threads.part, 1))
    )
