"""Passes that put convolutions and matrix products into the form that the kernels want."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vulkite import sizes
from vulkite.graph import elementwise as ew
from vulkite.graph import ops, views, windows
from vulkite.graph.node import FLOAT16, Graph, Node, constant, is_finite, is_numeric, is_uniform
from vulkite.graph.passes.tastes import Tastes


def absorb_padding(graph: Graph, tastes: Tastes) -> Graph:
    """A zero pad before a convolution becomes the convolution's own padding."""

    def rule(node: Node, original: Node) -> Node | None:
        if not isinstance(node.op, ops.Conv):
            return None
        pad = node.inputs[0]
        if not isinstance(pad.op, ops.Pad):
            return None
        amounts = pad.op.amounts
        zeros = is_uniform(pad.inputs[1], 0) and is_uniform(node.inputs[2], 0)
        grows = all(sizes.surely_at_most(0, amount) for pair in amounts for amount in pair)
        if not (zeros and grows and amounts[:2] == ((0, 0), (0, 0))):
            return None
        wider = [
            replace(window, before=window.before + before, after=window.after + after)
            for window, (before, after) in zip(node.op.windows, amounts[2:])
        ]
        return windows.conv(
            pad.inputs[0], node.inputs[1], wider, node.op.groups, used=node.inputs[3]
        )

    return graph.rewrite(rule)


def fold_scale_and_shift(graph: Graph, tastes: Tastes) -> Graph:
    """Merge each chain of constant factors and offsets after a layer, such as a batch norm.

    The factor moves into float weights, which leaves one addition.
    """
    users = graph.users()
    shared: set[Node] = set()  # Of the rewritten nodes.

    def scaled(x: Node, factor: Node) -> Node | None:
        """`x * factor`, where the factor does not widen `x`."""
        if x in shared:
            return None
        if isinstance(x.op, ops.Conv | ops.Matmul):
            return _with_scaled_weights(x, factor, tastes.half)
        if not isinstance(x.op, ops.Add | ops.Mul) or not is_numeric(x.inputs[1]):
            return None
        before, product = x.inputs[0], x.inputs[1] * factor
        if before.shape != x.shape or not is_finite(product):
            return None
        if isinstance(x.op, ops.Mul):
            return before * product if isinstance(before.op, ops.Cast) else None
        return (inner := scaled(before, factor)) and inner + product

    def folded(node: Node) -> Node | None:
        if not isinstance(node.op, ops.Add | ops.Mul) or node.dtype.kind != "f":
            return None
        x, operand = node.inputs
        if not is_finite(operand) or x.shape != node.shape or x in shared:
            return None
        if isinstance(node.op, ops.Mul):
            return scaled(x, operand)
        if (
            isinstance(x.op, ops.Add)
            and is_numeric(x.inputs[1])
            and isinstance(x.inputs[0].op, ops.Conv | ops.Matmul)
        ):
            offset = x.inputs[1] + operand
            return x.inputs[0] + offset if is_finite(offset) else None
        return None

    def rule(node: Node, original: Node) -> Node:
        result = folded(node) or node
        if len(users[original]) > 1:
            shared.add(result)
        return result

    return graph.rewrite(rule)


def _with_scaled_weights(layer: Node, factor: Node, half: bool) -> Node | None:
    x, weight, *rest = layer.inputs
    trailing = 2 if isinstance(layer.op, ops.Conv) else 0
    per_channel = factor.size in (1, ((1,) * 3 + factor.shape)[-1 - trailing])
    if not (is_numeric(weight) and weight.dtype.kind == "f" and per_channel):
        return None
    if isinstance(layer.op, ops.NormedMatmul):  # Its weights are rounded with care.
        return None
    factor = views.along(
        factor, 0 if isinstance(layer.op, ops.Conv) else weight.rank - 1, weight.rank
    )
    scaled = weight * factor
    faint = (half or weight.dtype == FLOAT16) and is_faint(scaled.data)
    if not is_finite(scaled) or (faint and not is_faint(weight.data)):
        return None
    return replace(layer, inputs=(x, scaled, *rest))


def is_faint(weights: NDArray[Any]) -> bool:
    """Whether fp16 would hold even the largest of these with few digits to spare."""
    return bool(max(weights.max(initial=0), -weights.min(initial=0)) < 2**-12)


def is_depthwise(conv: Node) -> bool:
    return ops.Conv.of(conv).groups > 1 and conv.inputs[1].shape[1] == 1


def is_pointwise(conv: Node) -> bool:
    plain = all(window == ops.Window() for window in ops.Conv.of(conv).windows)
    return plain and not is_depthwise(conv)


def is_dense_pointwise(node: Node) -> bool:
    return isinstance(node.op, ops.Conv) and node.op.groups == 1 and is_pointwise(node)


def align_groups(graph: Graph, tastes: Tastes) -> Graph:
    """Merge neighbouring groups until each has whole vectors of four channels, in and out.

    Narrow groups merge further, to `group_width` outputs.

    The merged weights are block-diagonal. The last group may run past the end of the tensors.
    """

    def rule(node: Node, original: Node) -> Node | None:
        if not isinstance(node.op, ops.Conv) or node.op.groups == 1 or is_depthwise(node):
            return None
        x, weight, fill, used = node.inputs
        groups, (outputs, inputs, *taps) = node.op.groups, weight.shape
        per_group = outputs // groups
        merged = min(
            4 // math.gcd(sizes.alignment(per_group, 4), sizes.alignment(inputs, 4)), groups
        )
        while groups % (2 * merged) == 0 and sizes.surely_at_most(
            2 * merged * per_group, tastes.group_width
        ):
            merged *= 2
        if merged == 1:
            return None
        count = math.ceil(groups / merged)
        diagonal = constant(np.eye(merged, dtype=bool).reshape(merged, 1, merged, 1, 1, 1))

        def block_diagonal(w: Node) -> Node:
            w = views.pad_along(w, 0, 0, (count * merged - groups) * per_group)
            w = views.reshape(w, [count, merged, per_group, 1, inputs, *taps])
            return views.reshape(ew.where(diagonal, w, 0), [-1, merged * inputs, *taps])

        if x.dtype.kind == "f":
            used = block_diagonal(views.expand(used, weight.shape))
        op = replace(node.op, groups=count, surplus=(count * merged - groups) * per_group)
        return replace(node, op=op, inputs=(x, block_diagonal(weight), fill, used))

    return graph.rewrite(rule)
