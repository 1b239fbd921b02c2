"""Reducing within a workgroup. A team of its threads shares each vector of the results."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from vulkite import lang, sizes
from vulkite.graph import ops, reductions
from vulkite.graph.node import DType
from vulkite.kernels.access.computed import combined
from vulkite.kernels.access.output import Output
from vulkite.kernels.access.tensors import VECTOR, Index, lane_exists, memory_order
from vulkite.kernels.common.job import Job
from vulkite.lang import Truth, Value
from vulkite.sizes import Size

_UNROLL = 8  # Loads in flight for each thread. No more than this, and later passes reuse them.
_FAN_IN = 16  # Parts that one thread combines between barriers.


@dataclass(frozen=True)
class Config:
    teams: int  # In a workgroup.
    split: int  # Threads in a team.


def neutral(combine: str, dtype: DType) -> Value:
    return lang.constant(reductions.neutral(combine, dtype), lang.register_type(dtype))


def _extents(job: Job) -> tuple[list[int], list[Size], list[Size]]:
    """The axes in memory order, with the kept and the reduced extent of each, in vectors."""
    axis, shape = job.out.axis, list(job.inputs[0].shape)
    shape[axis] = sizes.ceil_div(shape[axis], VECTOR)
    order = memory_order(len(shape), axis)
    axes = ops.AlongAxes.of(job.node).axes
    kept = [1 if each in axes else shape[each] for each in order]
    return order, kept, [shape[each] if each in axes else 1 for each in order]


def candidates(job: Job) -> list[Config]:
    _, kept, reduced = _extents(job)
    teams, length = (job.estimate(sizes.product(shape)) for shape in (kept, reduced))
    target, device = job.target, job.target.device
    limit = min(device.max_threads, 1024, device.max_shared_bytes // 32)
    # Neighbouring threads should read neighbouring vectors: of one team's row, or of several teams.
    along_rows = job.out.axis in ops.AlongAxes.of(job.node).axes
    fewest_teams = 1 if along_rows or teams == 1 else 2
    coalesced = 16 if along_rows and target.shared_on_chip else 1
    for_a_core = (
        target.chip.threads_to_fill if target.chip else target.costs.threads_to_hide_latency
    )
    enough = target.cores * for_a_core
    busy = min(enough / teams, 3 * length**0.5)  # Beyond that, combining dominates.
    best = min(max(busy, coalesced, length / 4096), max(length / 3, 1))
    splits = [2**n for n in range(11) if 2**n * fewest_teams <= limit]
    splits.sort(key=lambda split: abs(math.log2(split / best)))
    return [Config(max(target.threads // split, fewest_teams), split) for split in splits]


class WorkgroupReduce:
    def __init__(self, job: Job, config: Config, vectors: int = 0) -> None:
        """With `vectors`, teams go on past the innermost axis's end, up to that many."""
        self.x, self.axis, self.config = job.inputs[0], job.out.axis, config
        self.along_rows = self.axis in ops.AlongAxes.of(job.node).axes
        self.order, kept, self.reduced = _extents(job)
        kept[-1] = vectors or kept[-1]
        teams, self.length = sizes.product(kept), sizes.product(self.reduced)
        threads = config.teams * config.split
        group, thread = lang.launch(sizes.ceil_div(teams, config.teams), threads)
        if self.along_rows:
            self.local, self.part = sizes.divide(thread, config.split)
        else:
            self.part, self.local = sizes.divide(thread, config.teams)
        team = group * config.teams + self.local
        self.exists = lang.within(team, teams)
        self.base = sizes.unravel(sizes.minimum(team, teams - 1), kept)
        self.dtype = self.x.dtype
        self.words = VECTOR * (2 if self.dtype.itemsize == 8 else 1)
        self.shared = lang.Shared(threads * self.words, VECTOR)
        self.shared_in_use = False

    def index(self, position: Size) -> list[Size]:
        inner = sizes.unravel(position, self.reduced)
        index = [self.base[at] + inner[at] for at in map(self.order.index, range(len(inner)))]
        index[self.axis] *= VECTOR
        return index

    def sweep(
        self,
        state: Sequence[Value],
        visit: Callable[[Index, list[Value], Truth, list[Value]], list[Value]],
    ) -> list[Value]:
        """`state = visit(index, values, exists, state)` for each of this thread's vectors."""
        rounds = sizes.ceil_div(self.length, self.config.split)
        unroll = rounds if isinstance(rounds, int) and 0 < rounds <= _UNROLL else _UNROLL // 2

        def step(iteration: Size, state: list[Value]) -> list[Value]:
            positions = [
                (iteration * unroll + i) * self.config.split + self.part for i in range(unroll)
            ]
            loaded = [self.x.run(self.index(at), self.axis, VECTOR) for at in positions]
            for at, values in zip(positions, loaded):
                state = visit(self.index(at), values, lang.within(at, self.length), state)
            return state

        return lang.fold(sizes.ceil_div(rounds, unroll), list(state), step)

    def prefetch(self, out: Output) -> None:
        """Start the loads that writing each of this thread's vectors will need."""
        rounds = sizes.ceil_div(self.length, self.config.split)
        for turn in range(rounds) if isinstance(rounds, int) and rounds <= _UNROLL else ():
            out.prefetch(self.index(turn * self.config.split + self.part), VECTOR)

    def total(
        self, combine: str, term: Callable[[int, Value], Value] = lambda _, x: x
    ) -> list[Value]:
        """For each lane, `term(lane, x)` combined over the whole team. Every thread gets it."""
        nothing, extent = neutral(combine, self.dtype), self.x.shape[self.axis]

        def visit(
            index: Index, values: list[Value], exists: Truth, totals: list[Value]
        ) -> list[Value]:
            for lane, value in enumerate(values):
                real = not self.along_rows or lane_exists(index[self.axis], lane, extent, VECTOR)
                counted = lang.select(lang.all_of(exists, real), term(lane, value), nothing)
                totals[lane] = combined(combine, totals[lane], counted)
            return totals

        totals = self._across_threads(combine, self.sweep([nothing] * VECTOR, visit))
        if self.along_rows:
            pairs = _merge(combine, totals[:2], totals[2:])
            return _merge(combine, pairs[:1], pairs[1:]) * VECTOR
        return totals

    def _across_threads(self, combine: str, totals: list[Value]) -> list[Value]:
        type, parts = totals[0].type, self.config.split
        team_stride, part_stride = (parts, 1) if self.along_rows else (1, self.config.teams)

        def word_of(part: Size) -> Size:
            return (self.local * team_stride + part * part_stride) * self.words

        def read(part: Size) -> list[Value]:
            return self.shared.read(word_of(part), VECTOR, type)

        while parts > 1:
            if self.shared_in_use:
                lang.barrier()
            self.shared.write(word_of(self.part), totals)
            self.shared_in_use = True
            lang.barrier()
            # Equal fan-ins need the fewest reads for a given number of barriers.
            stages = math.ceil(math.log(parts, _FAN_IN) - 1e-9)
            fan_in = 2 ** math.ceil(math.log2(parts) / stages)
            parts //= fan_in
            totals = read(self.part % parts)
            for i in range(1, fan_in):
                totals = _merge(combine, totals, read(i * parts + self.part % parts))
        return totals


def _merge(combine: str, a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
    return [combined(combine, *pair) for pair in zip(a, b)]
