"""The ways to run a `LeanLayer`, ranked by what they execute, keep and move."""

import itertools
import math
from typing import NamedTuple

from vulkite import lang, sizes
from vulkite.graph import ops
from vulkite.graph.node import is_numeric
from vulkite.graph.ops import Window
from vulkite.graph.windows import always_has_pixels
from vulkite.kernels.access.tensors import VECTOR
from vulkite.kernels.common.arithmetic import arithmetic_named, arithmetics_for
from vulkite.kernels.common.job import Job
from vulkite.kernels.depthwise.configs import TILES, UNROLLED_TAPS, Config
from vulkite.targets.chips import Work

_START, _LOOP, _RESULT = 25, 10, 6  # Instructions: for a thread, for a trip and for each result.


def candidates(job: Job) -> list[Config]:
    target = job.target
    taps = ops.Conv.of(job.node).taps
    multiplies_channels = job.node.shape[1] != job.inputs[0].shape[1]
    if not is_numeric(job.node.inputs[1]) or multiplies_channels or not always_has_pixels(job.node):
        return []
    lane_counts = {VECTOR, sizes.alignment(sizes.round_up(job.node.shape[1], VECTOR), 8)}
    configs = [
        Config(tile, lanes, rows, name)
        for name in arithmetics_for(job)
        for tile, lanes, rows in itertools.product(
            TILES, sorted(lane_counts), ("unrolled", "loop", "taps")
        )
        if taps <= arithmetic_named(name, target).most_terms
        and lanes * job.inputs[0].itemsize <= lang.VECTOR_BYTES
        and (taps <= UNROLLED_TAPS if rows == "unrolled" else tile[1] == 1)
        and (rows != "taps" or tile == (1, 1))
    ]
    chip = target.counted
    # A thread with one pixel is there to keep every thread that a core has room for.
    room = chip.residency[0][0] if target.depthwise_tile == (1, 1) else chip.registers

    def rank(config: Config) -> tuple[float, ...]:
        width, height = config.tile
        allowed = width <= target.depthwise_tile[0] and height <= target.depthwise_tile[1]
        slow = config.arithmetic == "dot" and not target.device.fast_dot
        counted = work(job, config)
        excess = max(counted.registers - room, 0)
        return not allowed, slow, excess, -width * height, chip.cycles(counted, target.cores)

    return sorted(configs, key=rank)


class _Loads(NamedTuple):
    """What one thread reads."""

    rows: int  # Of pixels,
    columns: int
    words: float  # and of each.
    weight_words: float  # Of each tap.
    taps_at_once: int


def _loads(job: Job, config: Config) -> _Loads:
    def reached(pixels: int, window: Window) -> int:
        return min((pixels - 1) * window.stride + window.reach, pixels * window.size)

    (width, height), (down, across) = config.tile, ops.Conv.of(job.node).windows
    itemsize, arithmetic = job.inputs[0].itemsize, arithmetic_named(config.arithmetic, job.target)
    weight_size = 4 if config.arithmetic == "dot" else arithmetic.weight_size(itemsize)
    at_once = {"unrolled": down.size * across.size, "loop": across.size, "taps": 1}[config.rows]
    words, weight_words = (config.lanes * size / 4 for size in (itemsize, weight_size))
    return _Loads(reached(height, down), reached(width, across), words, weight_words, at_once)


def work(job: Job, config: Config) -> Work:
    chip, read = job.target.counted, _loads(job, config)
    down, across = ops.Conv.of(job.node).windows
    each = arithmetic_named(config.arithmetic, job.target).instructions(
        chip, job.inputs[0].itemsize
    )
    lanes, taps, pixels = config.lanes, down.size * across.size, read.rows * read.columns
    results = math.prod(config.tile) * lanes
    product = 1 if config.arithmetic == "dot" else each.product  # It takes only one of its terms.
    loads = pixels + taps * read.weight_words / 4
    instructions = results * (taps * product + each.widening + _RESULT)
    instructions += lanes * (taps * each.weight + pixels * each.operand) + pixels * read.words
    instructions += loads * chip.load + (taps / read.taps_at_once - 1) * _LOOP + _START
    threads = max(job.estimate(job.node.size) // results, 1)
    moved = job.node.inputs[0].size * job.inputs[0].itemsize + job.node.size * job.out.itemsize
    nbytes, registers = job.estimate(moved), _registers(job, config, read, each.operand > 0)
    return Work(threads, registers, instructions, loads, nbytes * down.size / 2, nbytes)


def _registers(job: Job, config: Config, read: _Loads, widens: bool) -> int:
    chip = job.target.counted
    width, height = config.tile
    down, across = ops.Conv.of(job.node).windows
    lanes, is_large = config.lanes, read.taps_at_once > 9
    sums = (
        width * height * lanes / arithmetic_named(config.arithmetic, job.target).sums_in_a_register
    )
    inputs = min(read.columns, width * read.taps_at_once)
    if chip.hoists == "none":
        reused = across.size * read.weight_words * min(height, down.size) * (width > 1)
        operands = 2 * read.words + 1.5 * lanes * widens
        bounds = read.taps_at_once * (1 if is_large else 0.5) + inputs
        return round(max(sums, lanes) + reused + operands + bounds + 5)
    if config.rows == "unrolled":
        # Arithmetic sinks into the branches that store an edge's pixels, and keeps its inputs.
        has_edge = any(map(sizes.evaluate, (job.node.shape[2] % height, job.node.shape[3] % width)))
        rows = down.stride * down.dilation * (2 if has_edge and down.stride > 1 else 1)
        inputs *= read.rows if chip.hoists == "all" else rows
    waiting = read.taps_at_once * read.weight_words * (1.5 if is_large else 1)
    waiting += inputs * max(read.words, 3 if config.arithmetic == "bytes" else 2) + lanes - VECTOR
    addresses = 4 * inputs * (chip.registers_for_a_word - 1)
    return round(sums + waiting * chip.registers_for_a_word + addresses + 4)
