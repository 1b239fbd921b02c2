"""Putting steps together with the model's inputs and outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from vulkite.graph.node import Graph, Node
from vulkite.graph.passes.bands import Banded, BandedGraph
from vulkite.graph.passes.microbatches import split_input
from vulkite.graph.scores import scores_of
from vulkite.planner.blocks import Blocks
from vulkite.program import Check, Port, Program, Step


def assemble(
    source: Graph, banded: BandedGraph, laid_out: Graph, blocks: Blocks, steps: Sequence[Step]
) -> Program:
    """Each input and output of `source` is one port, with a block for each of its bands."""

    def port(name: str, node: Node, bands: Banded, stored: Iterator[Node]) -> Port:
        own = tuple(blocks[next(stored)] for _ in bands.nodes)
        lengths = tuple(map(len, bands.spans())) if len(own) > 1 else ()
        return Port(name, node.dtype, node.shape, own, bands.axis, lengths)

    inputs = iter(laid_out.inputs)
    outputs = (flat for _, flat in laid_out.outputs)
    results = [port(*named, bands, outputs) for named, bands in zip(source.outputs, banded.outputs)]
    count = len(results) - len(source.checked_sizes)
    return Program(
        inputs=tuple(
            port(x.name, x, bands, inputs) for x, bands in zip(source.inputs, banded.inputs)
        ),
        outputs=tuple(
            replace(each, scores=scores_of(node))
            for each, (_, node) in zip(results[:count], source.outputs)
        ),
        steps=tuple(steps),
        conditions=laid_out.conditions,
        metadata=laid_out.metadata,
        origin=laid_out.origin,
        checks=tuple(map(Check, results[count:], source.checked_sizes)),
    )


def mark_microbatches(program: Program, source: Graph, microbatches: list[int]) -> Program:
    """Note the first step that waits for each microbatch. `microbatches` goes by step."""
    if not any(microbatches):
        return program
    firsts = tuple((microbatches.index(end), end) for end in dict.fromkeys(microbatches) if end)
    inputs = list(program.inputs)
    number = split_input(source)
    inputs[number] = replace(inputs[number], microbatches=firsts)
    return replace(program, inputs=tuple(inputs))
