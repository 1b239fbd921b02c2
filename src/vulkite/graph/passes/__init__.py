"""The graph passes, in order."""

from typing import NamedTuple

from vulkite.graph.node import DType, Graph
from vulkite.graph.passes import (
    convolution,
    integer_layers,
    long_reductions,
    norms,
    patterns,
    quantization,
    squeeze,
    winograd,
)


class Tastes(NamedTuple):
    """What differs between targets."""

    activations: DType  # The 8-bit type that is fastest to multiply by signed weights.
    group_width: int  # How many outputs it takes to keep a core busy with one group.
    fewest_steps: bool  # Whether saving a dispatch is worth repeating some work.
    half: bool
    winograd_from: tuple[int, int] | None  # The channels and multiply-adds from which it pays.


def optimize(graph: Graph, tastes: Tastes) -> Graph:
    graph = patterns.merge_duplicates(graph)
    graph = convolution.absorb_padding(graph)
    graph = quantization.delay_dequantize(graph)
    graph = integer_layers.use_integer_layers(graph, tastes.activations)
    graph = quantization.fold_small_constants(graph)
    graph = patterns.recognise_layers(graph)
    graph = long_reductions.split_long_reductions(graph)
    if tastes.fewest_steps and tastes.half:
        graph = norms.fuse_norms(graph)
    graph = convolution.fold_scale_and_shift(graph)
    graph = quantization.shorten_requantizing(graph)
    if tastes.fewest_steps:
        graph = squeeze.fuse_squeeze(graph)
    if tastes.winograd_from and not tastes.half:
        graph = winograd.use_winograd(graph, *tastes.winograd_from)
    return convolution.align_groups(graph, tastes.group_width)
