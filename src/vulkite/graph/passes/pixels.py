"""Making a model take images as they are decoded, which is a quarter of the bytes to send."""

from dataclasses import replace
from typing import Any

import numpy as np

from vulkite.errors import UsageError
from vulkite.graph import elementwise as ew
from vulkite.graph import views
from vulkite.graph.node import UINT8, Graph, Node, constant


def take_pixels(graph: Graph, mean: Any, std: Any) -> Graph:
    """Each float NCHW image input becomes a uint8 NHWC one."""
    images = {
        x: replace(x, shape=(x.shape[0], *x.shape[2:], x.shape[1]), dtype=UINT8)
        for x in graph.inputs
        if x.dtype.kind == "f" and x.rank == 4 and x.shape[1] in (1, 3, 4)
    }
    if not images:
        raise UsageError(
            "normalize needs a float input of shape [batch, 1, 3 or 4, height, width]."
        )
    mean, std = (np.asarray(values, np.float64).reshape(-1) for values in (mean, std))

    def rule(node: Node, original: Node) -> Node | None:
        if node not in images:
            return None
        if not {len(mean), len(std)} <= {1, node.shape[1]} or not std.all():
            raise UsageError(
                f"normalize takes 1 or {node.shape[1]} means, and as many deviations above 0."
            )
        scale, shift = constant(1 / (255 * std), node.dtype), constant(-mean / std, node.dtype)
        return views.transpose(ew.cast(images[node], node.dtype) * scale + shift, [0, 3, 1, 2])

    return replace(graph.rewrite(rule), inputs=tuple(images.get(x, x) for x in graph.inputs))
