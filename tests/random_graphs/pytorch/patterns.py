"""What the passes and fusions match, each with ways of nearly matching."""

import torch
import torch.nn.functional as F

ARITHMETIC = [torch.add, torch.add, torch.mul, torch.mul, torch.mul, torch.sub, torch.div]


def _conv(d, x, outputs, size=1, groups=1, **options):
    weight = d.weight(outputs, x.shape[1] // groups, size, size)
    return d.tap(F.conv2d(x, weight, d.choice(None, d.normal(outputs)), groups=groups, **options))


def _linear(d, x, outputs):
    weight = d.weight(outputs, x.shape[-1])
    return d.tap(F.linear(x, weight, d.choice(None, d.normal(outputs))))


def _layer(d, x):
    """Its outputs may number one, or as many as another axis has."""
    outputs, channels = d.size(1, *x.shape[-2:]), d.once(lambda _: x.shape[1])
    return d.either(
        lambda: _conv(d, x, outputs, d.choice(1, 3), padding=d.choice(0, 1)),
        lambda: _conv(d, x, outputs, 3, padding=1),
        lambda: _conv(d, x, channels, 3, channels, padding=1),
        lambda: F.conv_transpose2d(x, d.weight(channels, outputs, 2, 2), stride=2),
        lambda: _linear(d, x, outputs),
        lambda: x @ d.weight(*x.shape[-3:-2], x.shape[-1], outputs),
        lambda: d.weight(outputs, x.shape[-2]) @ x,
        lambda: x @ d.normal(x.shape[-1]),
    )


def _activated(d, x):
    low, high = d.choice((0.0, 6.0), (-1.0, 0.5), (1.0, -1.0), (0.5, 0.5), (-torch.inf, 1.0))
    return d.either(
        lambda: x,
        x.relu,
        x.sigmoid,
        lambda: x.clamp(low, high),
        lambda: x.clamp(max=high).clamp(min=low),
        lambda: d.swapped(torch.maximum, x, d.broadcasting(x)),
    )


def constants_around_a_layer(d, x, y):
    if d.chance(0.3):
        x = d.swapped(d.choice(torch.add, torch.mul), x, d.broadcasting(x))
    x, count = _layer(d, x), d.choice(1, 2, 2, 3, 4)
    extreme = d.choice(None, None, *range(count))
    for i in range(count):
        function, operand = d.choice(*ARITHMETIC), d.broadcasting(x, i == extreme)
        if function is torch.div:
            d.suits_fp16 &= d.once(lambda _, by=operand: bool(by.all()))  # Else signs decide.
            x = d.tap(x / operand)
        else:
            x = d.tap(d.swapped(function, x, operand))
    return _activated(d, x) if d.chance(0.3) else x


def shift_and_gain_after_a_layer(d, x, y):
    outputs = d.size(1, 1, x.shape[-2])
    x, channels = d.either(lambda: (_conv(d, x, outputs), 1), lambda: (_linear(d, x, outputs), -1))
    for function in [torch.add, torch.mul] * d.choice(1, 1, 2):
        x = d.tap(function(x, d.vector(x, d.usually(channels, d.axis(x)))))
    return x


def gain_beyond_fp16(d, x, y):
    """Every value fits in fp16, but the gain times the weights does not."""
    return F.conv2d(x / 256, d.weight(d.size(), x.shape[1], 1, 1) * 16) * 3e4


def batch_norm_after_a_layer(d, x, y):
    x = _layer(d, x)
    x = x + d.broadcasting(x) if d.chance(0.4) else x
    mean, spread, gain, shift = (d.normal(x.shape[1]) for _ in range(4))
    return _activated(d, d.tap(F.batch_norm(x, mean, spread.abs() + 0.2, gain, shift)))


def pad_before_a_layer(d, x, y):
    amounts = [d.usually(d.choice(0, 1, 2), -1) for _ in range(d.usually(4, 2, 6, 8))]
    x = d.tap(F.pad(x, amounts, value=d.usually(0.0, 0.5, -0.0)))
    options = {"stride": d.choice(1, 2), "padding": d.choice(0, 1)}
    return d.either(
        lambda: _conv(d, x, d.size(), 3, dilation=d.choice(1, 2), **options),
        lambda: _conv(d, x, d.size(), 1, **options),
        lambda: F.conv_transpose2d(x, d.weight(x.shape[1], d.size(), 3, 3), **options),
        lambda: d.choice(F.max_pool2d, F.avg_pool2d)(x, 3, **options),
    )


def narrow_groups(d, x, y):
    """They are merged, and a NaN must stay within its own."""
    groups, inputs, outputs = d.choice(2, 3, 5, 8), d.choice(2, 3, 4, 6), d.choice(1, 2, 3, 4)
    x = x.repeat(1, groups * inputs, 1, 1)[:, : groups * inputs]
    return _conv(d, x, groups * outputs, d.choice(1, 3), groups, padding=1)


def spelled_out_norm(d, x, y):
    axes = d.choice((-1,), (-1,), (1,), (-2, -1), (d.axis(x),))

    def mean(of):
        over = d.usually(axes, (d.axis(x),), axes)
        return d.tap(of.mean(over, d.usually(True, True, False)))

    centred = d.tap(d.either(lambda: x, lambda: d.swapped(torch.sub, x, mean(d.usually(x, y)))))
    squares = d.tap(d.choice(centred * centred, centred**2, d.usually(centred * centred, x * x)))
    variance = d.usually(mean, lambda of: of.sum(axes, True) / d.choice(1, 4, 4.5))(squares)
    epsilon = d.usually(0.1, d.broadcasting(variance).abs() + 0.1, torch.full([1] * 5, 0.1))
    root = d.tap(d.usually(lambda: (variance + epsilon).sqrt(), lambda: variance.sqrt() + 0.1)())
    return d.either(
        lambda: centred / root,
        lambda: d.swapped(torch.mul, centred, d.usually(1, 2) / root),
        lambda: centred * (variance + epsilon).rsqrt(),
        lambda: d.usually(centred, x, y) / root,
    )


def norm_before_a_product(d, x, y):
    x = _linear(d, x, d.choice(4, 8, 20, 64))
    x = d.tap(x + d.usually(0.0, 8.0, d.broadcasting(x)))
    shape = d.once(lambda rng: x.shape[-rng.choice([1, 1, 1, 1, 2]) :])
    x = d.tap(d.usually(F.layer_norm, F.rms_norm)(x, shape, eps=0.1))
    for _ in range(d.choice(0, 1, 2, 3)):
        operand = d.usually(d.normal(x.shape[-1]), d.normal(), d.broadcasting(x))
        x = d.tap(d.swapped(d.choice(torch.add, torch.mul), x, operand))
    x = d.choice(x, x, x.flatten(0, -2), x.transpose(0, -2), x.transpose(-1, -2))
    result = _linear(d, x, d.size())
    return d.either(
        lambda: result,
        lambda: result * d.broadcasting(result),
        lambda: result @ _linear(d, x, result.shape[-1]).transpose(-1, -2) / 8,
        lambda: torch.cat([result, x @ x.transpose(-1, -2) / 8], -1),
    )


def squeeze_and_excite(d, x, y):
    x = _conv(d, x, d.choice(8, 12, 24, 40)) if d.chance(0.6) else x
    pooled = d.usually(
        lambda: x.mean((2, 3), True),
        lambda: x.amax((2, 3), True),
        lambda: x.mean(3, True),
        lambda: x.mean((0, 2, 3), True),
        lambda: x.sum((2, 3), True) / d.choice(64, -64, d.broadcasting(x[:, :, :1, :1]) * 64),
    )()
    squeezed = _conv(d, d.tap(pooled), d.choice(1, 2, 4, 6), padding=d.usually(0, 1))
    squeezed = d.tap(_activated(d, squeezed))
    gate = d.tap(_conv(d, squeezed, d.usually(x.shape[1], 1)).sigmoid())
    gated = d.tap(d.swapped(d.usually(torch.mul, torch.add), d.usually(x, x[:1], y), gate))
    if d.chance(0.3):
        return gated
    result = _conv(d, gated, d.size(x.shape[1]), d.usually(1, 3), stride=d.usually(1, 2))
    return result + d.choice(x, gate, gated) if d.chance(0.2) else result


def pointwise_pair(d, x, y):
    """A pointwise convolution, and a depthwise one or a global pool."""
    wide, size = d.size(), d.choice(3, 3, 5)
    first = _conv(d, x, wide, stride=d.usually(1, 2), padding=d.usually(0, 1))
    first = d.tap(_activated(d, first + d.usually(0.5, d.broadcasting(first), y.mean(1, True))))
    first = d.usually(first, first.transpose(2, 3), first[..., 1:], first.flip(1))
    if d.chance(0.3):
        result = d.usually(torch.mean, torch.amax)(first, d.usually((2, 3), (1, 2), 3), True)
    else:
        options = {"stride": d.choice(1, 1, 2), "dilation": d.usually(1, 2)}
        padding = d.usually(size // 2, 0, size)
        result = _conv(d, first, wide * d.usually(1, 2), size, wide, padding=padding, **options)
    return result + first if d.chance(0.15) else _activated(d, result)


def mobile_block(d, x, y):
    """An expansion, a depthwise convolution and a projection, perhaps around a residual."""
    wide, size, channels = d.usually(d.choice(8, 16, 48), 12, 7), d.choice(3, 3, 5), x.shape[1]
    first = d.tap(_activated(d, _conv(d, x, wide, d.usually(1, 3), stride=d.usually(1, 2))))
    options = {"stride": d.choice(1, 1, 2), "dilation": d.usually(1, 2)}
    first = d.usually(first, first.flip(1), first + y.mean(1, True))
    second = _conv(d, first, wide, size, wide, padding=d.usually(size // 2, 0, size), **options)
    second = d.tap(_activated(d, d.usually(second, second * second.mean((2, 3), True))))
    result = _conv(d, second, d.size(channels, channels), d.usually(1, 3), d.usually(1, 2))
    return d.either(lambda: result, lambda: result + x, lambda: result + second[:, :1])


def tiled_convolution(d, x, y):
    """What Winograd's tiles take, with a tail to fuse."""
    options = {
        "stride": d.usually(1, 2),
        "dilation": d.usually(1, 2),
        "padding": d.choice(0, 1, 1, 3),
    }
    result = _activated(d, _conv(d, x, d.size(x.shape[1]), 3, **options))
    return d.either(lambda: result, lambda: result + x, lambda: _conv(d, result, d.size()))


def joined(d, x, y):
    """Parts are written into their place, unless they repeat, overlap or lie in another whole."""
    axis, parts = d.choice(1, 1, 1, 2, 3, 0), [x]
    for _ in range(d.choice(1, 2, 3)):
        outputs = d.choice(4, 8, 8, 3) if axis == 1 else x.shape[1]
        parts.append(_activated(d, _conv(d, d.choice(x, torch.cat(parts, 1)), outputs)))
    cut = d.choice(1, 2, 4)
    head, tail = parts[-1].tensor_split([cut], axis)
    parts += d.choice([], [], [head, tail], [tail, head], [head, head], [tail], parts[1:2])
    parts = parts[d.choice(0, 1) :]
    if d.chance(0.3):
        d.taps.append(torch.cat(d.choice(parts[:2], parts[::-1], parts[1:] + parts[:1]), axis))
    whole = d.tap(torch.cat(parts, axis))
    return _conv(d, whole, d.size()) if d.chance(0.5) else whole


def near_duplicates(d, x, y):
    """Two branches that are merged only if they are the same."""
    first, second = d.choice((0.0, -0.0), (1.0, 1.0), (1.0, -1.0), (2, 2.0), (0.5, 0.5000001))
    w, axis = d.weight(4, x.shape[1], 3, 3), d.axis(x)
    branch = d.choice(
        lambda c, _: x * c,
        lambda c, _: (1 / ((x.abs() + 1) * c)).clamp(-2, 2),
        lambda _, i: x.softmax(axis - i),
        lambda _, i: x.roll(1 - 2 * i, axis),
        lambda _, i: (x - y, y - x)[i],
        lambda c, _: F.pad(x, (1, 0), value=c),
        lambda _, i: F.conv2d(x, w, padding=1 + i, dilation=1 + i),
    )
    return torch.stack([branch(first, 0), branch(second, d.choice(0, 1, 1))])


def long_reduction(d, x, y):
    """Just long enough to be split in two, or just too short."""
    row = x.flatten()[:16].repeat(d.choice(1023, 1025, 2049))
    wave = row * torch.arange(row.shape[0]).remainder(7) / 4 - d.choice(0, 9)
    return d.either(
        lambda: d.choice(torch.mean, torch.amax, torch.amin)(wave.view(-1, 16), (0, 1)),
        lambda: F.layer_norm(wave.view(-1, 16), d.once(lambda _: (len(wave) // 16, 16)))[:9],
        lambda: _linear(d, wave[None], 2),
        lambda: d.choice(F.max_pool2d, F.avg_pool2d)(wave[:1600].view(1, 1, 40, 40), 17, 8, 3),
    )


BLOCKS = [
    *[constants_around_a_layer] * 4,
    *[shift_and_gain_after_a_layer] * 2,
    *[spelled_out_norm, norm_before_a_product, squeeze_and_excite, pointwise_pair, joined] * 2,
    *[mobile_block, tiled_convolution] * 2,
    gain_beyond_fp16,
    batch_norm_after_a_layer,
    pad_before_a_layer,
    narrow_groups,
    near_duplicates,
    long_reduction,
]
