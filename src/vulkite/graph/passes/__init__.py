"""The graph passes, in order."""

from vulkite.graph.node import DType, Graph
from vulkite.graph.passes import (
    convolution,
    integer_layers,
    long_reductions,
    patterns,
    quantization,
)


def optimize(graph: Graph, activations: DType, group_width: int) -> Graph:
    """`activations` is the 8-bit type that the target multiplies fastest by signed weights.

    `group_width` is how many outputs it takes to keep the target busy with one group.
    """
    graph = patterns.merge_duplicates(graph)
    graph = convolution.absorb_padding(graph)
    graph = quantization.delay_dequantize(graph)
    graph = integer_layers.use_integer_layers(graph, activations)
    graph = quantization.fold_small_constants(graph)
    graph = patterns.recognise_layers(graph)
    graph = long_reductions.split_long_reductions(graph)
    graph = convolution.fold_scale_and_shift(graph)
    graph = quantization.shorten_requantizing(graph)
    return convolution.align_groups(graph, group_width)
