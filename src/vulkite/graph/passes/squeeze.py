"""Squeeze-and-excite in two dispatches rather than three.

The workgroup that pools a slice of the channels also multiplies it by its slice of the first
layer's weights. The second layer adds those partial results up as it loads them.
"""

import math
from functools import reduce

from vulkite.graph import elementwise as ew
from vulkite.graph import views
from vulkite.graph.node import Graph, Node, is_numeric, is_uniform, make
from vulkite.graph.passes.convolution import is_pointwise

_MOST_SLICES, _MOST_OUTPUTS, _NARROWEST_SLICE = 20, 256, 8


def fuse_squeeze(graph: Graph) -> Graph:
    def rule(node: Node) -> Node | None:
        if node.op != "conv" or node["groups"] != 1 or not is_pointwise(node):
            return None
        mean, weight, _ = node.inputs
        if (
            mean.op != "div"
            or not is_numeric(count := mean.inputs[1])
            or count.size != 1
            or is_uniform(count, 0)
        ):
            return None
        total = mean.inputs[0]
        if total.op != "reduce" or (total["combine"], total["axes"]) != ("add", (2, 3)):
            return None
        if not is_numeric(weight) or weight.dtype.kind != "f" or total.shape != mean.shape:
            return None
        outputs, channels = weight.data.shape[:2]
        width = max(2 ** math.ceil(math.log2(channels / _MOST_SLICES)), _NARROWEST_SLICE)
        if outputs > min(_MOST_OUTPUTS, channels) or width > 64:
            return None
        slices, padded = math.ceil(channels / width), outputs + -outputs % 4
        weight = views.pad(
            weight, [(0, padded - outputs), (0, slices * width - channels), (0, 0), (0, 0)]
        )
        shape = node.shape[0], padded, slices, 1
        inputs = total.inputs[0], views.squeeze(weight, [2, 3])
        partials = make(
            "squeeze", inputs, shape, node.dtype, axes=(2, 3), factor=1 / count.data.item()
        )
        kept = views.narrow(partials, 1, 0, outputs)
        return reduce(ew.add, views.split(kept, 2, [1] * slices))

    return graph.rewrite(rule)
