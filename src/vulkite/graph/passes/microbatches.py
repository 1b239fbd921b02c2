"""Running a model's first layers on one part of a large batch while the next is being copied in.

The parts join again once they have hidden the copy, or before they become too small to fill a GPU.
"""

import itertools
from dataclasses import replace

from vulkite import sizes
from vulkite.graph import ops, views
from vulkite.graph.node import Graph, Node, source
from vulkite.graph.ops import CannotSliceError
from vulkite.graph.passes.tastes import Tastes
from vulkite.graph.slicing import fixed, slice_of
from vulkite.graph.work import operations

_MOST_MICROBATCHES = 4


def split_input(graph: Graph) -> int:
    """The number of the only input that may be split: the largest."""
    nbytes = [sizes.evaluate(x.size) * x.dtype.itemsize for x in graph.inputs]
    return nbytes.index(max(nbytes))


def split_batch(graph: Graph, tastes: Tastes) -> Graph:
    if not (graph.inputs and (microbatching := tastes.microbatching)):
        return graph
    x = graph.inputs[split_input(graph)]
    if not x.rank or not all(isinstance(node.size, int) for node in graph.inputs):
        return graph
    batch, nbytes = fixed(x.shape[0]), fixed(x.size) * x.dtype.itemsize
    count = min(batch, _MOST_MICROBATCHES, nbytes // microbatching.fewest_bytes)
    if count < 2:
        return graph
    cuts = itertools.pairwise(batch * i // count for i in range(count + 1))
    parts = [_Part(x, range(*cut)) for cut in cuts]
    room, fewest = microbatching.operations_for_a_byte * nbytes, count * microbatching.fewest_values
    if not (last := _advance(graph, x, parts, room, fewest)):
        return graph
    with source(last.name):
        joined = views.concat([part.done[last] for part in parts], 0)
    return graph.rewrite(lambda node, original: joined if original is last else None)


class _Part:
    """The nodes that depend on `x`, for one `span` of its batch."""

    def __init__(self, x: Node, span: range) -> None:
        self.batch, self.span = fixed(x.shape[0]), span
        with source(x.name):
            first = views.narrow(x, 0, span.start, len(span))
        self.done = {x: replace(first, op=ops.Microbatch(0, span.start, 1, end=span.stop))}

    def add(self, node: Node) -> None:
        with source(node.name):
            self.done[node] = slice_of(node, 0, self._own(node), self._input)

    def _own(self, x: Node) -> range:
        each, rest = divmod(fixed(x.shape[0]), self.batch) if x.rank else (0, 1)
        if rest or not x.size:
            raise CannotSliceError
        return range(self.span.start * each, self.span.stop * each)

    def _input(self, x: Node, axis: int | None, wanted: range) -> Node:
        if x not in self.done:
            return x if axis is None else views.narrow(x, axis, wanted.start, len(wanted))
        if axis != 0 or wanted != self._own(x):
            raise CannotSliceError
        return self.done[x]


def _advance(graph: Graph, x: Node, parts: list[_Part], room: float, fewest: int) -> Node | None:
    """Take the parts through layers of `room` operations, and give the last place to join them.

    That is before a layer whose input carries everything, where joining needs no step of its own.
    """
    users, outputs = graph.users(), {node for _, node in graph.outputs}
    unread, last, spent = {x: set(users.get(x, ()))}, None, 0
    for node in users if x not in outputs else ():
        if not any(each in unread for each in node.inputs):
            continue
        if isinstance(node.op, ops.Conv | ops.Matmul):
            last = node.inputs[0] if spent and [*unread] == [node.inputs[0]] else last
            spent += sizes.evaluate(operations(node))
            largest = max(sizes.evaluate(each.size) for each in (node, node.inputs[0]))
            if largest < fewest or (last and spent > room):
                break
        try:
            for part in parts:
                part.add(node)
        except CannotSliceError:
            break
        if node in outputs:
            break
        unread = {y: rest for y, readers in unread.items() if (rest := readers - {node})}
        unread[node] = set(users[node])
    return last
