"""The ways to run `lean`, ranked by what they execute and keep."""

import itertools
import math
from dataclasses import dataclass

from vulkite import hardware, sizes
from vulkite.graph.node import FLOAT16
from vulkite.kernels.access.tensors import VECTOR
from vulkite.kernels.common.arithmetic import Arithmetic, arithmetic_named
from vulkite.kernels.common.job import Job
from vulkite.targets.chips import Work

TOGETHER = 2  # Keys whose values one trip takes.


@dataclass(frozen=True)
class Config:
    core: str
    arithmetic: str
    tile: tuple[int, int]  # Keys and queries, of the scores that a thread works out together.
    columns: int  # Of the output, that a thread owns,
    span: int  # and that it adds to in one loop.
    chunk: int  # Numbers in one load.
    sharers: int  # Threads for each query.
    # How they pass on their weights: by "shuffle" or in "shared" memory. With "none", each works
    # out every score.
    exchange: str


def padded_sizes(job: Job) -> tuple[int, int]:
    """The depth of a key, and the width of a value."""
    depth, width = (sizes.evaluate(sizes.round_up(x.shape[-1], VECTOR)) for x in job.inputs[1:3])
    return depth, width


def candidates(job: Job) -> list[Config]:
    target, (depth, width) = job.target, padded_sizes(job)
    halves = all(x.stored_type == FLOAT16 for x in job.inputs[:3])
    packs = halves and job.dtype == "fp16" and target.multiplies_halves
    chunks = sorted({VECTOR, math.gcd(depth, width, 8 if halves else VECTOR)})
    configs = []
    for arithmetic, tile, chunk, span, spans in itertools.product(
        ("fp32", "fp16")[: 1 + packs],
        ((4, 1), (4, 2), (8, 1), (8, 2), (4, 4)),
        chunks,
        (4, 8, 16, 32),
        (1, 2, 3),
    ):
        columns = span * spans
        if not (depth and chunk <= span and columns <= width <= columns * target.threads):
            continue
        sharers = math.ceil(width / columns)
        ways = [(sharers, "none")]
        if sharers > 1 and target.shared_on_chip:
            ways.append((sharers, "shared"))
        if (
            1 < sharers <= hardware.SHUFFLING_THREADS
            and hardware.SHUFFLES in target.device.features
        ):
            ways.append((1 << (sharers - 1).bit_length(), "shuffle"))
        configs += [Config("fma", arithmetic, tile, columns, span, chunk, *way) for way in ways]

    def rank(config: Config) -> tuple[float, int]:
        work = _work(job, config, itemsize=2 if halves else 4)
        return target.counted.cycles(work, target.cores), work.registers

    return sorted(configs, key=rank)


def _work(job: Job, c: Config, itemsize: int) -> Work:
    (keys, queries), (depth, width), chip = c.tile, padded_sizes(job), job.target.counted
    arithmetic = arithmetic_named(c.arithmetic, job.target)
    each, words = arithmetic.instructions(chip, itemsize), c.chunk * itemsize / 4
    wide = Arithmetic().instructions(chip, itemsize)  # Scores are in fp32.
    # For each block of keys.
    scored = 1 if c.exchange == "none" else 1 / c.sharers
    score_loads, value_loads = (keys + queries) * depth / c.chunk, keys * c.columns / c.chunk
    scoring = queries * keys * (depth + 16) + 8 * depth / c.chunk
    scoring += score_loads * (chip.load + c.chunk * wide.operand)
    adding = queries * c.columns * (keys * each.product + 1 + each.widening)
    adding += value_loads * (chip.load + c.chunk * each.operand)
    adding += c.columns / c.span * keys / TOGETHER * (5 + queries * keys / 2)
    adding += queries * (20 + keys)

    per_register = arithmetic.sums_in_a_register
    keys_in_flight, values_in_flight = (keys + queries) * words, TOGETHER * c.span * itemsize / 4
    if chip.hoists == "none":
        keys_in_flight, values_in_flight = (1 + queries) * words, 2 * words
    weights = queries * (keys / per_register * (2 if c.exchange == "shuffle" else 1) + 2)
    registers = max(
        keys_in_flight * chip.registers_for_a_word + queries * (keys + 1),
        values_in_flight * chip.registers_for_a_word
        + queries * c.span / per_register
        + weights
        + 4,
    )
    registers += queries * (1.25 * c.columns + keys / 2 + 2) + 9
    registers += (1 + queries) * c.chunk / 2 * (wide.operand > 0)  # Widened operands.

    blocks = job.estimate(job.inputs[1].shape[-2]) / keys
    threads = math.ceil(job.estimate(sizes.product(job.node.shape[:-1])) / queries) * c.sharers
    return Work(
        threads,
        round(registers),
        instructions=blocks * (scored * scoring + adding),
        loads=blocks * (scored * score_loads + value_loads),
        cached_bytes=threads / job.target.threads * blocks * keys * (depth + width) * itemsize,
        activation_bytes=sum(job.estimate(x.size) for x in (job.node, *job.node.inputs[:3]))
        * itemsize,
    )
