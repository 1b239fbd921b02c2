"""A sum, product, maximum or minimum over any axes."""

from vulkite import lang
from vulkite.kernels import team
from vulkite.kernels.job import Job

candidates = team.candidates


def name(job: Job) -> str:
    return "reduce"


def run(job: Job, config: team.Config) -> None:
    threads = team.Team(job, config)
    totals = threads.total(job.node["combine"])
    job.out.write(
        threads.index(0), totals, lang.all_of(threads.exists, lang.within(threads.part, 1))
    )
