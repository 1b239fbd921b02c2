"""The planner's stages, in order."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from vulkite.graph.node import INT8, UINT8, Graph, Node
from vulkite.graph.passes import Tastes, optimize
from vulkite.graph.passes.bands import Banded, cut_into_bands
from vulkite.graph.passes.microbatches import Staging, stage_batch, staged_input
from vulkite.graph.scores import scores_of
from vulkite.kernels import gemm
from vulkite.planner.fusion import Fusion, Group
from vulkite.planner.layout import lay_out
from vulkite.planner.pairs import pair_up
from vulkite.planner.precision import Precision, matching_names, surviving_names
from vulkite.planner.prefetch import prefetches
from vulkite.planner.sharing import SharedWeights
from vulkite.planner.steps import Draft
from vulkite.planner.storage import Storage
from vulkite.planner.variants import Dimensions, size_classes, with_variants
from vulkite.program import Check, Port, Program, Step
from vulkite.program.placement import BUFFER_BYTES
from vulkite.targets import Target

# From the `key` of a step that the rules chose to a better choice: `repr` of a config, or `APART`.
Winners = Callable[[str], str | None]
APART = "apart"  # Run a pair's two kernels as two steps.


def plan(graph: Graph, target: Target, half: bool = False) -> Program:
    """By the rules alone. `half` asks for fp16."""
    return Planner(graph, target, half).plan()


def key(step: Step) -> str:
    """The same for the same kernel, shapes, fused ops and compiler."""
    return hashlib.sha256(step.spirv + repr((step.groups, step.parameters)).encode()).hexdigest()


def _staging(target: Target, half: bool) -> Staging | None:
    """The target's figures for one core, as those for the whole GPU."""
    if not (costs := target.staging):
        return None
    matrices = half and target.use_matrices
    speed = costs.matrix_operations_for_a_byte if matrices else costs.operations_for_a_byte
    return Staging(costs.fewest_bytes, costs.values_for_a_core * target.cores, speed * target.cores)


class Planner:
    def __init__(
        self, graph: Graph, target: Target, half: bool, keep_fp32: Sequence[str] = ()
    ) -> None:
        self.source, self.target = graph, target
        kept = matching_names(keep_fp32, graph)
        self.size_classes = size_classes(graph)
        # One binding is the result, and one the constants.
        most_reads = min(target.device.max_bindings, 16) - 2
        limit = min(target.device.max_binding_bytes, BUFFER_BYTES)
        # Padding, which layouts decide, can make a tensor four times as large.
        for most_bytes in math.inf, 0.9 * limit, 0.225 * limit:
            uncut = most_bytes > limit
            tastes = Tastes(
                activations=UINT8 if target.device.fast_dot == "mixed" else INT8,
                group_width=32 if target.use_matrices and half else 4,
                fewest_steps=target.pairs_layers and uncut,
                half=half,
                winograd_from=target.winograd_from if uncut else None,
                most_reads=most_reads,
                keeps_fp32=bool(kept),
            )
            optimized = optimize(graph, tastes)
            if uncut and (staging := _staging(target, half)):
                optimized = stage_batch(optimized, staging)
            self.banded = cut_into_bands(optimized, most_bytes)
            self.graph, axes = lay_out(self.banded.graph)
            fusion = Fusion(self.graph, axes, most_reads)
            names = surviving_names(kept, graph, self.graph)
            precision = Precision(self.graph, fusion, half, names, gemm.rounds_operands(target))
            self.storage = Storage(self.graph, axes, fusion, precision)
            if self.storage.fits(limit):
                break
        self.groups = [
            group for group in fusion.groups(self.storage.joined) if group.root.size != 0
        ]
        if target.pairs_layers:
            self.groups = pair_up(self.groups, self.storage, most_reads, self.draft)
        self._by_rules: dict[Group, Step] = {}

    def draft(self, group: Group, dimensions: Dimensions | None = None) -> Draft:
        return Draft(group, self.storage, self.target, dimensions or self.size_classes[0])

    def by_rules(self, group: Group) -> Step:
        if group not in self._by_rules:
            draft = self.draft(group)
            self._by_rules[group] = draft.trace(draft.candidates()[0])
        return self._by_rules[group]

    def plan(self, winners: Winners = lambda key: None) -> Program:
        shared = SharedWeights()

        def steps(group: Group) -> list[Step]:
            step = self.by_rules(group)
            if (winner := winners(key(step))) == APART:
                return [step for part in group.parts for step in steps(part)]
            if winner:
                draft = self.draft(group)
                step = next(
                    (draft.trace(c) for c in draft.candidates()[1:] if repr(c) == winner), step
                )
            return [with_variants(shared(step), self.size_classes, partial(self.draft, group))]

        chosen = [(group.stage, step) for group in self.groups for step in steps(group)]
        fetches = prefetches([step for _, step in chosen], self.target)
        ordered = [
            (stage, each) for (stage, step), own in zip(chosen, fetches) for each in (*own, step)
        ]
        program, stages = (
            self.program([step for _, step in ordered]),
            [stage for stage, _ in ordered],
        )
        if not any(stages):
            return program
        firsts = tuple((stages.index(end), end) for end in dict.fromkeys(stages) if end)
        inputs, number = list(program.inputs), staged_input(self.source)
        inputs[number] = replace(inputs[number], stages=firsts)
        return replace(program, inputs=tuple(inputs))

    def program(self, steps: Sequence[Step]) -> Program:
        def port(name: str, node: Node, banded: Banded, stored: Iterator[Node]) -> Port:
            blocks = tuple(self.storage.block(next(stored)) for _ in banded.nodes)
            lengths = tuple(map(len, banded.spans())) if len(blocks) > 1 else ()
            return Port(name, node.dtype, node.shape, blocks, banded.axis, lengths)

        inputs, outputs = iter(self.graph.inputs), (flat for _, flat in self.graph.outputs)
        results = tuple(
            port(*named, banded, outputs)
            for named, banded in zip(self.source.outputs, self.banded.outputs)
        )
        count = len(results) - len(self.source.checked_sizes)
        return Program(
            inputs=tuple(
                port(x.name, x, banded, inputs)
                for x, banded in zip(self.source.inputs, self.banded.inputs)
            ),
            outputs=tuple(
                replace(each, scores=scores_of(node))
                for each, (_, node) in zip(results[:count], self.source.outputs)
            ),
            steps=tuple(steps),
            conditions=self.graph.conditions,
            metadata=self.graph.metadata,
            origin=self.graph.origin,
            checks=tuple(map(Check, results[count:], self.source.checked_sizes)),
        )
