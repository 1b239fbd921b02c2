"""A layer norm inside the matrix product after it, which saves a step.

Weights that sum to zero ignore a row's mean, and the norm's scale and shift move into them too.
That leaves dividing each row by its deviation, which the product works out as it loads the row.
"""

from dataclasses import replace

import numpy as np

from vulkite import sizes
from vulkite.graph.node import FLOAT16, Graph, Node, constant, is_numeric, make
from vulkite.graph.passes.convolution import is_faint
from vulkite.graph.passes.tastes import Tastes
from vulkite.graph.precision import wide_nodes

_FEWEST_ROWS, _MOST_VALUES = 16, 1 << 19  # Every block of columns repeats the statistics.


def fuse_norms(graph: Graph, tastes: Tastes) -> Graph:
    """For fp16 alone: the variance comes from one pass, whose error only that type's hides."""
    if not (tastes.fewest_steps and tastes.half) or tastes.keeps_fp32:
        return graph
    users, norms = graph.users(), {}
    for node in users:
        if node.op == "matmul":
            chain = _chain(node.inputs[0])
            private = all(user in chain or user.op == "matmul" for x in chain for user in users[x])
            if chain and private:
                norms[node] = chain[0]
    if not norms:
        return graph
    wide, originals = wide_nodes(graph), iter(users)
    fused = {
        node
        for node, norm in norms.items()
        if node not in wide.layers and norm.inputs[0] not in wide.values
    }
    return graph.rewrite(lambda node: _fused(node) if next(originals) in fused else None)


def _chain(x: Node) -> list[Node]:
    """A norm over the last axis of a layer's result, and its scales, shifts and views up to `x`."""
    chain = [x]
    while _keeps_rows(x):
        chain.insert(0, x := x.inputs[0])
    unviewed = x
    while x.op in ("add", "mul") and is_numeric(by := x.inputs[1]) and by.rank <= 1:
        chain.insert(0, x := x.inputs[0])
    if x.op != "normalize" or (x["kind"], x["axes"]) != ("standard", (x.rank - 1,)):
        return []
    before = x.inputs[0]
    while before.op in ("reshape", "transpose"):
        before = before.inputs[0]
    return chain if before.op in ("add", "conv", "matmul") and x.shape == unviewed.shape else []


def _keeps_rows(x: Node) -> bool:
    if x.op == "transpose":
        return bool(x["order"][-1] == x.rank - 1)
    return x.op == "reshape" and x.shape[-1:] == x.inputs[0].shape[-1:]


def _fused(matmul: Node) -> Node | None:
    (norm, *others), weight = _chain(matmul.inputs[0]), matmul.inputs[1]
    size, depth = sizes.evaluate(norm.size), sizes.evaluate(norm.shape[-1])
    floats = is_numeric(weight) and weight.rank == 2 and weight.dtype.kind == "f"
    suits = norm.shape[-1] == depth and 0 < _FEWEST_ROWS * depth <= size <= _MOST_VALUES
    if not (floats and suits):
        return None
    weights, offset = weight.data, np.zeros(weight.data.shape[1], np.float32)
    for node in reversed([x for x in others if not _keeps_rows(x)]):
        vector = np.broadcast_to(node.inputs[1].data, depth)
        if node.op == "add":
            offset += vector @ weights
        else:
            weights = weights * vector[:, None]
    with np.errstate(over="ignore", invalid="ignore"):
        centred = (weights - weights.mean(0)).astype(FLOAT16).astype(np.float32)
        # Rounding spoils the sum, so each column's smallest weight makes up the difference.
        centred[np.abs(centred).argmin(0), np.arange(len(offset))] -= centred.sum(0, np.float64)
    if not (np.isfinite(centred).all() and np.isfinite(offset).all()) or is_faint(centred):
        return None
    x = norm.inputs[0]
    for view in filter(_keeps_rows, others):
        x = replace(view, inputs=(x,))
    inputs = x, constant(centred, weight.dtype)
    product = make("matmul", inputs, matmul.shape, matmul.dtype, epsilon=norm["epsilon"])
    return product + constant(offset, matmul.dtype)
