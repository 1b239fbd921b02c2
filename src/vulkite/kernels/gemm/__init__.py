"""One implicit GEMM for convolution, linear layers and batched matmul.

A `Problem` supplies the loads and the epilogue. A core multiplies: `register_fma` on any device,
`lean` on a small one, `shared_fma` on a large one, `shared_mma` and `register_mma` on cooperative
matrices. `cost` and `counts` rank them.
"""

from vulkite.kernels.common.job import Job
from vulkite.kernels.gemm import (
    cost,
    counts,
    lean,
    register_fma,
    register_mma,
    shared_fma,
    shared_mma,
)
from vulkite.kernels.gemm.problems import Problem, Store, problem_of
from vulkite.kernels.gemm.tiles import SubgroupTiles, Tile, launch_tiles
from vulkite.targets import Target

Config = cost.Config | lean.Config


def name(job: Job) -> str:
    return problem_of(job).name


def candidates(job: Job) -> list[Config]:
    """Timings rank a large GPU's, and counts a small one's. Matrices have only been timed."""
    problem, target = problem_of(job), job.target
    counted = [] if problem.is_normed else counts.ranked(counts.product_of(problem), target)
    if not target.chip:
        return [*cost.ranked(problem), *(c for c in counted if isinstance(c, lean.Config))]
    has_matrices = target.device.matrix_shape(job.dtype)
    matrices = (
        [c for c in cost.ranked(problem) if isinstance(c, SubgroupTiles)] if has_matrices else []
    )
    return [*matrices, *counted] if target.use_matrices else [*counted, *matrices]


def rounds_operands(target: Target) -> bool:
    """Whether a core that this target has takes an fp16 step's operands as fp16, however stored."""
    return bool(target.device.matrix_shape("fp16") or shared_fma.configs(target, "fp16"))


def run(job: Job, config: Config) -> None:
    problem = problem_of(job)
    if isinstance(config, lean.Config):
        problem = lean.tiled(problem, config)
    columns, rows = config.block
    tile = launch_tiles(problem, rows, columns, config.thread_count)
    multiply(problem, config, tile, problem.write)


def multiply(problem: Problem, config: Config, tile: Tile, store: Store) -> None:
    if isinstance(config, register_mma.Config):
        register_mma.run(problem, config, tile, store)
    elif isinstance(config, shared_mma.Config):
        shared_mma.run(problem, config, tile, store)
    elif isinstance(config, shared_fma.Config):
        shared_fma.run(problem, config, tile, store)
    elif isinstance(config, lean.Config):
        lean.run(problem, config, tile, store)
    else:
        register_fma.run(problem, config, tile, store)
