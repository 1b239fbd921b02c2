"""Attention in one dispatch, with no score matrix in memory.

Keys and values are taken a block at a time, and the output so far is rescaled as the running
maximum of the scores grows. `lean` suits a small GPU and `staged` a large one, and `direct` needs
known matrix layouts.
"""

import math

from vulkite.kernels.attention import direct, lean, staged
from vulkite.kernels.common.job import Job

Config = lean.Config | staged.Config | direct.Config


def name(job: Job) -> str:
    return "attention"


def candidates(job: Job) -> list[Config]:
    # While each workgroup has a core to itself, loading keys once for all its queries is faster.
    *heads, queries, _ = map(job.estimate, job.node.shape)
    blocks = math.ceil(queries / job.target.costs.attention.queries_for_a_core)
    crowded = math.prod(heads) * blocks > job.target.cores
    kinds = (direct, staged) if crowded and job.target.use_matrices else (staged, direct)
    others: list[Config] = [config for kind in kinds for config in kind.candidates(job)]
    has_matrices = job.target.use_matrices and job.target.device.matrix_shape(job.dtype)
    if job.target.chip and not has_matrices:
        return [*lean.candidates(job), *others]
    return [*others, *lean.candidates(job)]


def run(job: Job, config: Config) -> None:
    if isinstance(config, direct.Config):
        direct.run(job, config)
    elif isinstance(config, lean.Config):
        lean.run(job, config)
    else:
        staged.run(job, config)
