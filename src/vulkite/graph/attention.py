"""Attention, as one op or written out."""

import math

from vulkite.graph import elementwise as ew
from vulkite.graph import ops, views
from vulkite.graph.node import Node, constant, make_anchor, require
from vulkite.graph.reductions import matmul, normalize, reduce


def suits_attention(query: Node, value: Node) -> bool:
    """Whether heads are of a fixed width that fits any device's shared memory."""
    return all(x.shape[-1] in range(1, 129) for x in (query, value))


def attention(
    query: Node,
    key: Node,
    value: Node,
    bias: Node | None = None,
    kept: Node | None = None,
    *,
    scale: float,
    zeroed: ops.Zeroed,
) -> Node:
    bias, kept = bias or constant(0, query.dtype), kept or constant(True)
    mismatch = f"{[list(x.shape) for x in (query, key, value)]} are not queries, keys and values"
    require(query.shape[-1], "==", key.shape[-1], mismatch)
    require(key.shape[-2], "==", value.shape[-2], mismatch)
    inputs = *ew.alike(query, key, value, bias), kept
    ops.broadcast(bias.shape[-2:], kept.shape[-2:], (query.shape[-2], key.shape[-2]))
    fused = make_anchor(ops.Attention(scale, zeroed), inputs, query.dtype)
    return fused if suits_attention(query, value) else written_out(fused)


def written_out(attention: Node) -> Node:
    query, key, value, bias, kept = attention.inputs
    op = ops.Attention.of(attention)
    scores = ew.where(kept, matmul(query, views.swap_axes(key, -1, -2)) * op.scale, 0)
    weights = normalize(scores := scores + bias, "softmax", [-1])
    if op.zeroed == "masked":
        weights = ew.where(ew.apply("equal", reduce(scores, "max", [-1]), -math.inf), 0, weights)
    elif op.zeroed == "all":
        weights = ew.where(ew.apply("is_nan", weights), 0, weights)
    return matmul(weights, value)
