"""Ranking GEMM configurations by a model of their run time.

A workgroup has a latency, which other workgroups on its core can hide, and work, which they share.
Each is a weighted sum of counts. `bench/fit.py` fits the weights to `bench/sweep.py`'s timings.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from vulkite.kernels.gemm import direct_core, matrix_core, staged_core, staging, thread_core
from vulkite.kernels.gemm.problems import Problem
from vulkite.targets import REGISTER_FILE, Target

Config = thread_core.Config | staged_core.Config | matrix_core.Config | direct_core.Config
Counts = dict[str, float]

# Nanoseconds for each count, measured on an H100: (latency, work), for each core.
WEIGHTS: dict[str, tuple[Counts, Counts]] = {
    "direct": (
        {
            "chunks": 24.6,
            "deviations": 112.0,
            "first chunks": 33.0,
            "first code": 9.72,
            "first deviations": 70.9,
            "first finishes": 30.2,
            "first finishing code": 11.1,
            "first moments": 48.2,
            "first outputs": 4.28,
            "first residuals": 1.32,
            "first start": 1060.0,
            "im2col": 3.41,
            "iterations": 45.6,
            "left bytes": 0.129,
            "lines": 1.1,
            "moments": 21.0,
            "products": 0.484,
            "residuals": 7.61,
            "right bytes": 0.141,
            "waits": 87.7,
        },
        {
            "chunks": 0.701,
            "deviations": 7.25,
            "im2col": 0.348,
            "left bytes": 0.132,
            "lines": 1.45,
            "loads": 0.287,
            "moments": 2.41,
            "partials": 2.35,
            "products": 0.821,
            "products of 1x1": 0.439,
            "products of 1x2": 0.441,
            "products of 1x3": 1.47,
            "products of 1x4": 1.02,
            "products of 2x1": 0.268,
            "products of 2x2": 0.173,
            "products of 2x3": 0.603,
            "products of 2x4": 0.814,
            "products of 3x1": 0.523,
            "products of 3x2": 0.423,
            "products of 3x3": 0.609,
            "products of 3x4": 1.28,
            "products of 4x1": 0.671,
            "products of 4x2": 0.122,
            "products of 4x3": 0.0257,
            "products of 4x4": 0.208,
            "residuals": 1.89,
            "right bytes": 0.105,
            "scattered": 0.906,
            "threads": 0.768,
            "waits": 7.78,
        },
    ),
    "matrix": (
        {
            "first finishes": 52.4,
            "first iterations": 67.5,
            "first start": 1340.0,
            "first waits": 33.8,
            "im2col": 8.95,
            "iterations": 60.0,
            "lines": 1.08,
            "outputs": 3.43,
            "partials": 1.43,
            "products": 0.285,
            "requantizing": 7.13,
            "residuals": 38.5,
        },
        {
            "code": 4.28,
            "fragments": 0.479,
            "im2col": 0.355,
            "iterations": 0.509,
            "lines": 0.578,
            "loads": 2.61,
            "partials": 2.22,
            "products": 1.39,
            "products of 1x1": 1.83,
            "products of 1x2": 0.763,
            "products of 1x3": 0.449,
            "products of 2x1": 0.941,
            "products of 2x2": 0.179,
            "products of 2x3": 0.169,
            "products of 2x4": 0.11,
            "products of 3x1": 0.982,
            "products of 3x2": 0.305,
            "products of 3x3": 0.772,
            "products of 4x2": 0.202,
            "products of 4x4": 0.108,
            "residuals": 2.6,
            "scattered": 0.828,
        },
    ),
    "staged": (
        {
            "first finishes": 175.0,
            "first fragments": 0.127,
            "first iterations": 72.3,
            "first outputs": 1.06,
            "first partials": 3.07,
            "first start": 1320.0,
            "first waits": 140.0,
            "fragments": 0.821,
            "im2col": 30.5,
            "products": 0.433,
            "residuals": 21.4,
        },
        {
            "code": 5.38,
            "fragments": 0.835,
            "lines": 0.457,
            "loads": 4.17,
            "products": 0.105,
            "products of 4x2": 0.0356,
            "products of 4x4": 0.000771,
            "products of 4x7": 0.0156,
            "products of 8x4": 0.0232,
            "products of 8x8": 0.0806,
            "residuals": 1.9,
        },
    ),
    "thread": (
        {
            "first iterations": 53.1,
            "first lines": 0.534,
            "first loads": 3.55,
            "first outputs": 32.1,
            "first products": 0.0163,
            "first residuals": 72.5,
            "first start": 933.0,
            "first waits": 182.0,
            "iterations": 27.9,
            "lines": 0.168,
            "loads": 8.72,
            "slices": 1.37,
            "start": 451.0,
            "waits": 31.8,
        },
        {
            "bytes": 0.0926,
            "im2col": 0.404,
            "iterations": 3.09,
            "lines": 0.309,
            "loads": 0.407,
            "outputs": 0.222,
            "partials": 2.95,
            "products": 0.0974,
            "products of 4x1": 0.254,
            "products of 4x2": 0.0128,
            "products of 4x4": 0.00207,
            "products of 8x2": 0.0216,
            "products of 8x4": 0.0797,
            "products of 8x8": 0.0893,
            "residuals": 2.03,
            "scattered": 0.899,
            "slices": 0.0758,
        },
    ),
}
_SHARED_BYTES, _MOST_THREADS, _WARP = 228 << 10, 2048, 32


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
    taps = math.prod(window.size for window in problem.job.node.attributes.get("windows", ()))
    itemsize, residuals = problem.factor_type.itemsize, problem.job.out.reads
    return Extents(batches, rows, columns, depth, itemsize, taps, residuals, problem.is_normed)


def ranked(problem: Problem) -> list[Config]:
    staged = staging.suits(problem)
    matrices = staged and matrix_core.suits(problem)
    direct = matrices and direct_core.suits(problem)
    configs = _ranked(extents_of(problem), problem.target, problem.dtype, staged, matrices, direct)
    return [c for c in configs if _can_norm(problem, c)] if problem.is_normed else configs


def _can_norm(problem: Problem, c: Config) -> bool:
    moments = (
        direct_core.moment_words(problem.target, c) if isinstance(c, direct_core.Config) else 0
    )
    fits = problem.target.allows(0, c.shared_bytes + 4 * (moments + 1) * c.block[1])
    return fits and not isinstance(c, thread_core.Config)


@lru_cache(maxsize=256)
def _ranked(
    extents: Extents, target: Target, dtype: str, staged: bool, matrices: bool, direct: bool
) -> list[Config]:
    device = target.device
    slow = dict.fromkeys(["matrix", "direct"], not target.use_matrices) | {
        "dot": not device.fast_dot
    }

    def rank(config: Config) -> tuple[float, ...]:
        if target.counts_instructions:
            return slow.get(config.core, False), _instructions(extents, config)
        if _is_hopeless(extents, config, direct and target.use_matrices):
            return slow.get(config.core, False), True, math.inf
        unsuited = not target.splits_freely and _too_much_for_a_small_gpu(extents, config, target)
        return slow.get(config.core, False), unsuited, nanoseconds(extents, config, target.cores)

    configs: list[Config] = [
        *thread_core.configs(target, dtype),
        *staged_core.configs(target, dtype) * staged,
        *matrix_core.configs(target, dtype) * matrices,
    ]
    if direct:
        configs += (c for c in direct_core.configs(target) if c.ahead <= _chunks(extents, c))
    return sorted(configs, key=rank)


def _is_hopeless(e: Extents, c: Config, direct: bool) -> bool:
    """Beside the direct core's best. Estimating them all would take most of a compile."""
    if not isinstance(c, direct_core.Config):
        return direct
    columns, rows = c.block
    idle = rows >= 2 * e.rows + 32 or columns >= 2 * e.columns + 32 or 16 * c.split > e.depth + 32
    return direct and idle


def _instructions(e: Extents, c: Config) -> float:
    """For a software driver, which pays once for what all of a workgroup's threads load."""
    if not isinstance(c, thread_core.Config) or c.threads[0] > 1:
        return math.inf
    columns, rows = c.tile
    groups = math.ceil(e.rows / c.block[1]) * math.ceil(e.columns / columns)
    return groups * (8 * columns + 35 * rows + 3.5 * rows * columns)


def _too_much_for_a_small_gpu(e: Extents, c: Config, target: Target) -> bool:
    """Whether it splits K further than is needed to fill the cores, or would spill."""
    if not isinstance(c, thread_core.Config):
        return False
    threads = e.batches * math.ceil(e.rows / c.tile[1]) * math.ceil(e.columns / c.tile[0]) * c.split
    oversplit = (c.split > 1 and threads > target.cores * 512) or c.split > 8
    # Each row of im2col keeps its own coordinates, and the sums of a split stay live for longer.
    registers = c.registers(4 if c.core == "integer" else e.itemsize)
    registers += 3 * c.tile[1] * (e.taps > 1) + 4 * (c.split > 1)
    registers += 2 * c.tile[0] * (c.core == "fma" and e.itemsize < 4)  # Weights, once widened.
    spills = registers > target.registers + 2
    return oversplit or spills


def nanoseconds(extents: Extents, config: Config, cores: int) -> float:
    latency, work = (
        sum(weights.get(name, 0) * count for name, count in some.items())
        for weights, some in zip(WEIGHTS[family(config)], counts(extents, config, cores))
    )
    return float(blend(latency, work))


def family(config: Config) -> str:
    return config.core if config.core in WEIGHTS else "thread"


def blend(latency: float, work: float) -> float:
    """Between the larger of the two, which is perfect overlap, and their sum."""
    return (latency**1.5 + work**1.5) ** (1 / 1.5)  # type: ignore[no-any-return]


def counts(e: Extents, c: Config, cores: int) -> tuple[Counts, Counts]:
    """What the busiest core waits for, and what it works through."""
    (columns, rows), threads = c.block, c.thread_count
    if isinstance(c, direct_core.Config):
        each, registers = _direct_counts(e, c)
    elif isinstance(c, matrix_core.Config):
        each, registers = _matrix_counts(e, c)
    elif isinstance(c, staged_core.Config):
        each, registers = _staged_counts(e, c)
    else:
        each, registers = _thread_counts(e, c)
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
        e.batches * math.ceil(e.rows / rows) * math.ceil(e.columns / columns) / cores
    )
    limits = REGISTER_FILE // (registers * threads), _SHARED_BYTES // (c.shared_bytes + 1024)
    waves = math.ceil(groups / max(min(*limits, _MOST_THREADS // threads), 1))
    latency = {name: count * waves for name, count in each.items()}
    latency |= {f"first {name}": count for name, count in each.items()}  # With cold caches.
    work = {name: count * groups * threads / _WARP for name, count in each.items()}
    # Short rows waste most of each line of memory that they touch.
    work["scattered"] = groups * rows * math.ceil(columns / 32)
    # Compilers schedule some tiles better than others.
    work["products of {}x{}".format(*c.tile)] = work["products"]
    return latency, work


def _staging_counts(e: Extents, c: matrix_core.Config | staged_core.Config) -> tuple[Counts, int]:
    """For one thread: its counts, and the vectors that it stages for a slab."""
    slabs = math.ceil(e.depth * e.itemsize / 4 / c.slab)
    right, left = (math.ceil(lines * c.slab / 4 / c.thread_count) for lines in c.block)
    each: Counts = {
        "iterations": slabs,
        "loads": slabs * (left + right),
        "lines": slabs * sum(c.block) * math.ceil(c.slab / 32) * _WARP / c.thread_count,
        "im2col": slabs * left * (e.taps > 1),
        "moments": slabs * left * e.normed,
    }
    return each, left + right


def _matrix_counts(e: Extents, c: matrix_core.Config) -> tuple[Counts, int]:
    """For one thread: its counts, and its registers."""
    (across, down), (each, vectors) = c.tile, _staging_counts(e, c)
    steps = c.slab * 4 / e.itemsize / c.split / c.fragment[2]
    each |= {
        "fragments": each["iterations"] * steps * (across + down),
        "products": each["iterations"] * steps * across * down,
        "finishes": down,
        "code": vectors + across * down * steps,
    }
    return each, 32 + 8 * across * down + 5 * vectors + 4 * (across + down)


def _chunks(e: Extents, c: direct_core.Config) -> int:
    return max(math.ceil(e.depth / 32 / c.split), 1)


def _direct_counts(e: Extents, c: direct_core.Config) -> tuple[Counts, int]:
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
        "threads": c.thread_count / _WARP,
    }
    return each, c.registers - 8 * (c.ahead - ahead) * (across + down)


def _staged_counts(e: Extents, c: staged_core.Config) -> tuple[Counts, int]:
    (columns, rows), (each, vectors) = c.tile, _staging_counts(e, c)
    steps = each["iterations"] * c.slab / 4 / c.split
    converted = (rows + columns) * (e.itemsize < 4)
    each |= {
        "fragments": steps * (rows + columns),
        "products": steps * (rows * columns + converted) * 16 / e.itemsize,
        "finishes": c.split > 1,
        "code": vectors + rows * columns / 4,
    }
    return each, 24 + rows * columns + 8 * vectors + 4 * (rows + columns)


def _thread_counts(e: Extents, c: thread_core.Config) -> tuple[Counts, int]:
    (columns, rows), across = c.tile, c.threads[0]
    iterations = math.ceil(e.depth / c.split / c.chunk / c.unroll)
    chunks, chunk_bytes = iterations * c.unroll, c.chunk * e.itemsize
    # The threads of a warp differ in column first, then in slice, then in row.
    slices = min(c.split, _WARP // across)
    left_lines = _WARP // across // slices * math.ceil(slices * chunk_bytes / 128)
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
    return each, 20 + rows * columns + (rows + columns) * c.unroll * chunk_bytes // 8
