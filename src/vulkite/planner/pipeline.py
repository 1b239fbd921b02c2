"""The planner's stages, in order.

`prepare` decides which steps there are, and what they store. `Planner.plan` then chooses how each
one runs. Tuning repeats only the second half.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

from vulkite.graph.node import Graph
from vulkite.graph.passes import optimize, show
from vulkite.graph.passes.bands import BandedGraph, cut_into_bands
from vulkite.kernels import gemm
from vulkite.planner.assembly import assemble, mark_microbatches
from vulkite.planner.blocks import Blocks, assign_blocks, fits_bindings
from vulkite.planner.concat_in_place import concat_in_place
from vulkite.planner.decisions import Decision, Decisions
from vulkite.planner.error_budget import partial_terms
from vulkite.planner.fusion import Fusion, Group
from vulkite.planner.layout import lay_out
from vulkite.planner.pairs import fuse_blocks, pair_up
from vulkite.planner.precision import Precision, matching_names, surviving_names
from vulkite.planner.prefetch import prefetches
from vulkite.planner.sharing import SharedWeights
from vulkite.planner.spills import Spills, no_spills, without_spills
from vulkite.planner.steps import Draft
from vulkite.planner.storage import Storage
from vulkite.planner.tastes import (
    band_sizes,
    binding_bytes,
    inlines_gates,
    most_reads,
    tastes_of,
)
from vulkite.planner.variants import Dimensions, size_classes, with_variants
from vulkite.planner.winners import APART, OTHER_READS, Winners, key
from vulkite.program import Program, Step
from vulkite.targets import Target


def plan(graph: Graph, target: Target, half: bool = False) -> Program:
    """By the rules alone. `half` asks for fp16."""
    return prepare(graph, target, half).plan()


def prepare(
    source: Graph,
    target: Target,
    half: bool,
    keep_fp32: Sequence[str] = (),
    winners: Winners = lambda key: None,
) -> "Planner":
    """If no cut fits, the finest stands: the limits of a step or a device then say what is over."""
    kept = matching_names(keep_fp32, source)
    decisions = Decisions(winners)
    target = replace(target, partial_terms=partial_terms(source, target))
    for banded in optimize_and_cut(source, target, half, bool(kept), decisions):
        graph, axes = lay_out(banded.graph)
        show("lay_out", graph)
        fusion = Fusion(graph, axes, most_reads(target), inlines_gates(target, half))
        stored = fusion.stored_in_order()
        names = surviving_names(kept, source, graph)
        precision = Precision(graph, fusion, half, names, gemm.rounds_operands(target))
        concats = concat_in_place(stored, axes, precision.of_value)
        storage = Storage(axes, precision, concats.homes)
        blocks = assign_blocks(graph, stored, storage)
        if fits_bindings(graph, blocks, binding_bytes(target)):
            break
    groups = [group for group in fusion.groups(concats.parts) if group.root.size != 0]
    classes = size_classes(source)
    draft = partial(Draft, storage=storage, blocks=blocks, target=target, dimensions=classes[0])
    if target.chip:
        groups = fuse_blocks(groups, storage, most_reads(target), draft, decisions)
    if target.pairs_layers:
        groups = pair_up(groups, storage, most_reads(target), draft)
    return Planner(source, target, banded, graph, storage, blocks, groups, classes, decisions.made)


def optimize_and_cut(
    source: Graph, target: Target, half: bool, keeps_fp32: bool, decisions: Decisions
) -> Iterator[BandedGraph]:
    """The optimized graph: first whole, then in ever finer bands."""
    optimized = cache(partial(optimize, source))
    for most_bytes in band_sizes(target):
        uncut = most_bytes == math.inf
        graph = optimized(tastes_of(target, half, keeps_fp32, uncut, decisions))
        banded = cut_into_bands(graph, most_bytes)
        show("cut_into_bands", banded.graph)
        yield banded


@dataclass(frozen=True, eq=False)
class Planner:
    """What `prepare` decided. Each group still has a choice of configurations."""

    source: Graph
    target: Target
    banded: BandedGraph
    graph: Graph  # Optimized, cut and laid out.
    storage: Storage
    blocks: Blocks
    groups: list[Group]
    size_classes: list[Dimensions]
    decisions: list[Decision]
    _by_rules: dict[Group, Step] = field(default_factory=dict, init=False)

    def plan(self, winners: Winners = lambda key: None, spills: Spills = no_spills) -> Program:
        spills([*map(self.by_rules, self.groups)])  # Asked together, they are compiled in parallel.
        shared = SharedWeights()
        steps: list[Step] = []
        microbatches: list[int] = []
        for group in self.groups:
            for part, step in self.choose(group, winners, spills):
                draft = partial(self.draft, part)
                steps.append(with_variants(shared(step), self.size_classes, draft, spills))
                microbatches.append(group.microbatch)
        runs = [(*own, step) for own, step in zip(prefetches(steps, self.target), steps)]
        program = self.program([step for run in runs for step in run])
        waits = [end for end, run in zip(microbatches, runs) for _ in run]
        return mark_microbatches(program, self.source, waits)

    def choose(self, group: Group, winners: Winners, spills: Spills) -> list[tuple[Group, Step]]:
        """The group and its step, or each of its parts if they are faster apart.

        A winner was timed, so it stands even if it spills.
        """
        step = self.by_rules(group)
        winner = winners(key(step))
        if winner == APART:
            return [each for part in group.parts for each in self.choose(part, winners, spills)]
        if not winner:
            return [(group, without_spills(step, partial(self.draft, group), spills))]
        draft, name = self.draft(group), winner.removesuffix(OTHER_READS)
        named = (config for config in draft.candidates() if repr(config) == name)
        return [(group, next((draft.trace(config, winner != name) for config in named), step))]

    def by_rules(self, group: Group) -> Step:
        if group not in self._by_rules:
            draft = self.draft(group)
            self._by_rules[group] = draft.trace(draft.candidates()[0])
        return self._by_rules[group]

    def draft(self, group: Group, dimensions: Dimensions | None = None) -> Draft:
        dimensions = dimensions or self.size_classes[0]
        return Draft(group, self.storage, self.blocks, self.target, dimensions)

    def program(self, steps: Sequence[Step]) -> Program:
        return assemble(self.source, self.banded, self.graph, self.blocks, steps)
