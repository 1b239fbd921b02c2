"""The graph passes, in order."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from vulkite.graph.node import Graph
from vulkite.graph.passes import (
    attention,
    convolution,
    integer_layers,
    long_reductions,
    microbatches,
    norms,
    patterns,
    quantization,
    squeeze,
    winograd,
)
from vulkite.graph.passes.tastes import Tastes

__all__ = ["PASSES", "REQUIRED", "Tastes", "optimize", "show", "watching"]

Pass = Callable[[Graph, Tastes], Graph]
PASSES: tuple[Pass, ...] = (
    patterns.merge_duplicates,
    convolution.absorb_padding,
    quantization.delay_dequantize,
    integer_layers.use_integer_layers,
    quantization.fold_small_constants,
    patterns.recognise_norms,
    attention.fuse_attention,
    attention.fit_attention,
    long_reductions.split_long_reductions,
    norms.fuse_norms,
    convolution.fold_scale_and_shift,
    quantization.shorten_requantizing,
    squeeze.fuse_squeeze,
    convolution.align_groups,
    microbatches.split_batch,
    winograd.use_winograd,  # It moves the batch inward, where that could not be split.
)
# Those that the kernels cannot do without. The others only save time.
REQUIRED: tuple[Pass, ...] = (
    integer_layers.use_integer_layers,
    attention.fit_attention,
    long_reductions.split_long_reductions,
    convolution.align_groups,
)

Watcher = Callable[[str, Graph], None]
_watchers: ContextVar[tuple[Watcher, ...]] = ContextVar("watchers", default=())


def optimize(graph: Graph, tastes: Tastes) -> Graph:
    show("imported", graph)
    for each in PASSES:
        graph = each(graph, tastes)
        show(each.__name__, graph)
    return graph


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Inside, `watcher` is given each pass's name and the graph that it made."""
    token = _watchers.set((*_watchers.get(), watcher))
    try:
        yield
    finally:
        _watchers.reset(token)


def show(name: str, graph: Graph) -> None:
    for watcher in _watchers.get():
        watcher(name, graph)
