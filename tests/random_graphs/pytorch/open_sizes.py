"""Blocks whose bounds, amounts and shapes are worked out from their inputs' sizes."""

import torch
import torch.nn.functional as F

from tests.random_graphs.pytorch.draws import in_float32


def _axis(d, x):
    """Mostly one of the last two, which are most often open."""
    return d.choice(x.ndim - 1, x.ndim - 1, max(x.ndim - 2, 0), d.axis(x))


def _amount(d, *tensors):
    """A size of either sign, which may be zero or pass an axis's end."""
    x = d.choice(*tensors)
    n, k = x.shape[_axis(d, x)], d.choice(1, 2, 3, 4, 7)
    return d.either(
        lambda: n // k,
        lambda: -(n // k),
        lambda: -n // k,
        lambda: n - k,
        lambda: k - n,
        lambda: n % k,
        lambda: -n % k,
        lambda: -(n % k),
        lambda: (n - 9) // k,
        lambda: n // 2 - k,
        lambda: k,
        lambda: -k,
    )


def _length(d, x):
    n, k = x.shape[_axis(d, x)], d.choice(1, 2, 3, 6)
    fixed = d.choice(1, 2, 5, 6, 7, 14, 24)
    return d.choice(fixed, fixed, fixed, n, n + k, 2 * n - k, (n + k - 1) // k, n * 3 // 2)


def sliced(d, x, y):
    axis, (start, end) = _axis(d, x), (_amount(d, x, x, y) for _ in range(2))
    span = slice(*d.choice((start, None), (None, end), (start, end)), d.choice(1, 1, 2, 3))
    index = (slice(None),) * axis + (span,)
    d.branches = True  # torch works a slice's length out as if the axis held two or more.

    def overwritten():
        copy = x.clone()
        copy[index] = -x[index]
        return copy

    return d.either(
        lambda: x[index] + 1,
        lambda: x[index],
        lambda: torch.cat([x[index], x], axis),
        lambda: x.narrow(axis, start, d.choice(1, 2, x.shape[axis] // 2)),
        lambda: x.select(axis, start),
        overwritten,
    )


def padded(d, x, y):
    mode = d.choice("constant", "constant", "replicate", "reflect", "circular")
    amounts = [d.choice(0, 1, _amount(d, x), _amount(d, x, y)) for _ in range(4)]
    if mode != "constant":  # With a crop too, torch's kernels and decompositions disagree.
        amounts = [x.shape[-1 - i // 2] // d.choice(2, 3, 5) for i in range(4)]
    x = F.pad(x, amounts, mode, d.choice(0.0, 0.5) if mode == "constant" else None)
    if d.chance(0.4):
        return F.conv2d(x, d.weight(d.size(), x.shape[1], 3, 3), padding=d.choice(0, 1))
    return x


def rolled(d, x, y):
    return d.either(
        lambda: x.roll(_amount(d, x, y), _axis(d, x)),
        lambda: x.roll((_amount(d, x), _amount(d, x)), (-2, -1)),
        lambda: x.roll(_amount(d, x)),
        lambda: d.choice(torch.tril, torch.triu)(x, d.choice(-2, 0, 1)),
    )


def reshaped(d, x, y):
    *others, height, width = x.shape
    k = d.choice(2, 3, 4)

    def in_windows():
        whole = F.pad(x, (0, -width % k)).reshape(*others, height, -1, k)
        return whole.softmax(-1).flatten(-2)[..., :width]

    def repeated():
        d.branches = True  # As in `sliced`.
        return x.repeat(*[1] * len(others), 1, k)[..., : _length(d, y)]

    return d.either(
        in_windows,
        lambda: x.reshape(*others, width, height),
        lambda: x.flatten(-2).cumsum(-1).reshape(x.shape) / 8,
        lambda: x.transpose(-1, -2).reshape(-1, height * width),
        lambda: x[..., : width // k * k].reshape(*others, height, k, width // k),
        lambda: x.mean(-1, True).expand(*others, height, _length(d, y)),
        repeated,
        lambda: x.unfold(-1, k, d.choice(1, 2)),
    )


@in_float32
def resized(d, x, y):
    mode = d.choice("nearest", "nearest", "nearest-exact", "bilinear", "bilinear", "bicubic")
    options = {} if "nearest" in mode else {"align_corners": d.chance(0.4)}
    d.defines_nan = "nearest" in mode  # A tap whose weight is zero may be read, or not.
    if d.chance(0.2):
        factor, again = d.choice(0.5, 0.75, 1.5, 2.0, 3.0), d.chance(0.5)
        result = F.interpolate(x, None, factor, mode, recompute_scale_factor=again, **options)
    else:
        result = F.interpolate(x, (_length(d, x), _length(d, y)), mode=mode, **options)
    if d.chance(0.3):
        return F.interpolate(d.tap(result), x.shape[2:], mode=mode, **options) + x
    return result


def pooled(d, x, y):
    pool = d.choice(F.adaptive_avg_pool2d, F.adaptive_avg_pool2d, F.adaptive_max_pool2d)
    result = pool(x, (d.choice(1, 2, 3, 6, 7), d.choice(1, 2, 6, 7, _length(d, x))))
    return F.adaptive_avg_pool2d(result, x.shape[2:]) if d.chance(0.15) else result


def as_numbers(d, x, y):
    n = x.shape[-1]
    return d.either(
        lambda: (x + _amount(d, x, y)) / 8,
        lambda: x.sum(-1, True) / n,
        lambda: x + torch.arange(-n, 0) / 8,
        lambda: x * (torch.arange(n) < _amount(d, x)),
        lambda: x + torch.arange(n - 1, -1, -1) // d.choice(2, -3) / 8,
    )


def special_at_one(d, x, y):
    """torch traces an open size as if it were at least 2."""
    axis = _axis(d, x)
    n, d.branches = x.shape[axis], True
    return d.either(
        lambda: x - x.mean(axis, True) if n > 1 else x,
        lambda: x + 1 if n == 1 else x * 2,
        lambda: x + 1 if n // 2 > 1 else x * 2,
        lambda: x / max(n - 1, 1),
        lambda: x.squeeze(axis).softmax(-1),
        lambda: x.squeeze(),
    )


BLOCKS = [sliced, sliced, padded, rolled, reshaped, resized, resized, pooled, as_numbers]
BLOCKS += [special_at_one]
