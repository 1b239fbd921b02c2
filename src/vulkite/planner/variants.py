"""With open dimensions, a step has variants for larger inputs, so a new size compiles nothing."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from itertools import pairwise

from vulkite import sizes
from vulkite.graph.node import Graph
from vulkite.planner.sharing import SharedWeights
from vulkite.planner.spills import Spills, without_spills
from vulkite.planner.steps import Draft
from vulkite.program import Step

Dimensions = Mapping[str, int]
_GROWTH = 1, 6, 32
_LARGEST_SECOND_COPY = 1 << 20


def size_classes(graph: Graph) -> list[Dimensions]:
    """Values of the open dimensions for a typical, a large and a very large input."""
    typical = sizes.typical_values(x.shape for x in graph.inputs)
    growing = [name for name, size in typical.items() if size > 1] or list(typical)
    return [
        typical | {name: round(typical[name] * factor ** (1 / len(growing))) for name in growing}
        for factor in (_GROWTH if typical else _GROWTH[:1])
    ]


def with_variants(
    step: Step, classes: list[Dimensions], draft: Callable[[Dimensions], Draft], spills: Spills
) -> Step:
    shared = SharedWeights()
    latest, variants = shared(step), []
    for smaller, larger in pairwise(classes):
        drafted = draft(larger)
        if asdict(config := drafted.candidates()[0]) == latest.config:
            continue
        variant = shared(without_spills(drafted.trace(config), partial(draft, larger), spills))
        copies = (block.data for block in variant.bindings if block not in step.bindings)
        if all(data is not None and len(data) <= _LARGEST_SECOND_COPY for data in copies):
            latest = variant
            variants.append((math.isqrt(step.load(smaller) * step.load(larger)), latest))
    return replace(step, variants=tuple(variants))
