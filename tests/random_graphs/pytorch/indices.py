"""Lookups and scatters whose indices are computed, and may be out of range."""

import torch
import torch.nn.functional as F


def _index(d, n):
    """Some are surely within `n`, and some only look so."""
    picks, slack, d.may_stray = d.picks, d.choice(0, 0, 1), True
    return d.either(
        lambda: picks,
        lambda: picks - d.choice(1, n),
        lambda: n - 1 - picks,
        lambda: picks * 2 + 1,
        lambda: picks // 2,
        lambda: picks % (n + slack),
        lambda: picks.fmod(n),
        lambda: picks.clamp(-slack, n - 1),
        lambda: picks.clamp(0, n - 1 + slack),
        lambda: picks.clamp(max=n - 1),
        lambda: picks.clamp(0, n - 1) + picks % 2,
        lambda: torch.where(picks < n, picks, 0),
        lambda: (picks.clamp(-99, 99) * 0.75).long(),
        lambda: picks.clamp(-99, 99).int().long(),
        lambda: (picks > 2).long() * (n - 1 + slack),
        lambda: (picks * 8 - torch.arange(len(picks))).argmax(0, True),
        lambda: torch.arange(n) + picks[0] // 5,
        lambda: torch.arange(0, n, 2) + slack,
    )


def _spread(index, x, axis):
    along = [-1 if at == axis else 1 for at in range(x.ndim)]
    return index.view(along).expand(*x.shape[:axis], -1, *x.shape[axis + 1 :])


def looked_up(d, x, y):
    axis, rows = d.axis(x), d.size()
    before, n = (slice(None),) * axis, x.shape[axis]
    return d.either(
        lambda: x[(*before, _index(d, n))],
        lambda: x[(*before, _index(d, n)[:, None], _index(d, x.shape[axis + 1]))],
        lambda: x.index_select(axis, _index(d, n)),
        lambda: x.gather(axis, _spread(_index(d, n), x, axis)),
        lambda: x @ F.embedding(_index(d, rows), d.weight(rows, x.shape[-1])).T,
        lambda: x * d.normal(rows)[_index(d, rows)].mean(),
    )


def scattered(d, x, y):
    """Where indices repeat, the order of the writes must not matter."""
    axis = d.axis(x)
    index = _index(d, x.shape[axis])
    spread = _spread(index, x, axis)
    updates = x.mean(axis, True).expand(spread.shape)
    return d.either(
        lambda: x.scatter(axis, spread, 0.5),
        lambda: x.scatter(axis, spread, updates),
        lambda: x.scatter_add(axis, spread, updates),
        lambda: x.scatter_reduce(axis, spread, updates, "amax"),
        lambda: x.transpose(0, axis).index_put((index,), d.normal(), d.chance(0.5)),
    )


BLOCKS = [looked_up, looked_up, scattered]
