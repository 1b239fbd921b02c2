"""3x3 convolutions in fp32 by Winograd's F(2x2, 3x3), which multiplies 4 times in place of 9.

Larger tiles would save more, but would spread a NaN to results whose windows do not hold it.
"""

import numpy as np

from vulkite import sizes
from vulkite.graph import ops, reductions, views
from vulkite.graph.node import (
    FLOAT32,
    Graph,
    Node,
    constant,
    is_finite,
    is_numeric,
    is_uniform,
    make_anchor,
)
from vulkite.graph.ops import Window
from vulkite.graph.passes.tastes import Tastes
from vulkite.graph.windows import has_gaps
from vulkite.graph.work import operations

_OF_INPUTS = (1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)
_OF_WEIGHTS = np.array([(1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1)], FLOAT32)
_OF_PRODUCTS = (1, 1, 1, 0), (0, 1, -1, -1)
_FEWEST_PIXELS = 32  # With fewer, reading the larger weights takes what is saved.


def use_winograd(graph: Graph, tastes: Tastes) -> Graph:
    """Open sizes are left alone, since the tensors in between are larger and might not fit."""
    if tastes.half or not tastes.winograd_from:
        return graph
    fewest_channels, fewest_products = tastes.winograd_from

    def suits(node: Node) -> bool:
        if (
            not isinstance(node.op, ops.Conv)
            or node.op.groups != 1
            or node.dtype != FLOAT32
            or has_gaps(node)
        ):
            return False
        _, weight, fill, _ = node.inputs
        plain = all((w.size, w.stride, w.dilation) == (3, 1, 1) for w in node.op.windows)
        pixels = node.shape[0] * sizes.product(node.shape[2:])
        if not (plain and is_numeric(weight) and is_uniform(fill, 0) and isinstance(pixels, int)):
            return False
        large = min(weight.data.shape[:2]) >= fewest_channels and pixels >= _FEWEST_PIXELS
        return large and pixels * weight.data.size >= fewest_products and is_finite(weight)

    work = {
        node: sizes.evaluate(operations(node))
        for node in graph.nodes()
        if isinstance(node.op, ops.Conv | ops.Matmul)
    }
    dominant = 2 * sum(work[node] for node in work if suits(node)) > sum(work.values())

    def rule(node: Node, original: Node) -> Node | None:
        if not suits(node):
            return None
        # Weights grow by 7/9. That must be little beside the layer's input, or buy a lot.
        x, weight = (sizes.evaluate(each.size) for each in node.inputs[:2])
        return _by_tiles(node) if dominant or weight <= 5 * x else None

    return graph.rewrite(rule)


def _by_tiles(conv: Node) -> Node:
    """Transform each 4x4 patch, multiply for each of its 16 places, and transform back."""
    (x, weight, *_), (batch, outputs, *area) = conv.inputs, conv.shape
    down, across = (sizes.ceil_div(size, 2) for size in area)
    shape, channels = (4 * down, 4 * across), x.shape[1]
    patches = tuple(Window(4, 2, before=window.before) for window in ops.Conv.of(conv).windows)
    x = make_anchor(ops.WinogradTransform(patches, _OF_INPUTS, shape), [x], x.dtype)
    x = views.transpose(views.reshape(x, [batch, channels, down, 4, across, 4]), [3, 5, 0, 2, 4, 1])
    weights = np.kron(_OF_WEIGHTS, _OF_WEIGHTS) @ weight.data.reshape(-1, 9).T
    right = views.swap_axes(views.reshape(constant(weights), [16, outputs, -1]), 1, 2)
    y = reductions.matmul(views.reshape(x, [16, batch * down * across, channels]), right)
    y = views.transpose(views.reshape(y, [4, 4, batch, down, across, outputs]), [2, 5, 3, 0, 4, 1])
    y, tiles = views.reshape(y, [batch, outputs, *shape]), (Window(4, 4),) * 2
    return make_anchor(ops.WinogradTransform(tiles, _OF_PRODUCTS, tuple(area)), [y], y.dtype)
