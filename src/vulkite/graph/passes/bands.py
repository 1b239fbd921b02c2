"""Cutting tensors that no binding can hold into bands, each a tensor of its own.

An op near such a tensor is repeated for each band of its result, on the parts of its inputs that
the band needs. A convolution reads its neighbours' edges, so the result is the same as uncut.
"""

import itertools
import math
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from vulkite.graph import elementwise as ew
from vulkite.graph import ops, views
from vulkite.graph.node import Graph, Node, make, source
from vulkite.graph.ops import CannotSliceError
from vulkite.graph.slicing import fixed, overlap, slice_of

_MOST_BANDS = 256


class Banded(NamedTuple):
    """A tensor, as the nodes that give it when joined along `axis`."""

    nodes: tuple[Node, ...]
    axis: int = 0

    def spans(self) -> list[range]:
        ends = itertools.accumulate(fixed(x.shape[self.axis]) for x in self.nodes)
        return [*itertools.starmap(range, itertools.pairwise([0, *ends]))]


class BandedGraph(NamedTuple):
    graph: Graph  # With an input or output for each band of the model's own.
    inputs: list[Banded]
    outputs: list[Banded]


def cut_into_bands(graph: Graph, most_bytes: float = math.inf) -> BandedGraph:
    """Tensors of open size stay whole, as does what no cut brings within `most_bytes`."""
    cutter = _Cutter(most_bytes)
    for node in dict.fromkeys([*graph.inputs, *graph.nodes()]):
        with source(node.name):
            cutter.add(node)
    inputs = [cutter.done[node] for node in graph.inputs]
    outputs = [cutter.done[node] for _, node in graph.outputs]
    cut = replace(
        graph,
        inputs=tuple(node for banded in inputs for node in banded.nodes),
        outputs=tuple((name, y) for (name, _), of in zip(graph.outputs, outputs) for y in of.nodes),
    )
    return BandedGraph(cut, inputs, outputs)


class _Cutter:
    def __init__(self, most_bytes: float) -> None:
        self.most_bytes = most_bytes
        self.done: dict[Node, Banded] = {}
        self.reads = 0  # Of bands, by the cut that is being tried.

    def is_large(self, x: Node) -> bool:
        return isinstance(x.size, int) and x.size * x.dtype.itemsize > self.most_bytes

    def add(self, node: Node) -> None:
        wanted = not isinstance(node.op, ops.Constant) and any(
            map(self.is_large, [node, *node.inputs])
        )
        banded = self._cut(node) if wanted and isinstance(node.size, int) and node.size else None
        if banded is None:
            inputs = tuple(_joined(self.done[x]) for x in node.inputs)
            banded = Banded((node if inputs == node.inputs else replace(node, inputs=inputs),))
        self.done[node] = banded if self.is_large(node) else Banded((_joined(banded),))

    def _cut(self, node: Node) -> Banded | None:
        """Of the axes that work, the one that follows the inputs' bands most closely."""
        if isinstance(node.op, ops.Reduce):
            x = self.done[node.inputs[0]]
            if len(x.nodes) > 1 and x.axis in node.op.axes and not self.is_large(node):
                combine = partial(ew.apply, node.op.combine)
                totals = (replace(node, inputs=(band,)) for band in x.nodes)
                return Banded((reduce(combine, totals),))
        found = []
        for axis, length in enumerate(map(fixed, node.shape)):
            for cuts in self._cuts(node, length):
                self.reads = 0
                try:
                    spans = itertools.starmap(range, itertools.pairwise(cuts))
                    bands = tuple(self._fitting(slice_of(node, axis, s, self._part)) for s in spans)
                except CannotSliceError:
                    continue
                rank = self.reads, axis > 0, -length.bit_length()
                found.append((rank, Banded(bands, axis)))
                break
        return self._apart(node, min(found, key=lambda pair: pair[0])[1]) if found else None

    def _apart(self, node: Node, banded: Banded) -> Banded:
        """All of a step's constants share a binding, so bands of a large one need a step each."""
        tables = (x.is_constant and self.is_large(x) for x in node.inputs)
        if isinstance(node.op, ops.Conv | ops.Matmul) or not any(tables):
            return banded
        copies = (make(ops.Copy(x.rank - 1), [x], x.shape, x.dtype) for x in banded.nodes)
        return banded._replace(nodes=tuple(copies))

    def _cuts(self, node: Node, length: int) -> list[list[int]]:
        """An input's own cuts, which keep it fused with this op, and then finer and finer ones."""
        shapes = [self.done[x].spans() for x in node.inputs if len(self.done[x].nodes) > 1]
        inherited = [[0, *(s.stop * length // spans[-1].stop for s in spans)] for spans in shapes]
        counts = [2**n for n in range(1, _MOST_BANDS.bit_length()) if 2 ** (n - 1) < length]
        even = [[length * i // count for i in range(count + 1)] for count in counts]
        return [sorted(set(cuts)) for cuts in inherited + even]

    def _fitting(self, x: Node) -> Node:
        if self.is_large(x):
            raise CannotSliceError
        return x

    def _part(self, x: Node, axis: int | None, span: range) -> Node:
        shape = x.shape if axis is None else views.replaced(x.shape, axis, len(span))
        self._fitting(replace(x, shape=shape))
        banded, parts = self.done[x], []
        if axis is None:
            return _joined(banded)
        if len(banded.nodes) == 1:
            return views.narrow(banded.nodes[0], axis, span.start, len(span))
        for band, own in zip(banded.nodes, banded.spans()):
            shared = overlap(span, own) if axis == banded.axis else span
            if shared:
                parts.append(views.narrow(band, axis, shared.start, len(shared)))
        self.reads += len(parts)
        return views.concat(parts, banded.axis)


def _joined(banded: Banded) -> Node:
    return banded.nodes[0] if len(banded.nodes) == 1 else views.concat(*banded)
