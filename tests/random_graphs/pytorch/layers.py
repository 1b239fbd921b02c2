"""Ordinary layers. Each maker looks at an example, and gives a function of two tensors."""

import torch
import torch.nn.functional as F

from tests.random_graphs.values import SIZES, pair

UNARY = [
    F.relu,
    F.silu,
    F.hardswish,
    torch.tanh,
    torch.neg,
    torch.abs,
    F.gelu,
    lambda x: x * 0.5 + 1,
]
BINARY = [torch.add, torch.sub, torch.mul, torch.maximum]


def weight(*shape):
    return torch.randn(shape) / max(torch.Size(shape[1:]).numel(), 1) ** 0.5


def conv(rng, x):
    channels = x.shape[1]
    groups = rng.choice(
        [1, 1, channels, rng.choice([g for g in range(1, channels + 1) if channels % g == 0])]
    )
    outputs = groups * rng.choice(SIZES if groups == 1 else [1, 1, 1, 2, 4])
    size = rng.choice([(1, 1), (3, 3), pair(rng, 1, 2, 3, 5)])
    stride, dilation, padding = pair(rng, 1, 1, 1, 2, 3), pair(rng, 1, 1, 2), pair(rng, 0, 1, 2)
    if size == (1, 1) and rng.random() < 0.7:
        stride, padding = 1, 0
    w, bias = weight(outputs, channels // groups, *size), torch.randn(outputs)
    if rng.random() < 0.15:
        w = weight(channels, outputs // groups, *size)
        return lambda x, y: F.conv_transpose2d(
            x, w.to(x), bias.to(x), stride, padding, 0, groups, dilation
        )
    return lambda x, y: F.conv2d(x, w.to(x), bias.to(x), stride, padding, dilation, groups)


def expansion(rng, x):
    wide, size, stride = rng.choice(SIZES), rng.choice([3, 5]), pair(rng, 1, 2)
    first, second = weight(wide, x.shape[1], 1, 1), weight(wide, 1, size, size)
    return lambda x, y: F.conv2d(
        F.conv2d(x, first.to(x)).relu(), second.to(x), None, stride, size // 2, 1, wide
    )


def squeeze(rng, x):
    first = weight(rng.choice(SIZES), x.shape[1], 1, 1)
    second = weight(x.shape[1], len(first), 1, 1)
    last = weight(rng.choice(SIZES), x.shape[1], 1, 1) if rng.random() < 0.6 else None

    def block(x, y):
        squeezed = F.silu(F.conv2d(x.mean((2, 3), True), first.to(x)))
        gated = x * F.conv2d(squeezed, second.to(x)).sigmoid()
        return gated if last is None else F.conv2d(gated, last.to(x))

    return block


def plain(rng, x):
    """The convolutions that are rewritten, or paired with a global pool."""
    size, pooled = rng.choice([(1, True), (3, False)])
    w, padding = weight(rng.choice(SIZES), x.shape[1], size, size), rng.randrange(size)

    def block(x, y):
        x = F.conv2d(x, w.to(x), padding=padding).tanh()
        return x.mean((2, 3), True) if pooled else x

    return block


def pool(rng, x):
    function, size = rng.choice([F.max_pool2d, F.avg_pool2d]), rng.choice([1, 2, 3, 5])
    stride, padding, ceil = pair(rng, 1, 2), rng.randint(0, size // 2), rng.random() < 0.5
    return lambda x, y: function(x, size, stride, padding, ceil_mode=ceil)


def with_constant(rng, x):
    function, operand = rng.choice(BINARY), torch.randn([rng.choice([1, n]) for n in x.shape[1:]])
    return lambda x, y: function(x, operand.to(x))


def reshape(rng, x):
    axis, factor = rng.randrange(x.ndim), rng.choice([1, 2, 3, 4, 8])
    return rng.choice(
        [lambda x, y: x.flatten(axis, axis + 1), lambda x, y: x.unflatten(axis, (factor, -1))]
    )


def along(rng, x):
    axis, size = rng.randrange(x.ndim), rng.choice(SIZES)
    axes, keep = sorted({axis, rng.randrange(x.ndim)}), rng.random() < 0.6
    start, step = rng.choice([0, 1, 4, -4, -1]), rng.choice([1, 1, 2])
    picks, order = torch.randint(max(x.shape[axis], 1), (size,)), rng.sample(range(x.ndim), x.ndim)
    return rng.choice(
        [
            lambda x, y: x.mean(axes, keep),
            lambda x, y: x.amax(axes, keep),
            lambda x, y: x.mean(),
            lambda x, y: x.topk(min(size, x.shape[axis]), axis).values,
            lambda x, y: x.softmax(axis),
            lambda x, y: x.cumsum(axis) / 4,
            lambda x, y: x.flip(axis),
            lambda x, y: x.permute(order),
            lambda x, y: x.permute(order),
            lambda x, y: x.index_select(axis, picks),
            lambda x, y: x[(slice(None),) * axis + (slice(start, size, step),)],
            lambda x, y: x[(slice(None),) * axis + (slice(start, None),)],
            lambda x, y: torch.cat([x, y], axis),
            lambda x, y: torch.cat([y, x, y], 1),
            lambda x, y: torch.cat([*x.chunk(2, 1), y], 1),
        ]
    )


def other(rng, x):
    unary, binary, w = (
        rng.choice(UNARY),
        rng.choice(BINARY),
        weight(rng.choice(SIZES), (1, *x.shape)[-1]),
    )
    amounts, mode = (
        [rng.choice([0, 1, 2, -1]) for _ in range(4)],
        rng.choice(["nearest", "bilinear"]),
    )
    return rng.choice(
        [
            lambda x, y: unary(x),
            lambda x, y: binary(x, y),
            lambda x, y: binary(y, unary(x)),
            lambda x, y: F.linear(x, w.to(x)),
            lambda x, y: F.linear(F.layer_norm(x + y, x.shape[-1:], eps=0.1), w.to(x)),
            lambda x, y: x @ y.transpose(-1, -2) / 4,
            lambda x, y: F.scaled_dot_product_attention(x, y, y),
            lambda x, y: F.layer_norm(x, x.shape[-1:], eps=0.1),
            lambda x, y: F.pad(x, amounts, value=0.0 if mode == "nearest" else 0.5),
            lambda x, y: F.interpolate(x, scale_factor=2, mode=mode),
            lambda x, y: F.pixel_shuffle(x, 2),
        ]
    )


def any_layer(d, x, y):
    def make(rng):
        makers = [conv, conv, expansion, plain, squeeze, pool] * (x.ndim == 4)
        makers += [reshape, along, along] * (x.ndim > 0)
        return rng.choice([*makers, with_constant, other, other, other])(rng, x)

    return d.once(make)(x, y)
