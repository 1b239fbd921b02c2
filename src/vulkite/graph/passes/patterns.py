"""Recognising layers that an exporter spelled out as basic ops."""

from collections.abc import Hashable

from vulkite.graph import elementwise as ew
from vulkite.graph import reductions, views
from vulkite.graph.node import Graph, Node, constant, is_numeric, is_uniform
from vulkite.graph.passes.tastes import Tastes
from vulkite.sizes import Shape

_SMALL_CONSTANT = 16
_ABSORBING = -1e30  # Adding this to a score gives the same as replacing the score with it.


def merge_duplicates(graph: Graph, tastes: Tastes) -> Graph:
    seen: dict[Hashable, Node] = {}

    def rule(node: Node) -> Node | None:
        if node.op == "input" or (node.is_constant and node.data.size > _SMALL_CONSTANT):
            return None
        detail = repr(node.data.tolist()) if node.is_constant else tuple(node.attributes.items())
        return seen.setdefault((node.op, node.inputs, node.shape, node.dtype, detail), node)

    return graph.rewrite(rule)


def recognise_layers(graph: Graph, tastes: Tastes) -> Graph:
    return graph.rewrite(lambda node: _norm(node) or _attention(node))


def _with_scalar(node: Node, op: str) -> tuple[Node, float] | None:
    """`x` and `c`, if `node` is `x op c`."""
    if node.op != op or not is_numeric(c := node.inputs[1]) or c.size != 1:
        return None
    return (node.inputs[0], c.data.item()) if node.inputs[0].shape == node.shape else None


def _mean(node: Node) -> tuple[Node, tuple[int, ...]] | None:
    """The tensor and axes of which `node` is the mean."""
    total, count = _with_scalar(node, "div") or (node, 0)
    if (
        total.op != "reduce"
        or total["combine"] != "add"
        or total.size * int(count) != total.inputs[0].size
    ):
        return None
    return (total.inputs[0], total["axes"]) if count == int(count) else None


def _norm(node: Node) -> Node | None:
    """`d / sqrt(mean(d * d) + epsilon)`, where `d` is `x`, or `x - mean(x)`."""
    if node.op not in ("div", "mul"):
        return None
    centred, root = node.inputs
    if node.op == "mul":
        if root.op != "div" or not is_uniform(root.inputs[0], 1):
            return None
        root = root.inputs[1]
    if root.op != "sqrt" or node.shape != centred.shape:
        return None
    variance, epsilon = _with_scalar(root.inputs[0], "add") or (root.inputs[0], 0.0)
    squares, axes = _mean(variance) or (variance, ())
    if not axes or squares.op != "mul" or squares.inputs != (centred, centred):
        return None
    if centred.op == "sub" and _mean(centred.inputs[1]) == (centred.inputs[0], axes):
        return reductions.normalize(centred.inputs[0], "standard", axes, epsilon)
    return reductions.normalize(centred, "rms", axes, epsilon)


def _attention(node: Node) -> Node | None:
    """`softmax(scores) @ value`, where the scores are a product, scaled and masked."""
    if node.op != "matmul":
        return None
    weights, value = node.inputs
    if weights.op == "where" and weights.inputs[0].inputs == weights.inputs[2:]:
        guard, fallback, guarded = weights.inputs
        weights = guarded if guard.op == "is_nan" and is_uniform(fallback, 0) else weights
    shape = weights.shape
    while _keeps_matrices(weights) or _is_float_cast(weights):
        weights = weights.inputs[0]
    if weights.op != "normalize" or (weights["kind"], weights["axes"]) != (
        "softmax",
        (weights.rank - 1,),
    ):
        return None
    if not (found := _scores(weights.inputs[0])):
        return None
    product, scale, bias = found
    (query, query_scale), (key, key_scale) = map(_unscaled, product.inputs)
    if not reductions.suits_attention(query, value) or query.dtype != value.dtype:
        return None
    if product.shape != shape:
        query, key, bias = (_rebatched(x, product, shape[:-2]) for x in (query, key, bias))
    key = views.swap_axes(key, -1, -2)
    return reductions.attention(query, key, value, scale * query_scale * key_scale, bias)


def _keeps_matrices(node: Node) -> bool:
    return node.op == "reshape" and node.rank > 1 and node.shape[-2:] == node.inputs[0].shape[-2:]


def _is_float_cast(node: Node) -> bool:
    return node.op == "cast" and node.dtype.kind == node.inputs[0].dtype.kind == "f"


def _rebatched(x: Node, product: Node, batch: Shape) -> Node:
    if x.size == 1:
        return views.reshape(x, ())
    matrix = (1, 1, *x.shape)[-2:]
    return views.reshape(views.expand(x, product.shape[:-2] + matrix), batch + matrix)


def _unscaled(x: Node) -> tuple[Node, float]:
    if found := _with_scalar(x, "mul"):
        return found
    found = _with_scalar(x, "div")
    return (found[0], 1 / found[1]) if found and found[1] else (x, 1.0)


def _scores(node: Node, depth: int = 8) -> tuple[Node, float, Node] | None:
    """`node` as `product * scale + bias`, with the bias in the product's shape."""
    if node.op == "matmul":
        return node, 1.0, constant(0, node.dtype)
    inner, factor = _unscaled(node)
    offset: Node | None = None
    if node.op == "add":
        inner, offset = sorted(node.inputs, key=lambda x: x.shape != node.shape)
    elif node.op == "where":
        mask, *branches = node.inputs
        kept = [not (is_numeric(x) and (x.data <= _ABSORBING).all()) for x in branches]
        if sum(kept) == 1:
            inner = branches[kept.index(True)]
            offset = ew.where(mask, *(0 if keep else x for keep, x in zip(kept, branches)))
    elif _keeps_matrices(node) or _is_float_cast(node):
        inner = node.inputs[0]
    if (
        inner is node
        or inner.size != node.size
        or not depth
        or not (found := _scores(inner, depth - 1))
    ):
        return None
    product, scale, bias = found
    if offset is None:
        return product, scale * factor, bias * factor
    offset = offset if node.shape == product.shape else _rebatched(offset, node, product.shape[:-2])
    offset = ew.cast(offset, product.dtype)
    return product, scale, offset if is_uniform(bias, 0) else bias + offset
