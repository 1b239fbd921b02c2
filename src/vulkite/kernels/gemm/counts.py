"""Ranking GEMM configurations for a small GPU, by what they execute, keep and move."""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from vulkite import sizes
from vulkite.kernels.access.tensors import VECTOR, Stored
from vulkite.kernels.common.arithmetic import Arithmetic, arithmetic_named, arithmetics_for
from vulkite.kernels.gemm import lean, register_fma
from vulkite.kernels.gemm.problems import Convolution, Problem
from vulkite.targets import Target
from vulkite.targets.chips import Chip, Work

Config = lean.Config | register_fma.Config

_TILES = (4, 1), (4, 2), (4, 4), (8, 1), (8, 2), (8, 4)
_FEW_CHANNELS = 12
CORES = {"fp32": "fma", "fp16": "fma", "dot": "dot", "bytes": "integer"}
_SPLITS = 1, 2, 4, 8, 16
# Instructions: for one trip of a loop, a thread's start, each of its results, and finding a source.
_LOOP, _START, _RESULT, _SOURCE = 4, 40, 7, 6


class Product(NamedTuple):
    """All that decides how fast a layer's configurations are."""

    batches: int
    images: int
    area: tuple[int, ...]  # An image's rows, where they are taken in tiles of pixels.
    columns: int
    segment: int
    taps: tuple[int, ...]
    is_padded: bool
    is_view: bool  # Of a stored tensor, so that its rows may lie anywhere.
    is_computed: bool  # As by a gate, which is loaded too.
    is_open: bool
    dtype: str
    itemsize: int  # Of the products' operands,
    input_size: int  # and of the input as it is stored.
    activation_bytes: int  # Of the input and the result.
    arithmetics: tuple[str, ...]  # Those of the lean core. With none, it does not suit.

    @property
    def depth(self) -> int:
        return self.segment * math.prod(self.taps)

    def rows(self, together: int) -> int:
        tile = lean.pixel_tile(together, self.area) if self.area else ()
        return self.images * math.prod(-(-size // n) * n for size, n in zip(self.area, tile))


def product_of(problem: Problem) -> Product:
    job, x = problem.job, problem.x
    images, *area = problem.pixels if type(problem) is Convolution else [problem.rows]
    return Product(
        batches=job.estimate(problem.batches),
        images=job.estimate(images),
        area=tuple(map(job.estimate, area)),
        columns=job.estimate(problem.columns),
        segment=job.estimate(problem.segment),
        taps=tuple(window.size for window in problem.windows),
        is_padded=any(window.before != 0 or window.after != 0 for window in problem.windows),
        is_view=not isinstance(x, Stored),
        is_computed=x.stored_type is None,
        is_open=not isinstance(problem.rows, int),
        dtype=problem.dtype,
        itemsize=problem.factor_type.itemsize,
        input_size=x.itemsize,
        activation_bytes=job.estimate(job.node.inputs[0].size * x.itemsize)
        + job.estimate(job.node.size * job.out.itemsize),
        arithmetics=_arithmetics(problem),
    )


def _arithmetics(problem: Problem) -> tuple[str, ...]:
    """A layer with one vector of results gives pixels or coordinates, and waits for its loads."""
    if not lean.suits(problem):
        return ()
    is_narrow = sizes.surely_at_most(problem.batches * problem.columns, VECTOR)
    return tuple(name for name in arithmetics_for(problem.job) if name != "fp16" or not is_narrow)


@lru_cache(maxsize=512)
def ranked(p: Product, target: Target) -> list[Config]:
    """Where the lean core does not suit, the portable one's configurations."""
    chip = target.counted
    configs = _lean_configs(p, target) if p.arithmetics else register_fma.configs(target, p.dtype)

    def rank(c: Config) -> tuple[float, ...]:
        slow = c.core == "dot" and not target.device.fast_dot
        counted = work(p, c, target)
        crowding = c.shared_bytes > chip.shared_bytes
        return slow, crowding, chip.cycles(counted, target.cores), counted.registers

    return sorted(configs, key=rank)


def cycles(p: Product, target: Target) -> float:
    """Those of the best configuration."""
    chip = target.counted
    return chip.cycles(work(p, ranked(p, target)[0], target), target.cores)


def _lean_configs(p: Product, target: Target) -> Iterator[lean.Config]:
    for tile, split, chunk in itertools.product(_TILES, _SPLITS, (4, 8, 16)):
        if p.segment % (chunk * split) or chunk * p.input_size > 16:
            continue
        threads = _arrangement(p, tile, target.threads // split)
        for name in p.arithmetics:
            row_terms = p.taps[1] * p.segment / split
            # Masked loads need no second set of sums, so they also make the smallest tile smaller.
            is_short = math.prod(p.taps) > 1 and (p.segment <= _FEW_CHANNELS or tile == _TILES[0])
            by_rows = is_short and row_terms <= arithmetic_named(name, target).most_terms
            for masks in ("sums", "loads")[: 1 + by_rows]:
                config = lean.Config(CORES[name], tile, threads, split, name, chunk, masks)
                if target.allows(config.thread_count, config.shared_bytes):
                    yield config


def _arrangement(p: Product, tile: tuple[int, int], threads: int) -> tuple[int, int]:
    """Along the columns and the rows: with few idle, and then as square as may be."""
    rows = p.rows(tile[1])

    def cost(across: int) -> float:
        width, height = across * tile[0], threads // across * tile[1]
        return math.ceil(p.columns / width) * math.ceil(rows / height) * (400 + width + height)

    across = min((1 << bit for bit in range(threads.bit_length())), key=cost)
    return across, threads // across


class _Loops(NamedTuple):
    """What one thread keeps and executes, up to its epilogue."""

    registers: int
    instructions: float
    loads: float


def work(p: Product, c: Config, target: Target) -> Work:
    if isinstance(c, lean.Config):
        arithmetic = arithmetic_named(c.arithmetic, target)
        registers, instructions, loads = _lean_loops(p, c, arithmetic, target.counted)
        weight_size, rows = arithmetic.weight_size(p.itemsize), p.rows(c.tile[1])
    else:
        arithmetic = arithmetic_named("dot" if c.core == "dot" else "fp32", target)
        registers, instructions, loads = _portable_loops(p, c, arithmetic, target.counted)
        weight_size, rows = p.itemsize, p.rows(1)
    results = math.prod(c.tile)
    instructions += _START + _RESULT * results / c.split
    loads += c.tile[1] + 2
    if c.split > 1:  # Each sum passes through shared memory.
        instructions += _START + 2 * results
        loads += results
    width, height = c.block
    groups: float = p.batches * math.ceil(p.columns / width) * math.ceil(rows / height)
    cached = groups * (min(width, p.columns) * weight_size * p.depth)
    cached += groups * min(height, rows) * p.input_size * p.segment * p.taps[0]
    weights = p.batches * p.columns * p.depth * weight_size
    if isinstance(c, lean.Config) and c.split == 1:  # Threads past the last row end at once.
        groups *= rows / (math.ceil(rows / height) * height)
    threads = math.ceil(groups * c.thread_count)
    return Work(threads, registers, instructions, loads, cached, p.activation_bytes, weights)


def _lean_loops(p: Product, c: lean.Config, arithmetic: Arithmetic, chip: Chip) -> _Loops:
    (columns, rows), each = c.tile, arithmetic.instructions(chip, p.itemsize)
    taps, sums, steps = math.prod(p.taps), rows * columns, p.segment // c.chunk // c.split
    input_words = rows * c.chunk * p.input_size / 4 * (1.5 if p.is_computed else 1)
    weight_words = columns * c.chunk * arithmetic.weight_size(p.itemsize) / 4
    masks_sums, masks_loads = (p.is_padded and c.masks == what for what in ("sums", "loads"))
    partials = 0
    if arithmetic.terms < math.inf or masks_sums:
        blocks, _ = arithmetic.blocks(steps, c.chunk)
        partials = taps * blocks if c.masks == "sums" else p.taps[0]
    partial_registers = sums // arithmetic.sums_in_a_register * bool(partials)

    loads = rows + weight_words / 4
    step = c.chunk * (sums * each.product + rows * each.operand + columns * each.weight)
    step += loads * chip.load + input_words * masks_loads + _LOOP
    flush = sums * each.widening + partial_registers * masks_sums + _LOOP
    instructions = taps * (steps * step + rows * _SOURCE + _LOOP) + partials * flush

    totals = sums * (partials != 1)  # A lone partial sum becomes the total.
    weights = min(weight_words, columns + 4) if chip.hoists == "none" else weight_words
    loaded = (input_words + weights) * chip.registers_for_a_word
    widened = (
        (rows + columns) * max(c.chunk / 4 / p.itemsize, 1) * (each.operand > chip.half_operand)
    )
    counters = 8 + 2 * (c.split > 1) + 2 * (partials > taps)
    registers = totals + partial_registers + loaded + widened + _addresses(p, c) + counters
    finishing = VECTOR * c.split + 10  # The slices are read all at once.
    return _Loops(round(max(registers, finishing)), instructions, taps * steps * loads)


def _addresses(p: Product, c: lean.Config) -> int:
    """The registers that its rows need. They share one address if they are evenly spaced."""
    rows = c.tile[1]
    if math.prod(p.taps) > 1:
        return 4 + 9 * rows // 4
    is_uneven = p.is_open or (p.images % rows > 0 and c.split > 1)
    return rows + 1 if is_uneven else (rows - 1) * p.is_view


def _portable_loops(
    p: Product, c: register_fma.Config, arithmetic: Arithmetic, chip: Chip
) -> _Loops:
    (columns, rows), each = c.tile, arithmetic.instructions(chip, p.itemsize)
    product, im2col = each.product * (2 if c.core == "integer" else 1), math.prod(p.taps) > 1
    step = c.chunk * (rows * columns * product + (rows + columns) * each.operand)
    step += (rows + columns) * (chip.load + 1) + rows * 2 * _SOURCE * im2col + _LOOP
    steps = math.ceil(p.depth / c.chunk / c.split)
    return _Loops(c.registers(p.itemsize, im2col) + 5, steps * step, steps * (rows + columns))
