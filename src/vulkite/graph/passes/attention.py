"""Fusing attention that an exporter spelled out, and writing out what a device cannot bind."""

from typing import NamedTuple

from vulkite.graph import elementwise as ew
from vulkite.graph import ops, views
from vulkite.graph.attention import attention, suits_attention, written_out
from vulkite.graph.node import Graph, Node, constant, is_numeric, is_uniform
from vulkite.graph.ops import Zeroed
from vulkite.graph.passes.patterns import with_scalar
from vulkite.graph.passes.tastes import Tastes
from vulkite.sizes import Shape

_DEEPEST = 8  # Ops between the product and the softmax.


class _Scores(NamedTuple):
    """`where(kept, product * scale, 0) + bias`. The last two broadcast to the product's shape."""

    product: Node
    scale: float
    bias: Node
    kept: Node


def fuse_attention(graph: Graph, tastes: Tastes) -> Graph:
    return graph.rewrite(
        lambda node, original: _fused(node) if isinstance(node.op, ops.Matmul) else None
    )


def fit_attention(graph: Graph, tastes: Tastes) -> Graph:
    """Each operand of the fused kernel may take a binding."""

    def rule(node: Node, original: Node) -> Node | None:
        if not isinstance(node.op, ops.Attention):
            return None
        reads = sum(not x.is_constant for x in node.inputs)
        return written_out(node) if reads > tastes.most_reads else None

    return graph.rewrite(rule)


def _fused(node: Node) -> Node | None:
    """`softmax(scores) @ value`, where the scores are a product, scaled and masked."""
    weights, value = node.inputs
    shape = weights.shape
    weights, zeroed = _unguarded(weights)
    while _keeps_matrices(weights) or _is_float_cast(weights):
        weights = weights.inputs[0]
    if not isinstance(weights.op, ops.Normalize) or weights.op.kind != "softmax":
        return None
    if weights.op.axes != (weights.rank - 1,) or not (scores := _scores(weights.inputs[0])):
        return None
    product, scale, bias, kept = scores
    (query, query_scale), (key, key_scale) = map(_unscaled, product.inputs)
    if not suits_attention(query, value) or not query.dtype == key.dtype == value.dtype:
        return None
    if product.shape != shape:
        operands = query, key, bias, kept
        query, key, bias, kept = (_rebatched(x, product, shape[:-2]) for x in operands)
    key, scale = views.swap_axes(key, -1, -2), scale * query_scale * key_scale
    return attention(query, key, value, bias, kept, scale=scale, zeroed=zeroed)


def _unguarded(weights: Node) -> tuple[Node, Zeroed]:
    """Exporters write `where(isnan(weights), 0, weights)` for rows that are wholly masked."""
    if isinstance(weights.op, ops.Where):
        guard, fallback, guarded = weights.inputs
        tests_itself = isinstance(guard.op, ops.IsNan) and guard.inputs == (guarded,)
        if tests_itself and is_uniform(fallback, 0) and guarded.shape == weights.shape:
            return guarded, "all"
    return weights, "none"


def _keeps_matrices(node: Node) -> bool:
    return (
        isinstance(node.op, ops.Reshape)
        and node.rank > 1
        and node.shape[-2:] == node.inputs[0].shape[-2:]
    )


def _is_float_cast(node: Node) -> bool:
    return isinstance(node.op, ops.Cast) and node.dtype.kind == node.inputs[0].dtype.kind == "f"


def _rebatched(x: Node, like: Node, batch: Shape) -> Node:
    """`x`, which broadcasts to the batch of `like`, for that batch in another shape."""
    matrix = (1, 1, *x.shape)[-2:]
    if all(size == 1 for size in x.shape[:-2]):
        return views.reshape(x, x.shape[-2:])
    return views.reshape(views.expand(x, like.shape[:-2] + matrix), batch + matrix)


def _unscaled(x: Node) -> tuple[Node, float]:
    if (found := with_scalar(x, ops.Mul)) and found[1]:  # A driver would fold zero times NaN.
        return found
    found = with_scalar(x, ops.Div)
    return (found[0], 1 / found[1]) if found and found[1] else (x, 1.0)


def _scores(node: Node, depth: int = _DEEPEST) -> _Scores | None:
    if isinstance(node.op, ops.Matmul):
        return _Scores(node, 1.0, constant(0, node.dtype), constant(True))
    unscaled, factor = _unscaled(node)
    if isinstance(node.op, ops.Add):
        candidates = [*node.inputs]
    elif isinstance(node.op, ops.Where):
        _, a, b = node.inputs
        candidates = [x for x, fill in ((a, b), (b, a)) if is_numeric(fill)]
    elif _keeps_matrices(node) or _is_float_cast(node):
        candidates = [node.inputs[0]]
    else:
        candidates = [unscaled] if unscaled is not node else []
    for inner in candidates if depth else ():
        if inner.size == node.size and (scores := _scores(inner, depth - 1)):
            return _after(node, inner, scores, factor)
    return None


def _after(node: Node, inner: Node, scores: _Scores, factor: float) -> _Scores:
    """The scores that `node` makes of those that its input `inner` holds."""
    product, scale, bias, kept = scores

    def beside_product(x: Node) -> Node:
        x = x if node.shape == product.shape else _rebatched(x, node, product.shape[:-2])
        return ew.cast(x, product.dtype) if x.dtype.kind == "f" else x

    if isinstance(node.op, ops.Add):
        offset = beside_product(node.inputs[node.inputs[0] is inner])
        return _Scores(product, scale, offset if is_uniform(bias, 0) else bias + offset, kept)
    if isinstance(node.op, ops.Where):
        mask, if_true, if_false = node.inputs
        keeps = beside_product(mask if if_true is inner else ew.apply("not", mask))
        fill = beside_product(if_false if if_true is inner else if_true)
        kept = keeps if is_uniform(kept, True) else kept & keeps
        return _Scores(product, scale, ew.where(keeps, bias, fill), kept)
    return _Scores(product, scale * factor, bias * factor, kept)
