"""Squeeze-and-excite in two dispatches rather than three.

The workgroup that pools a slice of the channels also multiplies it by its slice of the first
layer's weights. The second layer adds those partial results up as it loads them.
"""

import math
from functools import reduce

from vulkite import sizes
from vulkite.graph import elementwise as ew
from vulkite.graph import ops, views
from vulkite.graph.node import Graph, Node, is_finite, is_numeric, is_uniform, make_anchor
from vulkite.graph.passes.convolution import is_dense_pointwise
from vulkite.graph.passes.tastes import Tastes
from vulkite.graph.windows import has_gaps

_MOST_SLICES, _MOST_OUTPUTS, _NARROWEST_SLICE, _FEWEST_PIXELS = 20, 256, 8, 192


def fuse_squeeze(graph: Graph, tastes: Tastes) -> Graph:
    def rule(node: Node, original: Node) -> Node | None:
        if not is_dense_pointwise(node) or has_gaps(node):
            return None
        mean, weight, *_ = node.inputs
        if (
            not isinstance(mean.op, ops.Div)
            or not is_finite(count := mean.inputs[1])
            or count.size != 1
            or is_uniform(count, 0)
        ):
            return None
        total = mean.inputs[0]
        if total.op != ops.Reduce((2, 3), "add"):
            return None
        if not is_numeric(weight) or weight.dtype.kind != "f" or total.shape != mean.shape:
            return None
        outputs, channels = weight.data.shape[:2]
        if not weight.data.size:
            return None
        width = max(2 ** math.ceil(math.log2(channels / _MOST_SLICES)), _NARROWEST_SLICE)
        if outputs > min(_MOST_OUTPUTS, channels) or width > 64:
            return None
        slices, padded = math.ceil(channels / width), outputs + -outputs % 4
        weight = views.pad(
            weight, [(0, padded - outputs), (0, slices * width - channels), (0, 0), (0, 0)]
        )
        x = _in_bands(total.inputs[0], _MOST_SLICES // slices)
        op = ops.PooledProduct((2, 3), 1 / count.data.item(), slices)
        partials = make_anchor(op, [x, views.squeeze(weight, [2, 3])], node.dtype)
        kept = views.narrow(partials, 1, 0, outputs)
        bands = views.split(kept, 0, [node.shape[0]] * sizes.evaluate(x.shape[0] // node.shape[0]))
        return reduce(
            ew.add, (part for band in bands for part in views.split(band, 2, [1] * slices))
        )

    return graph.rewrite(rule) if tastes.fewest_steps else graph


def _in_bands(x: Node, most: int) -> Node:
    """One large image as a batch of its bands, since few channels make for few workgroups."""
    if x.shape[0] != 1 or not isinstance(x.size, int):
        return x
    _, channels, height, width = map(sizes.evaluate, x.shape)
    most = min(most, height * width // _FEWEST_PIXELS)
    if (count := max((n for n in range(2, most + 1) if height % n == 0), default=1)) == 1:
        return x
    return views.swap_axes(views.reshape(x, [channels, count, height // count, width]), 0, 1)
