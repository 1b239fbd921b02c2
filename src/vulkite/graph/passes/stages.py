"""Running a model's first layers on one part of a large batch while the next is being copied in.

The parts join again once they have hidden the copy, or before they become too small to fill a GPU.
"""

import itertools
from dataclasses import replace
from typing import NamedTuple

from vulkite import sizes
from vulkite.graph import views
from vulkite.graph.node import Graph, Node, source
from vulkite.graph.slicing import CannotSliceError, fixed, slice_of
from vulkite.graph.work import operations

_MOST_STAGES = 4
_LAYERS = ("conv", "matmul")


class Staging(NamedTuple):
    """What a target gains from."""

    fewest_bytes: int  # Of input, in one stage.
    fewest_values: int  # That one part of a layer reads or writes.
    operations_for_a_byte: float  # That the GPU does in the time that copying it takes.


def stage_batch(graph: Graph, staging: Staging) -> Graph:
    """Each part begins with a `narrow` of the input, whose "stage" attribute is where it ends."""
    batched = [x for x in graph.inputs if x.rank and isinstance(x.size, int)]
    if len(batched) != 1 or len(graph.inputs) != 1:
        return graph
    [x], users = batched, graph.users()
    batch, nbytes = fixed(x.shape[0]), fixed(x.size) * x.dtype.itemsize
    count = min(batch, _MOST_STAGES, nbytes // staging.fewest_bytes)
    if count < 2 or x not in users:
        return graph
    spans = [
        *itertools.starmap(range, itertools.pairwise(batch * i // count for i in range(count + 1)))
    ]
    narrows = (views.narrow(x, 0, span.start, len(span)) for span in spans)
    parts = {
        x: [
            replace(n, attributes=n.attributes | {"stage": span.stop})
            for n, span in zip(narrows, spans)
        ]
    }
    outputs, unread = {node for _, node in graph.outputs}, {x: set(users[x])}
    last, room = None, staging.operations_for_a_byte * nbytes
    for node in (node for node in users if any(each in parts for each in node.inputs)):
        if node.op in _LAYERS:
            largest = max(sizes.evaluate(each.size) for each in (node, node.inputs[0]))
            # Only where one tensor carries everything do the parts join without more steps.
            if [*unread] == [node.inputs[0]] and room < staging.operations_for_a_byte * nbytes:
                last = node.inputs[0]
            room -= sizes.evaluate(operations(node))
            if largest < count * staging.fewest_values or (last and room < 0):
                break
        try:
            parts[node] = [
                _part(node, span, batch, {y: p[i] for y, p in parts.items() if y in node.inputs})
                for i, span in enumerate(spans)
            ]
        except CannotSliceError:
            break
        if node in outputs:
            break
        unread = {y: rest for y, readers in unread.items() if (rest := readers - {node})}
        unread[node] = set(users[node])
    if last is None:
        return graph
    with source(last.name):
        joined, originals = views.concat(parts[last], 0), iter(users)
    return graph.rewrite(lambda _: joined if next(originals) is last else None)


def _part(node: Node, span: range, batch: int, parts: dict[Node, Node]) -> Node:
    """`node` for `span` of the batch, from the same part of each input that depends on it."""

    def within(x: Node) -> range:
        each, rest = divmod(fixed(x.shape[0]), batch) if x.rank else (0, 1)
        if rest:
            raise CannotSliceError
        return range(span.start * each, span.stop * each)

    def part(x: Node, axis: int | None, wanted: range) -> Node:
        if x not in parts:
            return x if axis is None else views.narrow(x, axis, wanted.start, len(wanted))
        if axis != 0 or wanted != within(x):
            raise CannotSliceError
        return parts[x]

    with source(node.name):
        return slice_of(node, 0, within(node), part)
