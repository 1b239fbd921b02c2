"""One implicit GEMM for convolution, linear layers and batched matmul.

A `Problem` supplies the loads and the epilogue. A core multiplies: `register_fma` on any device,
`shared_fma` on a large one, `shared_mma` and `register_mma` on cooperative matrices. `cost` ranks
them all.
"""

from vulkite.kernels.common.job import Job
from vulkite.kernels.gemm import cost, register_fma, register_mma, shared_fma, shared_mma
from vulkite.kernels.gemm.problems import Problem, Store, problem_of
from vulkite.kernels.gemm.tiles import Tile, launch_tiles
from vulkite.targets import Target

Config = cost.Config


def name(job: Job) -> str:
    return problem_of(job).name


def candidates(job: Job) -> list[Config]:
    return cost.ranked(problem_of(job))


def rounds_operands(target: Target) -> bool:
    """Whether a core that this target has takes an fp16 step's operands as fp16, however stored."""
    return bool(target.device.matrix_shape("fp16") or shared_fma.configs(target, "fp16"))


def run(job: Job, config: Config) -> None:
    problem = problem_of(job)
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
    else:
        register_fma.run(problem, config, tile, store)
