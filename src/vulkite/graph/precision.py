"""What fp16 would spoil: coordinates, sums with large constants, and long sums."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from vulkite.graph import ops
from vulkite.graph.magnitudes import gain, is_learned, is_softmax, magnitudes, sourceless
from vulkite.graph.node import Graph, Node, compact, in_order, is_numeric

_MOST_COMPONENTS = 4  # Of a point or a colour.
# How many times larger than a value a constant may be. Beside these, it keeps 8 and 3 of 11 bits.
_POSITIONS, _ANY_CONSTANT = 8, 256
_LONG_SUM = 256  # Its square would overflow.
# Ops whose result is as large as their operands, and so has no more room for what was added.
_CARRYING = (
    ops.Move, ops.Add, ops.Sub, ops.Neg, ops.Abs, ops.Min, ops.Max, ops.Where, ops.Cast, ops.Copy,
    ops.Concat, ops.Pad, ops.Pool, ops.Accumulation,
)  # fmt: skip


class Wide(NamedTuple):
    values: set[Node]  # Those that are fp32 if they are stored.
    layers: set[Node]  # Those whose weights and products are.


def wide_nodes(graph: Graph) -> Wide:
    nodes = graph.nodes()
    fixed = sourceless(nodes)
    offset, positions = _large_sums(nodes, fixed)
    sums = _long_sums(nodes, fixed)
    large = offset | sums | _exponential_terms(sums, fixed)
    # The integers behind each index, and the floats that those are made from.
    integers = in_order(
        (node.inputs[1] for node in nodes if isinstance(node.op, ops.Take)),
        lambda node: (
            ()
            if isinstance(node.op, ops.Layer)
            else [x for x in node.inputs if x.dtype.kind != "f"]
        ),
    )
    rounded = [node.inputs[0] for node in integers if isinstance(node.op, ops.Cast)]
    compared = [x for node in integers if not isinstance(node.op, ops.Layer) for x in node.inputs]
    phases = [node.inputs[0] for node in nodes if isinstance(node.op, ops.Sin | ops.Cos | ops.Fmod)]
    coordinates = _coordinates([*(x for x in rounded if x.dtype.kind == "f"), *positions], fixed)
    exact = in_order(
        [*compared, *phases], lambda node: () if isinstance(node.op, ops.Layer) else node.inputs
    )
    layers = (node for node in nodes if isinstance(node.op, ops.Layer))
    return Wide(
        {*large, *coordinates, *exact, *_projections(nodes, sums, fixed)},
        {node for node in layers if node in coordinates or large.intersection(node.inputs[:3])},
    )


def _coordinates(roots: Iterable[Node], fixed: set[Node]) -> set[Node]:
    """Back to the layers that predict them, and through those that transform or average points."""

    def is_points(layer: Node, x: Node) -> bool:
        if isinstance(layer.op, ops.Conv):
            return x.shape[1:2] in [(count,) for count in range(1, _MOST_COMPONENTS + 1)]
        return is_softmax(x) or any(size in range(2, _MOST_COMPONENTS + 1) for size in x.shape[-2:])

    def sources(node: Node) -> list[Node]:
        return [
            x
            for x in node.inputs
            if not isinstance(node.op, ops.Layer) or x in fixed or is_points(node, x)
        ]

    return set(in_order(roots, sources))


def _large_sums(nodes: list[Node], fixed: set[Node]) -> tuple[set[Node], list[Node]]:
    """Sums with a large constant and what follows them, and the large values in such sums."""
    size = magnitudes(nodes, gain)
    offsets: dict[Node, Node | None] = {}  # With the constant, while that is all that is large.
    positions = []
    for node in nodes:
        if node in fixed or node.dtype.kind != "f":
            continue
        constants = [x for x in node.inputs if x in fixed]
        carried = [x for x in node.inputs if x in offsets]
        if isinstance(node.op, ops.Add | ops.Sub) and constants:
            [constant], [x] = constants, (x for x in node.inputs if x not in fixed)
            if x is node.inputs[0] and _cancels(node.op, offsets.get(x), constant):
                continue
            if _swallows(constant, size[constant], min(size[x], 1)):
                offsets[node] = constant if isinstance(node.op, ops.Add) and not carried else None
                positions += [x] if size[x] >= _POSITIONS and not carried else []
                continue
        if carried and _carries(node, fixed):
            keeps_offset = isinstance(node.op, ops.Add | ops.Copy | ops.Cast) and len(carried) == 1
            offsets[node] = offsets[carried[0]] if keeps_offset else None
    return set(offsets), positions


def _carries(node: Node, fixed: set[Node]) -> bool:
    scales = isinstance(node.op, ops.Mul | ops.Div) and not fixed.isdisjoint(node.inputs)
    return scales or isinstance(node.op, _CARRYING)


def _cancels(op: ops.Primitive, offset: Node | None, constant: Node) -> bool:
    """Whether this takes the offset away again, as from coordinates back to their flow."""
    if not (offset and is_numeric(offset) and is_numeric(constant)):
        return isinstance(op, ops.Sub) and offset is constant
    with np.errstate(invalid="ignore"):
        return bool((np.abs(op.fold(offset.data, constant.data)) < 1).all())


def _swallows(constant: Node, largest: float, added: float) -> bool:
    if largest >= _ANY_CONSTANT * added > 0:
        return True
    if not is_numeric(constant):
        return constant.size != 1 and largest >= _POSITIONS * added > 0
    if largest < _POSITIONS * added or (data := compact(constant.data)).size <= _MOST_COMPONENTS:
        return False
    # Trained networks do well in fp16 with biases up to 50 or so, and tables with some outliers.
    data = np.nan_to_num(data.squeeze().astype(np.float64), posinf=0, neginf=0)
    typical = math.sqrt(np.square(data).mean())
    if data.ndim > 1:
        return typical >= _POSITIONS * added
    is_ramp = 4 * np.abs(np.diff(data)).mean() <= np.abs(data).mean()
    return bool(is_ramp) and typical >= _POSITIONS


def _long_sums(nodes: list[Node], fixed: set[Node]) -> set[Node]:
    """Those of many activations, and what follows until it is divided back to near 1."""
    size, found = magnitudes(nodes, lambda layer: 1), set[Node]()
    for node in nodes:
        if node in fixed or is_learned(node, fixed) or isinstance(node.op, ops.Normalize):
            continue
        sums = (
            isinstance(node.op, ops.Matmul | ops.Accumulation | ops.Pool)
            and size[node] >= _LONG_SUM
        )
        extreme = not 1 / _LONG_SUM < size[node] < _LONG_SUM
        if node.dtype.kind == "f" and (sums or (extreme and found.intersection(node.inputs))):
            found.add(node)
    return found


def _exponential_terms(sums: set[Node], fixed: set[Node]) -> set[Node]:
    """Features such as a Performer's, which may all be too small for fp16 until they are summed."""
    found: set[Node] = set()
    for x in (
        x for node in sums if isinstance(node.op, ops.Matmul) for x in node.inputs if x not in sums
    ):
        terms = in_order([x], lambda node: node.inputs if _carries(node, fixed) else ())
        if any(isinstance(node.op, ops.Exp) for node in terms):
            found.update(terms)
    return found


def _projections(nodes: list[Node], sums: set[Node], fixed: set[Node]) -> set[Node]:
    """What a layer makes of long sums, which a norm may divide down only afterwards."""
    found: set[Node] = set()
    for node in nodes:
        projects = (
            isinstance(node.op, ops.Layer)
            and not sums.isdisjoint(node.inputs)
            and is_learned(node, fixed)
        )
        if projects or (_carries(node, fixed) and not found.isdisjoint(node.inputs)):
            found.add(node)
    return found
