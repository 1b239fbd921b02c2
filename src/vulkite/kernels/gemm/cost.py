"""Ranking GEMM configurations by a model of their run time."""

import math
from typing import NamedTuple

from vulkite import sizes
from vulkite.kernels.gemm import matrix_core, thread_core
from vulkite.kernels.gemm.problems import Problem

Config = thread_core.Config | matrix_core.Config


class Extents(NamedTuple):
    batches: int
    rows: int
    columns: int
    depth: int
    itemsize: int


def ranked(problem: Problem) -> list[Config]:
    target, device = problem.target, problem.target.device
    shape = problem.batches, problem.rows, problem.columns, problem.depth
    extents = Extents(*map(sizes.evaluate, shape), problem.factor_type.itemsize)
    configs = [
        config
        for config in (*thread_core.configs(problem), *matrix_core.configs(problem))
        if config.thread_count <= device.max_threads
        and config.shared_bytes <= device.max_shared_bytes
    ]
    slow = {"matrix": not target.use_matrices, "dot": not device.fast_dot}
    return sorted(
        configs, key=lambda c: (slow.get(c.core, False), cycles(extents, c, target.cores))
    )


def cycles(e: Extents, c: Config, cores: int) -> float:
    groups = e.batches * math.ceil(e.rows / c.block[1]) * math.ceil(e.columns / c.block[0])
    per_core = math.ceil(groups / cores)
    warps = c.thread_count / 32
    if isinstance(c, matrix_core.Config):
        its = math.ceil(e.depth * e.itemsize / 4 / c.slab)
        traffic = sum(c.block) * c.slab * 4
        frag = c.slab / 8 / c.split
        issue = (
            warps * frag * (sum(c.tile) * 4 + c.tile[0] * c.tile[1] * 2) + traffic / 64 + 20 * warps
        )
        regs = 32 + c.tile[0] * c.tile[1] * 8 + traffic / 4 / c.thread_count + sum(c.tile) * 4
        tail = 150 * c.tile[1]
    else:
        its = math.ceil(e.depth / c.split / c.chunk)
        traffic = sum(c.block) * c.split * c.chunk * e.itemsize
        fma = c.tile[0] * c.tile[1] * c.chunk * {"fma": 1, "dot": 0.5, "integer": 2.5}[c.core]
        issue = warps * max((fma + 12 * sum(c.tile)) / 4, sum(c.tile) * 4)
        regs = 24 + c.tile[0] * c.tile[1] + sum(c.tile) * 4
        tail = 100 + 10 * c.split
    resident = max(1, min(65536 // (regs * c.thread_count), 100000 // (c.shared_bytes + 1), 32))
    waves = math.ceil(per_core / resident)
    finish = c.block[0] * c.block[1] * (0.1 + c.split * 0.06)
    return waves * (its * 400 + tail + 400) + per_core * (
        its * max(issue, traffic / 40) + finish + 30
    )
