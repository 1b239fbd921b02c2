"""Each patch of an image times a small matrix on both sides.

A thread takes four channels of a patch, or where registers are few, some columns of its result.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial

from vulkite import lang, sizes
from vulkite.graph import ops
from vulkite.graph.ops.windowed import Matrix
from vulkite.kernels.access.tensors import VECTOR, broadcast_index
from vulkite.kernels.common.job import Job
from vulkite.lang import Value
from vulkite.sizes import Size
from vulkite.targets.chips import Chip, Work

Vectors = Callable[[int], list[Value]]  # Each is traced when it is first asked for.


@dataclass(frozen=True)
class Config:
    threads: int
    sharers: int = 1  # Of a patch.


def name(job: Job) -> str:
    return "winograd_transform"


def candidates(job: Job) -> list[Config]:
    factors = ops.WinogradTransform.of(job.node).factors
    counts = sharings(factors, job.inputs[0].itemsize, job.target.chip, job.out.reads)
    return [Config(job.target.threads, sharers) for sharers in counts]


def sharings(
    factors: Sequence[Matrix], itemsize: int, chip: Chip | None, residuals: int = 0
) -> list[int]:
    """The numbers of threads that may share a patch, with the fewest that do not spill first."""
    side = len(factors[-1])

    def excess(sharers: int) -> int:
        if not chip:
            return 0
        registers = _registers(factors, sharers, itemsize, chip) + VECTOR * residuals
        return max(registers - chip.registers, 0)

    return sorted((count for count in range(1, side + 1) if side % count == 0), key=excess)


def _registers(factors: Sequence[Matrix], sharers: int, itemsize: int, chip: Chip) -> int:
    """Each column keeps most of its rows while they are being combined."""
    patch, columns = len(factors[0][0]), len(factors[-1]) // sharers
    # For each pixel of a row.
    words = {"none": itemsize, "some": 4 + itemsize / 2, "all": patch * itemsize}[chip.hoists]
    loaded = min(patch, 2 + 2 * columns) * words
    return round(columns * (3 * patch + 1) + loaded * chip.registers_for_a_word + 11)


def work(factors: Sequence[Matrix], patches: int, itemsize: int, chip: Chip) -> Work:
    """For this many patches of four channels each."""
    sharers = sharings(factors, itemsize, chip)[0]
    patch, side = len(factors[0][0]), len(factors[-1])
    loads = patch * min(patch * sharers, patch + 4 * (sharers - 1))
    terms = sum(sum(map(bool, row)) - 1 for factor in factors for row in factor)
    instructions = loads * (chip.load + 1 + VECTOR * chip.widening * (itemsize == 2))
    instructions += VECTOR * terms * (patch + side) + 20 * side**2 + 50 * sharers
    moved = patches * VECTOR * itemsize * (patch**2 + (patch - 2) ** 2)
    return Work(
        threads=patches * sharers,
        registers=_registers(factors, sharers, itemsize, chip),
        instructions=instructions / sharers,
        loads=(loads + side**2) / sharers,
        cached_bytes=patches * VECTOR * itemsize * loads,
        activation_bytes=moved,
    )


def run(job: Job, config: Config) -> None:
    op = ops.WinogradTransform.of(job.node)
    (batch, channels, *area), last = job.node.shape, op.factors[-1]
    side = len(last)
    grid = batch, *(sizes.ceil_div(size, side) for size in area), sizes.ceil_div(channels, VECTOR)
    if config.sharers == 1:
        with lang.each_thread(grid, config.threads) as place:
            _transform(job, place, range(side), all_at_once=not job.target.chip)
        return
    # Each workgroup takes one branch, so none diverges.
    columns = _by_shared_terms(last)
    count, each = sizes.product(grid), side // config.sharers
    groups = sizes.ceil_div(count, config.threads)
    group, thread = lang.launch(groups * config.sharers, config.threads)
    group, sharer = sizes.divide(group, config.sharers)
    number = group * config.threads + thread
    with lang.when(lang.within(number, count)):
        for own in range(config.sharers):
            with lang.when(lang.within(sharer - own, 1)):
                place = sizes.unravel(lang.as_index(lang.local(number), count), grid)
                _transform(job, place, columns[own * each : (own + 1) * each], all_at_once=False)


def _by_shared_terms(matrix: Matrix) -> list[int]:
    """Its rows, in an order in which neighbours have most in common."""
    return sorted(
        range(len(matrix)), key=lambda row: max(i for i, x in enumerate(matrix[row]) if x)
    )


def _transform(job: Job, place: list[Size], own: Sequence[int], all_at_once: bool) -> None:
    """Unless it is done `all_at_once`, a row is loaded only when a result needs it."""
    op, (x, scale) = ops.WinogradTransform.of(job.node), job.inputs
    (image, top, left, vector), (down, across) = place, op.patches
    side, area, channel = len(op.factors[-1]), job.node.shape[2:], vector * VECTOR

    def pixel(ky: int, kx: int) -> list[Value]:
        index = [image, channel, down.source(top, ky), across.source(left, kx)]
        if down.stride == down.size:  # Such patches cover the image exactly.
            return x.run_inside(index, 1, VECTOR)
        if job.target.chip:
            return x.run_of_pixel(index, VECTOR)
        return x.run(index, 1, VECTOR, lang.all_of(*map(lang.within, index[2:], x.shape[2:])))

    @cache
    def row(ky: int) -> dict[int, list[Value]]:
        pixels = cache(partial(pixel, ky))
        for kx in range(across.size * all_at_once):
            pixels(kx)
        transformed = _times(op.factors, pixels)
        return {dx: transformed(dx) for dx in own}

    def column(dx: int) -> Vectors:
        return _times(op.factors, lambda ky: row(ky)[dx])

    columns = {dx: column(dx) for dx in own}
    if all_at_once:
        for ky in range(down.size):
            row(ky)
        for dx, dy in itertools.product(own, range(side)):
            columns[dx](dy)
        order = [*itertools.product(range(side), own)]
    else:  # Two rows of one column at a time, so that what they share is soon used up.
        rows = _by_shared_terms(op.factors[-1])
        pairs = [rows[at : at + 2] for at in range(0, side, 2)]
        order = [(dy, dx) for pair in pairs for dx in own for dy in pair]
        for dy, dx in order if side < down.size else ():  # An epilogue needs registers too.
            columns[dx](dy)
    for dy, dx in order:
        at = top * side + dy, left * side + dx
        exists = side == down.size or lang.all_of(*map(lang.within, at, area))
        scales = (
            scale.at(broadcast_index([image, channel + i, 0, 0], scale.shape))
            for i in range(VECTOR)
        )
        job.out.write([image, channel, *at], [*map(lang.scaled, columns[dx](dy), scales)], exists)


def _times(factors: Sequence[Matrix], vectors: Vectors) -> Vectors:
    *earlier, matrix = factors
    operands = _times(earlier, vectors) if earlier else vectors

    @cache
    def product(row: int) -> list[Value]:
        places = [at for at, factor in enumerate(matrix[row]) if factor]
        for at in places[1:]:  # The first is often needed only here, so it is loaded last.
            operands(at)
        terms = [(matrix[row][at], operands(at)) for at in places]
        return [_dot((factor, each[lane]) for factor, each in terms) for lane in range(VECTOR)]

    return product


def _dot(terms: Iterable[tuple[float, Value]]) -> Value:
    """Terms that need no multiplying come first, so that each other one is a multiply-add."""
    (factor, value), *others = sorted(terms, key=lambda term: abs(term[0]) != 1)
    total = -value if factor == -1 else value * factor
    for factor, value in others:
        if abs(factor) == 1:
            total += value if factor == 1 else -value
        else:
            total = lang.multiply_add(value, lang.as_value(float(factor)), total)
    return total
