"""Attention spelled out as exporters do, with every kind of mask, and its near misses."""

import numpy as np

from tests.random_graphs import values


def _positions(b, x, axis):
    return b.op("Range", 0, b.op("Squeeze", b.size(x, axis), [0]), 1)


def _hidden(b, scores):
    """True where a score is masked. That may be a whole row."""
    rows, columns = b.op("Unsqueeze", _positions(b, scores, -2), [1]), _positions(b, scores, -1)
    pick, beyond = b.op("Gather", "picks", 0), b.rng.choice(["Greater", "GreaterOrEqual"])
    return b.either(
        lambda: b.op(beyond, columns, rows),
        lambda: b.op(beyond, columns, pick),
        lambda: b.op("Or", b.op("Equal", rows, pick), b.op("Equal", columns, 1)),
        lambda: b.op(
            "Identity", b.floats(*values.broadcasting_shape(b.rng, b.shape(scores))) > 0.5
        ),
    )


def _masked(b, scores):
    hidden, fill = _hidden(b, scores), np.float32(b.rng.choice(values.MASK_FILLS))
    zero = np.float32(0)
    if b.rng.random() < 0.3:  # Only a mask that replaces the score hides these.
        junk = np.float32(b.rng.choice([*values.NON_FINITE, 1e35]))
        scores = b.op("Add", scores, b.op("Where", hidden, junk, zero))
    return b.either(
        lambda: b.op("Where", hidden, fill, scores),
        lambda: b.op("Where", b.op("Not", hidden), scores, fill),
        lambda: b.op("Where", hidden, b.usually(fill, b.floats()), scores),
        lambda: b.swapped("Add", scores, b.op("Where", hidden, fill, zero)),
        lambda: b.op(
            "Add", scores, b.op("Mul", b.op("Cast", hidden, to=1), max(fill, np.float32(-1e9)))
        ),
    )


def _scaled(b, x, scale):
    return b.either(
        lambda: b.swapped("Mul", x, np.float32(b.usually(scale, -scale, 0))),
        lambda: b.op("Div", x, np.full([1] * b.usually(0, 1, 5), 1 / scale, np.float32)),
        lambda: b.op("Mul", x, b.broadcasting(x) * np.float32(scale)),
    )


def attention(b, x, y, shape):
    rng, rank = b.rng, len(shape)
    if rng.random() < 0.5:  # Channels are seldom open.
        shape = b.shape(x := b.op("Transpose", x, perm=[0, *range(2, rank), 1]))
    width = rng.choice(values.HEAD_WIDTHS)
    widths = width, width, rng.choice([width, width, rng.choice(values.HEAD_WIDTHS)])
    keys = b.either(lambda: x, lambda: b.op("Slice", x, [0], [99], [rng.choice([0, -2])], [2]))
    q, k, v = (
        b.op("MatMul", of, b.weight(shape[-1], n, axis=1)) for of, n in zip((x, keys, keys), widths)
    )
    k, early = b.op("Transpose", k, perm=[*range(rank - 2), rank - 1, rank - 2]), rng.random() < 0.3
    if early:
        q, k = (_scaled(b, each, width**-0.25) for each in (q, k))
    scores = b.tap(b.op("MatMul", q, k))
    scores = scores if early else b.tap(_scaled(b, scores, width**-0.5))
    for _ in range(rng.choice([0, 1, 1, 1, 2])):
        scores = b.tap(_masked(b, scores))
        if rng.random() < 0.15:
            scores = b.op("Mul", scores, np.float32(0.5))
    weights = b.tap(b.op("Softmax", scores, axis=b.usually(-1, -2, 0)))
    if rng.random() < 0.3:
        weights = b.op("Where", b.op("IsNaN", weights), np.float32(b.usually(0, 0.5)), weights)
    return b.op("MatMul", weights, v)


BLOCKS = [attention]
