"""The ways to run a depthwise convolution, ranked for a large GPU and for a small one."""

import itertools
import math
from dataclasses import dataclass

from vulkite import lang, sizes
from vulkite.graph import ops
from vulkite.graph.node import is_numeric
from vulkite.graph.windows import always_has_pixels
from vulkite.kernels.access.tensors import VECTOR
from vulkite.kernels.common.arithmetic import arithmetic_named, arithmetics_for
from vulkite.kernels.common.job import Job
from vulkite.targets.chips import Chip, Work

TILES = (1, 1), (2, 1), (4, 1), (2, 2), (4, 2)
_UNROLLED_TAPS = 25
SPLIT_TILES = 32  # In a workgroup whose threads split the kernel's rows.


@dataclass(frozen=True)
class Config:
    tile: tuple[int, int]  # Width and height.
    lanes: int
    # How the kernel's rows are taken: "unrolled", in a "loop" that needs fewer registers, in a loop
    # over their "taps" that needs fewer still, or "split" between threads. Only when unrolled is a
    # tile more than one row high.
    rows: str
    arithmetic: str = ""  # With one, it is a `LeanLayer`.


def candidates(job: Job) -> list[Config]:
    lean, general = lean_candidates(job), _general_candidates(job)
    return lean + general if job.target.chip else general + lean


def _general_candidates(job: Job) -> list[Config]:
    target, (down, across) = job.target, ops.Conv.of(job.node).windows
    taps, split_threads = down.size * across.size, SPLIT_TILES * down.size
    lane_counts = dict.fromkeys([VECTOR, job.lanes(max(job.out.itemsize, 2))])
    configs = []
    for tile, lanes in itertools.product(TILES, lane_counts):
        can_split = down.size > 1 and target.allows(
            split_threads, 4 * split_threads * tile[0] * lanes
        )
        possible = {
            "unrolled": taps <= _UNROLLED_TAPS,
            "loop": tile[1] == 1,
            "split": tile[1] == 1 and can_split,
        }
        configs += [Config(tile, lanes, rows) for rows in possible if possible[rows]]
    vectors = job.estimate(job.node.size) / VECTOR
    # A large GPU needs many threads before it gains from giving each more to do.
    costs = target.costs.depthwise
    wanted_threads = target.cores * costs.threads_to_fill_a_core if target.cores > 8 else 0
    ways = (
        ["unrolled", "loop", "split"] if target.depthwise_unroll else ["loop", "unrolled", "split"]
    )
    few = vectors < costs.fills_without_splitting * wanted_threads
    if taps > 9 and target.shared_on_chip and few:
        ways.reverse()

    def rank(config: Config) -> tuple[float, ...]:
        width, height = config.tile
        allowed = width <= target.depthwise_tile[0] and height <= target.depthwise_tile[1]
        spills = max(_registers(job, config) - target.registers, 0)
        threads = vectors / (width * height) * (down.size if config.rows == "split" else 1)
        enough = wanted_threads * (costs.fills_for_the_largest_tile if width * height > 4 else 1)
        work = width * height if threads < enough else -width * height
        return not allowed, spills, ways.index(config.rows), config.lanes, work, -width

    return sorted(configs, key=rank)


def _registers(job: Job, config: Config) -> int:
    """The sums, a row of inputs, and the weights that successive rows of the tile reuse."""
    (width, height), (down, across) = config.tile, ops.Conv.of(job.node).windows
    row = (width - 1) * across.stride + across.size
    live_weights = across.size * min(height, down.size)
    return int(config.lanes * (width * height + row + live_weights)) + 8


def lean_candidates(job: Job) -> list[Config]:
    target = job.target
    taps = math.prod(window.size for window in ops.Conv.of(job.node).windows)
    multiplies_channels = job.node.shape[1] != job.inputs[0].shape[1]
    if not is_numeric(job.node.inputs[1]) or multiplies_channels or not always_has_pixels(job.node):
        return []
    stored_size = (job.inputs[0].stored_type or job.inputs[0].dtype).itemsize
    lane_counts = {VECTOR, sizes.alignment(sizes.round_up(job.node.shape[1], VECTOR), 8)}
    configs = [
        Config(tile, lanes, rows, name)
        for name in arithmetics_for(job)
        for tile, lanes, rows in itertools.product(
            TILES, sorted(lane_counts), ("unrolled", "loop", "taps")
        )
        if taps <= arithmetic_named(name, target).most_terms
        and lanes * stored_size <= lang.VECTOR_BYTES
        and (taps <= _UNROLLED_TAPS if rows == "unrolled" else tile[1] == 1)
        and (rows != "taps" or tile == (1, 1))
    ]
    chip = target.counted
    # A thread with one pixel is there to keep every thread that a core has room for.
    room = chip.residency[0][0] if target.depthwise_tile == (1, 1) else chip.registers

    def rank(config: Config) -> tuple[float, ...]:
        width, height = config.tile
        allowed = width <= target.depthwise_tile[0] and height <= target.depthwise_tile[1]
        slow = config.arithmetic == "dot" and not target.device.fast_dot
        counted = lean_work(job, config, chip)
        excess = max(counted.registers - room, 0)
        return not allowed, slow, excess, -width * height, chip.cycles(counted, target.cores)

    return sorted(configs, key=rank)


def lean_work(job: Job, config: Config, chip: Chip) -> Work:
    (width, height), (down, across) = config.tile, ops.Conv.of(job.node).windows
    arithmetic, lanes = arithmetic_named(config.arithmetic, job.target), config.lanes
    itemsize = min((job.inputs[0].stored_type or job.inputs[0].dtype).itemsize, 4)
    each, taps = arithmetic.instructions(chip, itemsize), down.size * across.size
    is_loop = config.rows != "unrolled"
    taps_at_once = {"unrolled": taps, "loop": across.size, "taps": 1}[config.rows]
    columns = min((width - 1) * across.stride + across.reach, width * across.size)
    rows = min((height - 1) * down.stride + down.reach, height * down.size)
    words = lanes * itemsize / 4
    weight_words = lanes * (4 if arithmetic.name == "dot" else arithmetic.weight_size(itemsize)) / 4
    loads = rows * columns + taps * weight_words / 4
    product = 1 if arithmetic.name == "dot" else each.product
    instructions = lanes * (width * height * (taps * product + 7) + taps * each.weight)
    instructions += rows * columns * (lanes * each.operand + words) + loads * chip.load + 25
    instructions += (taps / taps_at_once - 1) * 10 + width * height * lanes * (each.widening - 1)
    sums = width * height * lanes / arithmetic.sums_in_a_register
    if chip.hoists != "none":
        rows_at_once = rows if chip.hoists == "all" else down.stride * down.dilation
        inputs = min(columns, width * taps_at_once) * (1 if is_loop else rows_at_once)
        waiting = taps_at_once * weight_words * (1.3 if taps_at_once > 9 else 1)
        waiting += inputs * max(words, 2) + lanes - VECTOR
        addresses = 4 * inputs * (chip.registers_for_a_word - 1)
        registers = round(sums + waiting * chip.registers_for_a_word + addresses + 4)
    else:
        reused = across.size * weight_words * min(height, down.size) * (width > 1)
        operands = 2 * words + 1.5 * lanes * (each.operand > 0)
        operands += taps_at_once * (1 if taps_at_once > 9 else 0.5)  # Whether each lies inside.
        registers = round(
            max(sums, lanes) + reused + operands + min(columns, width * taps_at_once) + 5
        )
    threads = job.estimate(job.node.size) // (width * height * lanes)
    moved = job.estimate(job.node.inputs[0].size * itemsize + job.node.size * job.out.itemsize)
    return Work(max(threads, 1), registers, instructions, loads, moved * down.size / 2, moved)
