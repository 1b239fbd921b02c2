"""3x3 convolutions by Winograd's F(2x2, 3x3) and F(4x4, 3x3).

For each result they multiply 4 and 2.25 times, in place of 9. The larger tile spreads a NaN to
results of the tile whose windows do not hold it.
"""

import math
from functools import reduce
from typing import NamedTuple

import numpy as np

from vulkite import sizes
from vulkite.graph import elementwise as ew
from vulkite.graph import ops, reductions, views
from vulkite.graph.node import (
    FLOAT16,
    FLOAT32,
    Graph,
    Node,
    constant,
    is_finite,
    is_numeric,
    is_uniform,
    make,
    make_anchor,
)
from vulkite.graph.ops import Window
from vulkite.graph.ops.windowed import Matrix
from vulkite.graph.passes.tastes import Tastes
from vulkite.graph.precision import wide_nodes
from vulkite.graph.scales import bounding_scales
from vulkite.graph.windows import always_has_pixels, has_gaps


class Transforms(NamedTuple):
    inputs: tuple[Matrix, ...]
    weights: Matrix
    products: tuple[Matrix, ...]


# Subnormals add an error of 7e-5 times a layer's gain. Beside this, that is the tile's usual error.
_LARGE_BIAS = 1 / 50
_A, _B = 0.5**0.5, 2**0.5  # With 0 and infinity, the points that lose fewest digits are ± these.
TRANSFORMS = {
    2: Transforms(
        inputs=(((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)),),
        weights=((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1)),
        products=(((1, 1, 1, 0), (0, 1, -1, -1)),),
    ),
    4: Transforms(
        inputs=(
            (  # The even and odd parts at each pair of points, and then 0 and infinity.
                (0, 0, -2, 0, 1, 0),
                (0, -2, 0, 1, 0, 0),
                (0, 0, -0.5, 0, 1, 0),
                (0, -0.5, 0, 1, 0, 0),
                (1, 0, -2.5, 0, 1, 0),
                (0, 1, 0, -2.5, 0, 1),
            ),
            (
                (0, 0, 0, 0, 1, 0),
                (1, _A, 0, 0, 0, 0),
                (1, -_A, 0, 0, 0, 0),
                (0, 0, 1, _B, 0, 0),
                (0, 0, 1, -_B, 0, 0),
                (0, 0, 0, 0, 0, 1),
            ),
        ),
        weights=(
            (1, 0, 0),
            *((1 / -1.5, point / -1.5, point**2 / -1.5) for point in (_A, -_A)),
            *((1 / 6, point / 6, point**2 / 6) for point in (_B, -_B)),
            (0, 0, 1),
        ),
        products=(
            (  # The sums and then the differences of each pair, between 0 and infinity.
                (1, 0, 0, 0, 0, 0),
                (0, 1, 1, 0, 0, 0),
                (0, 0, 0, 1, 1, 0),
                (0, 1, -1, 0, 0, 0),
                (0, 0, 0, 1, -1, 0),
                (0, 0, 0, 0, 0, 1),
            ),
            (
                (1, 1, 1, 0, 0, 0),
                (0, 0, 0, _A, _B, 0),
                (0, 0.5, 2, 0, 0, 0),
                (0, 0, 0, _A**3, _B**3, 1),
            ),
        ),
    ),
}


def use_winograd(graph: Graph, tastes: Tastes) -> Graph:
    if not tastes.winograd or not (convs := [node for node in graph.nodes() if _suits(node)]):
        return graph
    if halves := {conv for conv in convs if tastes.half or conv.dtype == FLOAT16}:
        # What lies between the steps would be fp16, even where a layer needs more.
        wide = wide_nodes(graph)
        spoiled = {x for x in halves if {x, x.inputs[0]} & (wide.values | wide.layers)}
        convs = [conv for conv in convs if conv not in (halves if tastes.keeps_fp32 else spoiled)]
    rules, users = tastes.winograd, graph.users()
    # A GPU that asks for headroom flushes subnormals, which loses more than any bias would hide.
    stretched = {x for x in halves if rules.headroom > 1 or not _has_a_large_bias(x, users[x])}
    tiles = rules.tiles(graph, convs, stretched)

    def rule(node: Node, original: Node) -> Node | None:
        if not (side := tiles.get(original)):
            return None
        headroom = rules.headroom if original in halves else None
        return _by_tiles(node, side, headroom, original in stretched, rules.stores_by_place)

    return graph.rewrite(rule)


def _suits(node: Node) -> bool:
    if not isinstance(node.op, ops.Conv) or node.op.groups != 1 or node.dtype.kind != "f":
        return False
    _, weight, fill, _ = node.inputs
    plain = all((w.size, w.stride, w.dilation) == (3, 1, 1) for w in node.op.windows)
    if not (plain and is_numeric(weight) and weight.dtype.kind == "f" and is_uniform(fill, 0)):
        return False
    return (
        bool(weight.data.size)
        and not has_gaps(node)
        and always_has_pixels(node)
        and is_finite(weight)
    )


def _has_a_large_bias(conv: Node, users: list[Node]) -> bool:
    """Whether its results are never so small that the spacing of fp16's subnormals would show."""
    if len(users) != 1 or not isinstance(users[0].op, ops.Add):
        return False
    biases = (x.data for x in users[0].inputs if is_numeric(x) and x.data.size)
    weights = conv.inputs[1].data
    gain = np.linalg.norm(weights.astype(FLOAT32, copy=False)) / len(weights) ** 0.5
    return any(np.abs(bias, dtype=FLOAT32).mean() >= _LARGE_BIAS * gain for bias in biases)


def _by_tiles(conv: Node, side: int, headroom: int | None, stretches: bool, by_place: bool) -> Node:
    """Transform each patch, multiply for each of its places, and transform back.

    With a `headroom`, it is scaled to suit fp16: no transformed input exceeds the largest input,
    and no product exceeds that by more than this factor. That would leave a faint image few digits,
    unless it `stretches` each image first.
    """
    (x, weight, *_), (batch, outputs, *area) = conv.inputs, conv.shape
    transforms, patch, channels = TRANSFORMS[side], side + 2, x.shape[1]
    of_weights = np.array(transforms.weights, FLOAT32)
    weights = np.kron(of_weights, of_weights) @ weight.data.reshape(-1, 9).T
    weights = weights.reshape(patch**2, len(weight.data), -1)
    shrinking = restoring = np.ones((), FLOAT32)
    if headroom:
        growth = np.abs(reduce(np.matmul, reversed(transforms.inputs))).sum(1).max() ** 2
        shrinking = np.exp2(-np.ceil(np.log2(growth)), dtype=FLOAT32)
        scales = bounding_scales(np.abs(weights).sum(2).max(0) / headroom)
        weights, restoring = weights / scales[:, None], (scales / shrinking)[:, None, None]
    stretch = None
    if headroom and stretches:  # 2**16 itself is past fp16's largest.
        stretch = _stretch(x, 2**16 / max(headroom, 2) * float(shrinking))

    down, across = (sizes.ceil_div(size, side) for size in area)
    shape = patch * down, patch * across
    patches = tuple(Window(patch, side, before=w.before) for w in ops.Conv.of(conv).windows)
    op = ops.WinogradTransform(patches, transforms.inputs, shape)
    x = make_anchor(op, [x, stretch.factor if stretch else constant(shrinking)], x.dtype)
    x = views.reshape(x, [batch, channels, down, patch, across, patch])
    x = views.reshape(
        views.transpose(x, [3, 5, 0, 2, 4, 1]), [patch**2, batch * down * across, channels]
    )
    if by_place:
        x = make(ops.Copy(2), [x], x.shape, x.dtype)
    y = reductions.matmul(x, views.swap_axes(constant(weights, x.dtype), 1, 2))
    y = views.reshape(y, [patch, patch, batch, down, across, outputs])
    y = views.reshape(views.transpose(y, [2, 5, 3, 0, 4, 1]), [batch, outputs, *shape])
    op = ops.WinogradTransform((Window(patch, patch),) * 2, transforms.products, tuple(area))
    if not stretch:
        return make_anchor(op, [y, constant(restoring)], y.dtype)
    restoring = restoring * shrinking / FLOAT32.type(stretch.to)
    return make_anchor(op, [y, constant(restoring)], y.dtype) * (stretch.to / stretch.factor)


class _Stretch(NamedTuple):
    factor: Node
    to: float


def _stretch(x: Node, to: float) -> _Stretch:
    """What takes each image's largest finite value to this size."""
    size = ew.apply("abs", x)
    rows = reductions.reduce(ew.where(ew.apply("less", size, math.inf), size, 0), "max", [1, 3])
    return _Stretch(to / ew.apply("max", reductions.reduce(rows, "max", [2]), 2**-14), to)
