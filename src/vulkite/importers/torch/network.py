"""PyTorch's network layers: convolution, pooling, norms and attention."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from vulkite import sizes
from vulkite.errors import UnsupportedError
from vulkite.graph import elementwise as ew
from vulkite.graph import indexing, reductions, views, windows
from vulkite.graph.attention import attention
from vulkite.graph.node import Node, constant
from vulkite.graph.ops import Window
from vulkite.importers import layers
from vulkite.importers.torch.table import TRAINING, lowers
from vulkite.sizes import Size

Ints = Sequence[int]


def _windows(
    count: int, size: Sequence[Any], stride: Ints, padding: Ints, dilation: Ints = (1,)
) -> list[Window]:
    lists = (size, stride or size, dilation, padding, padding)
    each = ([values] if isinstance(values, int) else list(values) for values in lists)
    return [
        Window(*values) for values in zip(*(values * (count // len(values)) for values in each))
    ]


def _batched(function: Callable[[Node], Node], x: Node, count: int) -> Node:
    """torch's layers also take one sample without its batch axis."""
    if x.rank == count + 1:
        return views.squeeze(function(views.unsqueeze(x, [0])), [0])
    return function(x)


@lowers("convolution")
def convolution(
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Node:
    found = _windows(weight.rank - 2, weight.shape[2:], stride, padding, dilation)
    if transposed:
        extra = [*output_padding] * len(found)
        found = [replace(window, after=window.after - more) for window, more in zip(found, extra)]
    layer = windows.conv_transpose if transposed else windows.conv
    return layers.scale_and_shift(layer(x, weight, found, groups), None, bias)


def _pools(count: int) -> None:
    def over_windows(
        op: Callable[..., Node],
        x: Node,
        size: Ints,
        stride: Ints,
        padding: Ints,
        dilation: Ints,
        ceil: bool,
    ) -> Node:
        found = _windows(count, size, stride, padding, dilation)
        return _batched(lambda x: op(x, windows=found, ceil_mode=ceil), x, count)

    @lowers(f"avg_pool{count}d")
    def average_pool(
        x: Node,
        size: Ints,
        stride: Ints,
        padding: Ints,
        ceil: bool,
        count_padding: bool,
        divisor: int | None = None,
    ) -> Node:
        found = _windows(count, size, stride, padding)
        if divisor:
            return _batched(lambda x: windows.pool(x, "add", found, ceil) / divisor, x, count)
        return _batched(lambda x: windows.average_pool(x, found, ceil, count_padding), x, count)

    both = partial(windows.pool, combine="max"), windows.max_pool_indices
    lowers(f"max_pool{count}d")(partial(over_windows, both[0]))
    lowers(f"max_pool{count}d_with_indices")(lambda *args: [over_windows(op, *args) for op in both])
    lowers(f"adaptive_avg_pool{count}d _adaptive_avg_pool{count}d")(partial(_adaptive_pool, "add"))
    lowers(f"adaptive_max_pool{count}d")(lambda *args: [_adaptive_pool("max", *args)])


def _adaptive_pool(combine: str, x: Node, lengths: Sequence[Size]) -> Node:
    axes, own = range(x.rank - len(lengths), x.rank), x.shape[-len(lengths) :]
    if 0 in lengths:
        return views.expand(constant(0, x.dtype), [*x.shape[: axes.start], *lengths])
    if all(length == 1 for length in lengths):
        return reductions.mean(x, axes) if combine == "add" else reductions.reduce(x, "max", axes)
    steps = [size // length for size, length in zip(own, lengths) if size % length == 0]
    if len(steps) == len(lengths) and all(isinstance(step, int) for step in steps):
        found = _windows(len(steps), steps, (), (0,))
        pooled = _batched(lambda x: windows.pool(x, combine, found), x, len(steps))
        return pooled / sizes.product(steps) if combine == "add" else pooled
    for axis, size, length in zip(axes, own, lengths):
        # Windows differ in length, so take the longest everywhere and mask the excess.
        grid = length, sizes.ceil_div(size, length) + 1
        output = indexing.positions(grid, 0)
        start, stop = output * size / length, ((output + 1) * size + length - 1) / length
        at = start + indexing.positions(grid, 1)
        taps = views.take(x, ew.minimum(at, stop - 1), axis)
        if combine == "add":
            inside, share = (
                views.reshape(each, each.shape + (1,) * (x.rank - 1 - axis))
                for each in (at < stop, 1 / ew.cast(stop - start, x.dtype))
            )
            taps = ew.where(inside, taps * share, 0)
        x = reductions.reduce(taps, combine, [axis + 1], keep=False)
    return x


for _count in (1, 2, 3):
    _pools(_count)


@lowers("_native_batch_norm_legit_no_training")
def batch_norm(
    x: Node,
    scale: Node | None,
    shift: Node | None,
    mean: Node,
    variance: Node,
    _: float,
    epsilon: float,
) -> list[Node]:
    return [layers.batch_norm(x, scale, shift, mean, variance, epsilon)]


@lowers("_native_batch_norm_legit.no_stats")
def batch_norm_by_own_statistics(
    x: Node, scale: Node | None, shift: Node | None, training: bool, _: float, epsilon: float
) -> list[Node]:
    normal = reductions.normalize(x, "standard", [0, *range(2, x.rank)], epsilon)
    return [layers.scale_and_shift(normal, scale, shift)]


@lowers("native_layer_norm")
def layer_norm(
    x: Node, shape: Ints, scale: Node | None, shift: Node | None, epsilon: float
) -> list[Node]:
    axes = range(x.rank - len(shape), x.rank)
    y = layers.scale_and_shift(
        reductions.normalize(x, "standard", axes, epsilon), scale, shift, None
    )
    return [y, *layers.mean_and_inverse_deviation(x, axes, epsilon)]


@lowers("rms_norm")
def rms_norm(x: Node, shape: Ints, scale: Node | None, epsilon: float | None) -> Node:
    axes = range(x.rank - len(shape), x.rank)
    normal = reductions.normalize(x, "rms", axes, 2.0**-23 if epsilon is None else epsilon)
    return layers.scale_and_shift(normal, scale, None, None)


@lowers("group_norm")
def group_norm(
    x: Node, groups: int, scale: Node | None, shift: Node | None, epsilon: float, _: bool
) -> Node:
    return layers.scale_and_shift(layers.group_norm(x, groups, epsilon), scale, shift)


lowers("_softmax")(lambda x, axis, _: reductions.normalize(x, "softmax", [axis]))
lowers("_log_softmax")(lambda x, axis, _: reductions.normalize(x, "log_softmax", [axis]))


@lowers("scaled_dot_product_attention")
def scaled_dot_product_attention(
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None,
    dropout: float,
    causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Node:
    if dropout:
        raise UnsupportedError(TRAINING)
    if enable_gqa:
        key, value = (layers.repeat_heads(x, query.shape[-3]) for x in (key, value))
    if causal:
        mask = layers.causal_mask(query.shape[-2], key.shape[-2])
    if scale is None and isinstance(depth := query.shape[-1], int):
        scale = 1 / math.sqrt(max(depth, 1))
    elif scale is None:
        query, scale = query / ew.apply("sqrt", ew.cast(constant(depth), query.dtype)), 1.0
    bias = mask and layers.mask_as_bias(mask, query.dtype)
    return attention(query, key, value, bias, scale=scale, zeroed="masked")
