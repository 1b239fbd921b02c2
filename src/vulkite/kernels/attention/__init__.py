"""Attention in one dispatch, with no score matrix in memory.

Keys and values are taken a block at a time, and the output so far is rescaled as the running
maximum of the scores grows. `staged` runs on any device, and `direct` on known matrix layouts.
"""

from vulkite.kernels.attention import direct, staged
from vulkite.kernels.job import Job

Config = staged.Config | direct.Config


def name(job: Job) -> str:
    return "attention"


def candidates(job: Job) -> list[Config]:
    fast, portable = direct.candidates(job), staged.candidates(job)
    return [*fast, *portable] if job.target.use_matrices else [*portable, *fast]


def run(job: Job, config: Config) -> None:
    if isinstance(config, direct.Config):
        direct.run(job, config)
    else:
        staged.run(job, config)
