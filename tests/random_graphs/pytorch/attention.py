"""Attention with every kind of mask, as one op and spelled out, and its near misses."""

import torch
import torch.nn.functional as F

from tests.random_graphs import values
from tests.random_graphs.pytorch.draws import in_float32


def _heads(d, x):
    x = x.transpose(1, -1) if d.chance(0.5) else x  # Channels are seldom open.
    width = d.choice(*values.HEAD_WIDTHS)
    widths = width, width, d.choice(width, width, d.choice(*values.HEAD_WIDTHS))
    keys = d.either(lambda: x, lambda: x[..., ::2, :], lambda: x[:1])
    return [F.linear(of, d.weight(n, x.shape[-1])) for of, n in zip((x, keys, keys), widths)]


def _hidden(d, q, k):
    """True where a score is masked. That may be a whole row."""
    rows, columns = torch.arange(q.shape[-2])[:, None], torch.arange(k.shape[-2])
    scores = *q.shape[:-1], k.shape[-2]
    return d.either(
        lambda: columns > rows,
        lambda: columns >= rows,
        lambda: (columns > d.picks[0])[None],
        lambda: (columns >= d.picks[0])[None],
        lambda: (rows * 3 + columns + d.picks[1]) % 4 == 0,
        lambda: (rows == d.picks[2]) | (columns == 1),
        lambda: d.once(
            lambda rng: values.normal(rng, values.broadcasting_shape(rng, scores)) > 0.5
        ),
    )


def _additive(d, hidden):
    return torch.where(hidden, d.choice(*values.MASK_FILLS), d.choice(0.0, d.normal()))


def _masked(d, scores, hidden):
    fill = d.choice(*values.MASK_FILLS)
    finite = max(fill, -1e9)
    if d.chance(0.3):  # Only a mask that replaces the score hides these.
        scores = scores + torch.where(hidden, d.choice(*values.NON_FINITE, 1e35), 0.0)
    return d.either(
        lambda: scores.masked_fill(hidden, fill),
        lambda: scores.masked_fill(hidden, fill),
        lambda: torch.where(~hidden, scores, fill),
        lambda: torch.where(hidden, d.normal(), scores),
        lambda: d.swapped(torch.add, scores, _additive(d, hidden)),
        lambda: scores + hidden.float() * finite,
        lambda: scores - hidden.float() * -finite,
        lambda: scores * ~hidden,
    )


def _scaled(d, x, scale):
    return d.either(
        lambda: x * scale,
        lambda: x / (1 / scale),
        lambda: d.usually(scale, -scale, 0.0) * x,
        lambda: x * scale * d.broadcasting(x),
    )


@in_float32
def spelled_out(d, x, y):
    q, k, v = _heads(d, x)
    scale, early = d.once(lambda _: q.shape[-1] ** -0.5), d.chance(0.3)
    hidden = _hidden(d, q, k)
    if d.chance(0.2):  # Padded keys may hold anything.
        padding = torch.arange(k.shape[-2]) > d.picks[3]
        k, hidden = k.masked_fill(padding[:, None], d.choice(*values.NON_FINITE)), hidden | padding
    scores = d.tap((_scaled(d, q, scale) if early else q) @ k.transpose(-1, -2))
    scores = scores if early else d.tap(_scaled(d, scores, scale))
    for _ in range(d.choice(0, 1, 1, 1, 2)):
        scores = d.tap(_masked(d, scores, hidden))
        scores = d.usually(scores, scores * 0.5, scores + d.broadcasting(scores))
        hidden = _hidden(d, q, k)
    batch = scores.shape[:-2]
    if merged := d.chance(0.15):
        scores = scores.reshape(-1, *scores.shape[-2:])
    weights = d.tap(scores.softmax(d.usually(-1, -2, 0)))
    weights = weights.reshape(*batch, *weights.shape[-2:]) if merged else weights
    if d.chance(0.3):
        weights = torch.where(weights.isnan(), d.usually(0.0, 0.5), weights)
    return weights @ v


@in_float32
def as_one_op(d, x, y):
    q, k, v = _heads(d, x)
    if d.chance(0.15):
        q = q.masked_fill(torch.arange(q.shape[-2])[:, None] == d.picks[3], torch.nan)
    options = d.either(
        dict,
        lambda: {"is_causal": True},
        lambda: {"attn_mask": ~_hidden(d, q, k)},
        lambda: {"attn_mask": _additive(d, _hidden(d, q, k))},
    )
    d.defines_nan = "is_causal" not in options  # torch's own kernels differ there.
    return F.scaled_dot_product_attention(q, k, v, scale=d.usually(None, 0.1, -0.1), **options)


BLOCKS = [spelled_out, spelled_out, as_one_op]
