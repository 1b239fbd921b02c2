"""Ranking GEMM configurations by a model of their run time.

A workgroup has a latency, which other workgroups on its core can hide, and work, which they share.
Each is a weighted sum of counts. The weights are the target's, from `bench.fit`.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from vulkite.graph import ops
from vulkite.kernels.gemm import register_fma, register_mma, shared_fma, shared_mma, staging
from vulkite.kernels.gemm.problems import Problem
from vulkite.targets import Target

Config = register_fma.Config | shared_fma.Config | shared_mma.Config | register_mma.Config
Counts = dict[str, float]


class Extents(NamedTuple):
    batches: int
    rows: int
    columns: int
    depth: int
    itemsize: int
    taps: int  # More than one means im2col arithmetic.
    residuals: int
    normed: bool = False


def extents_of(problem: Problem) -> Extents:
    shape = problem.batches, problem.rows, problem.columns, problem.depth
    batches, rows, columns, depth = map(problem.job.estimate, shape)
    op = problem.job.node.op
    taps = op.taps if isinstance(op, ops.Conv) else 1
    itemsize, residuals = problem.factor_type.itemsize, problem.job.out.reads
    return Extents(batches, rows, columns, depth, itemsize, taps, residuals, problem.is_normed)


def ranked(problem: Problem) -> list[Config]:
    staged = staging.suits(problem)
    matrices = staged and shared_mma.suits(problem)
    direct = matrices and register_mma.suits(problem)
    configs = ranked_for(
        extents_of(problem), problem.target, problem.dtype, staged, matrices, direct
    )
    return [c for c in configs if _can_norm(problem, c)] if problem.is_normed else configs


def _can_norm(problem: Problem, c: Config) -> bool:
    moments = (
        register_mma.moment_words(problem.target, c) if isinstance(c, register_mma.Config) else 0
    )
    fits = problem.target.allows(0, c.shared_bytes + 4 * (moments + 1) * c.block[1])
    return fits and not isinstance(c, register_fma.Config)


@lru_cache(maxsize=256)
def ranked_for(
    extents: Extents, target: Target, dtype: str, staged: bool, matrices: bool, direct: bool
) -> list[Config]:
    """The last three say which cores suit the problem."""
    device = target.device
    slow = dict.fromkeys(["matrix", "direct"], not target.use_matrices) | {
        "dot": not device.fast_dot
    }

    def rank(config: Config) -> tuple[float, ...]:
        if target.counts_instructions:
            return slow.get(config.core, False), _instructions(extents, config)
        if _is_hopeless(extents, config, direct and target.use_matrices):
            return slow.get(config.core, False), True, math.inf
        return slow.get(config.core, False), False, nanoseconds(extents, config, target)

    configs: list[Config] = [
        *register_fma.configs(target, dtype),
        *shared_fma.configs(target, dtype) * staged,
        *shared_mma.configs(target, dtype) * matrices,
    ]
    if direct:
        configs += (c for c in register_mma.configs(target) if c.ahead <= _chunks(extents, c))
    return sorted(configs, key=rank)


def _is_hopeless(e: Extents, c: Config, direct: bool) -> bool:
    """Beside the direct core's best. Estimating them all would take most of a compile."""
    if not isinstance(c, register_mma.Config):
        return direct
    columns, rows = c.block
    idle = rows >= 2 * e.rows + 32 or columns >= 2 * e.columns + 32 or 16 * c.split > e.depth + 32
    return direct and idle


def _instructions(e: Extents, c: Config) -> float:
    """For a software driver, which pays once for what all of a workgroup's threads load."""
    if not isinstance(c, register_fma.Config) or c.threads[0] > 1:
        return math.inf
    columns, rows = c.tile
    groups = math.ceil(e.rows / c.block[1]) * math.ceil(e.columns / columns)
    return groups * (8 * columns + 35 * rows + 3.5 * rows * columns)


def nanoseconds(extents: Extents, config: Config, target: Target) -> float:
    latency, work = (
        sum(weights.get(name, 0) * count for name, count in some.items())
        for weights, some in zip(target.costs.gemm[family(config)], counts(extents, config, target))
    )
    return float(blend(latency, work))


def family(config: Config) -> str:
    """The key of its weights."""
    return "thread" if isinstance(config, register_fma.Config) else config.core


def blend(latency: float, work: float) -> float:
    """Between the larger of the two, which is perfect overlap, and their sum."""
    return (latency**1.5 + work**1.5) ** (1 / 1.5)  # type: ignore[no-any-return]


def counts(e: Extents, c: Config, target: Target) -> tuple[Counts, Counts]:
    """What the busiest core waits for, and what it works through."""
    (columns, rows), threads = c.block, c.thread_count
    occupancy = target.costs.occupancy
    warp = occupancy.warp
    if isinstance(c, register_mma.Config):
        each, registers = _direct_counts(e, c, warp)
    elif isinstance(c, shared_mma.Config):
        each, registers = _matrix_counts(e, c, warp)
    elif isinstance(c, shared_fma.Config):
        each, registers = _staged_counts(e, c, warp)
    else:
        each, registers = _thread_counts(e, c, warp)
    outputs = rows * columns / threads
    each["residuals"] = outputs * e.residuals
    each["requantizing"] = outputs * (e.itemsize == 1) * (1 + e.residuals)
    each["waits"] = each["finishes"] * e.residuals
    each |= {
        "start": 1,
        "outputs": outputs,
        "partials": outputs * c.split * (c.split > 1 or c.core == "matrix"),
    }
    groups = math.ceil(
        e.batches * math.ceil(e.rows / rows) * math.ceil(e.columns / columns) / target.cores
    )
    waves = math.ceil(groups / occupancy.workgroups(threads, registers, c.shared_bytes))
    latency = {name: count * waves for name, count in each.items()}
    latency |= {f"first {name}": count for name, count in each.items()}  # With cold caches.
    work = {name: count * groups * threads / warp for name, count in each.items()}
    # Short rows waste most of each line of memory that they touch.
    work["scattered"] = groups * rows * math.ceil(columns / 32)
    # Compilers schedule some tiles better than others.
    work["products of {}x{}".format(*c.tile)] = work["products"]
    return latency, work


def _staging_counts(
    e: Extents, c: shared_mma.Config | shared_fma.Config, warp: int
) -> tuple[Counts, int]:
    """For one thread: its counts, and the vectors that it stages for a slab."""
    slabs = math.ceil(e.depth * e.itemsize / 4 / c.slab)
    right, left = c.staged.vectors(c.thread_count)
    each: Counts = {
        "iterations": slabs,
        "loads": slabs * (left + right),
        "lines": slabs * sum(c.block) * math.ceil(c.slab / 32) * warp / c.thread_count,
        "im2col": slabs * left * (e.taps > 1),
        "moments": slabs * left * e.normed,
    }
    return each, left + right


def _matrix_counts(e: Extents, c: shared_mma.Config, warp: int) -> tuple[Counts, int]:
    """For one thread: its counts, and its registers."""
    (across, down), (each, vectors) = c.tile, _staging_counts(e, c, warp)
    steps = c.slab * 4 / e.itemsize / c.split / c.fragment[2]
    each |= {
        "fragments": each["iterations"] * steps * (across + down),
        "products": each["iterations"] * steps * across * down,
        "finishes": down,
        "code": vectors + across * down * steps,
    }
    return each, c.registers


def _chunks(e: Extents, c: register_mma.Config) -> int:
    return max(math.ceil(e.depth / 32 / c.split), 1)


def _direct_counts(e: Extents, c: register_mma.Config, warp: int) -> tuple[Counts, int]:
    (across, down), chunks = c.tile, _chunks(e, c)
    ahead = min(c.ahead, chunks)
    each: Counts = {
        "iterations": math.ceil(chunks / ahead),
        "chunks": chunks,
        "loads": chunks * 2 * across,
        "lines": chunks * 2 * down,
        "left bytes": chunks * 64 * c.split * c.block[1] / c.thread_count,
        "right bytes": chunks * 64 * c.split * c.block[0] / c.thread_count,
        "finishing code": 8 * across * down / c.split / c.passes,
        "deviations": c.split * e.normed,
        "im2col": chunks * (2 * down + 1) * (e.taps > 1),
        "moments": chunks * down * e.normed,
        "products": chunks * 2 * across * down,
        "finishes": c.passes,
        "barriers": c.passes * (c.split > 1),
        "code": min(chunks, 2 * ahead + chunks % ahead) * (across + down + across * down),
        "threads": c.thread_count / warp,
    }
    return each, c.registers


def _staged_counts(e: Extents, c: shared_fma.Config, warp: int) -> tuple[Counts, int]:
    (columns, rows), (each, vectors) = c.tile, _staging_counts(e, c, warp)
    steps = each["iterations"] * c.slab / 4 / c.split
    converted = (rows + columns) * (e.itemsize < 4)
    each |= {
        "fragments": steps * (rows + columns),
        "products": steps * (rows * columns + converted) * 16 / e.itemsize,
        "finishes": c.split > 1,
        "code": vectors + rows * columns / 4,
    }
    return each, c.registers


def _thread_counts(e: Extents, c: register_fma.Config, warp: int) -> tuple[Counts, int]:
    (columns, rows), across = c.tile, c.threads[0]
    iterations = math.ceil(e.depth / c.split / c.chunk / c.unroll)
    chunks, chunk_bytes = iterations * c.unroll, c.chunk * e.itemsize
    # The threads of a warp differ in column first, then in slice, then in row.
    slices = min(c.split, warp // across)
    left_lines = warp // across // slices * math.ceil(slices * chunk_bytes / 128)
    right_lines = slices * math.ceil(across * chunk_bytes / 128)
    converted = c.core == "integer" or (c.core == "fma" and e.itemsize < 4)
    products = rows * columns * c.chunk * {"fma": 1, "dot": 0.5, "integer": 2}[c.core]
    each: Counts = {
        "iterations": iterations,
        "loads": chunks * (rows + columns),
        "lines": chunks * (rows * left_lines + columns * right_lines),
        "bytes": chunks * chunk_bytes * c.split * sum(c.block) / c.thread_count,
        "im2col": chunks * (rows + 2) * (e.taps > 1),
        "products": chunks * (products + converted * (rows + columns) * c.chunk),
        "finishes": c.split > 1,
        "slices": c.split,
        "code": products * c.unroll,
    }
    return each, c.registers(e.itemsize, e.taps > 1)
