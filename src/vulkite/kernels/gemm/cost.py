"""Ranking GEMM configurations by a model of their run time.

A workgroup has a latency, which other workgroups on its core can hide, and work, which they share.
Each is a weighted sum of counts. `bench/fit.py` fits the weights to `bench/sweep.py`'s timings.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from vulkite.kernels.gemm import matrix_core, thread_core
from vulkite.kernels.gemm.problems import Problem
from vulkite.targets import Target

Config = thread_core.Config | matrix_core.Config
Counts = dict[str, float]

# Nanoseconds for each count, measured on an H100: (latency, work), for each core.
WEIGHTS: dict[str, tuple[Counts, Counts]] = {
    "matrix": (
        {
            "iterations": 60.2,
            "lines": 0.965,
            "im2col": 9.39,
            "products": 0.064,
            "residuals": 44.3,
            "requantizing": 6.03,
            "waits": 3.19,
            "outputs": 1.76,
            "partials": 2.6,
            "first iterations": 76.5,
            "first finishes": 53.8,
            "first waits": 74.3,
            "first start": 1230.0,
        },
        {
            "iterations": 0.318,
            "loads": 2.66,
            "lines": 0.598,
            "im2col": 0.289,
            "fragments": 0.595,
            "products": 1.36,
            "code": 4.57,
            "residuals": 2.81,
            "partials": 2.22,
            "scattered": 0.679,
            "products of 2x1": 0.792,
            "products of 1x1": 1.52,
            "products of 1x2": 0.626,
            "products of 4x2": 0.179,
            "products of 2x2": 0.125,
            "products of 2x4": 0.074,
            "products of 4x4": 0.109,
        },
    ),
    "thread": (
        {
            "loads": 6.82,
            "lines": 0.343,
            "slices": 1.46,
            "start": 400.0,
            "outputs": 7.36,
            "first iterations": 65.6,
            "first loads": 6.56,
            "first lines": 0.491,
            "first residuals": 32.5,
            "first waits": 317.0,
            "first start": 847.0,
            "first outputs": 26.7,
        },
        {
            "iterations": 4.15,
            "loads": 0.144,
            "lines": 0.315,
            "bytes": 0.123,
            "im2col": 0.331,
            "products": 0.0934,
            "slices": 0.0885,
            "residuals": 3.43,
            "outputs": 0.497,
            "partials": 2.91,
            "scattered": 0.716,
            "products of 4x1": 0.226,
            "products of 4x2": 0.0211,
            "products of 8x4": 0.0791,
            "products of 4x4": 0.000947,
            "products of 8x2": 0.0347,
            "products of 8x8": 0.0692,
        },
    ),
}
_REGISTER_FILE, _SHARED_BYTES, _MOST_THREADS, _WARP = 65536, 228 << 10, 2048, 32


class Extents(NamedTuple):
    batches: int
    rows: int
    columns: int
    depth: int
    itemsize: int
    taps: int  # More than one means im2col arithmetic.
    residuals: int


def extents_of(problem: Problem) -> Extents:
    shape = problem.batches, problem.rows, problem.columns, problem.depth
    batches, rows, columns, depth = map(problem.job.estimate, shape)
    taps = math.prod(window.size for window in problem.job.node.attributes.get("windows", ()))
    return Extents(
        batches, rows, columns, depth, problem.factor_type.itemsize, taps, problem.job.out.reads
    )


def ranked(problem: Problem) -> list[Config]:
    return _ranked(extents_of(problem), problem.target, problem.dtype, matrix_core.suits(problem))


@lru_cache(maxsize=256)
def _ranked(extents: Extents, target: Target, dtype: str, matrices: bool) -> list[Config]:
    device = target.device
    slow = {"matrix": not target.use_matrices, "dot": not device.fast_dot}

    def rank(config: Config) -> tuple[float, ...]:
        if device.kind == "software":
            return slow.get(config.core, False), config.tile != (16, min(extents.rows, 2))
        unsuited = not target.spare_registers and _too_much_for_a_small_gpu(extents, config, target)
        return slow.get(config.core, False), unsuited, nanoseconds(extents, config, target.cores)

    configs = thread_core.configs(target, dtype) + matrix_core.configs(target, dtype) * matrices
    return sorted(configs, key=rank)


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
    return "matrix" if config.core == "matrix" else "thread"


def blend(latency: float, work: float) -> float:
    """Between the larger of the two, which is perfect overlap, and their sum."""
    return (latency**1.5 + work**1.5) ** (1 / 1.5)  # type: ignore[no-any-return]


def counts(e: Extents, c: Config, cores: int) -> tuple[Counts, Counts]:
    """What the busiest core waits for, and what it works through."""
    (columns, rows), threads = c.block, c.thread_count
    if isinstance(c, matrix_core.Config):
        each, registers = _matrix_counts(e, c)
    else:
        each, registers = _thread_counts(e, c)
    outputs = rows * columns / threads
    each["residuals"] = outputs * e.residuals
    each["requantizing"] = outputs * (e.itemsize == 1) * (1 + e.residuals)
    each["waits"] = each["finishes"] * e.residuals
    each |= {"start": 1, "outputs": outputs, "partials": outputs * c.split * bool(c.shared_bytes)}
    groups = math.ceil(
        e.batches * math.ceil(e.rows / rows) * math.ceil(e.columns / columns) / cores
    )
    limits = _REGISTER_FILE // (registers * threads), _SHARED_BYTES // (c.shared_bytes + 1024)
    waves = math.ceil(groups / max(min(*limits, _MOST_THREADS // threads), 1))
    latency = {name: count * waves for name, count in each.items()}
    latency |= {f"first {name}": count for name, count in each.items()}  # With cold caches.
    work = {name: count * groups * threads / _WARP for name, count in each.items()}
    # Short rows waste most of each line of memory that they touch.
    work["scattered"] = groups * rows * math.ceil(columns / 32)
    # Compilers schedule some tiles better than others.
    work["products of {}x{}".format(*c.tile)] = work["products"]
    return latency, work


def _matrix_counts(e: Extents, c: matrix_core.Config) -> tuple[Counts, int]:
    """For one thread: its counts, and its registers."""
    (across, down), (columns, rows) = c.tile, c.block
    slabs = math.ceil(e.depth * e.itemsize / 4 / c.slab)
    steps = slabs * c.slab * 4 / e.itemsize / c.split / c.fragment[2]
    left, right = (math.ceil(lines * c.slab / 4 / c.thread_count) for lines in (rows, columns))
    each: Counts = {
        "iterations": slabs,
        "loads": slabs * (left + right),
        "lines": slabs * (rows + columns) * math.ceil(c.slab / 32) * _WARP / c.thread_count,
        "im2col": slabs * left * (e.taps > 1),
        "fragments": steps * (across + down),
        "products": steps * across * down,
        "finishes": down,
        "code": left + right + across * down * steps / slabs,
    }
    return each, 32 + 8 * across * down + 5 * (left + right) + 4 * (across + down)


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
