"""The graph passes, in order."""

from vulkite.graph.node import DType, Graph
from vulkite.graph.passes import convolution, integer_layers, patterns, quantization


def optimize(graph: Graph, activations: DType) -> Graph:
    """`activations` is the 8-bit type that the target multiplies fastest by signed weights."""
    graph = patterns.merge_duplicates(graph)
    graph = convolution.absorb_padding(graph)
    graph = quantization.delay_dequantize(graph)
    graph = integer_layers.use_integer_layers(graph, activations)
    graph = quantization.fold_small_constants(graph)
    graph = patterns.recognise_layers(graph)
    graph = convolution.fold_scale_and_shift(graph)
    graph = quantization.shorten_requantizing(graph)
    return convolution.align_groups(graph)
