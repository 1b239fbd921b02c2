"""`torch.compile(module, backend="vulkite")`, for inference."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from vulkite.compiler import compile
from vulkite.model import Model

_RECENT_SHAPES = 8


class _Frozen(torch.nn.Module):
    """A captured graph as a function of its real inputs, with its weights and sizes held fixed."""

    def __init__(self, graph: torch.fx.GraphModule, args: Sequence[Any], live: list[int]) -> None:
        super().__init__()
        self.graph, self.live = graph, live
        self.held = [x.detach() if isinstance(x, torch.Tensor) else x for x in args]

    def forward(self, *inputs: torch.Tensor) -> Any:
        given = dict(zip(self.live, inputs))
        return self.graph(*(given.get(position, x) for position, x in enumerate(self.held)))


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """`options` are keywords of `vulkite.compile`, such as {"precision": "fp16"}."""
    live = [
        position
        for position, x in enumerate(example_inputs)
        if isinstance(x, torch.Tensor) and not _is_weight(x)
    ]
    # Each entry keeps its weights alive, so that their ids stay theirs.
    models: OrderedDict[tuple[Any, ...], tuple[Model, _Frozen, list[Any]]] = OrderedDict()

    def call(*args: Any) -> Any:
        key = tuple(x.shape if at in live else _identity(x) for at, x in enumerate(args))
        inputs = tuple(args[position].detach() for position in live)
        if key not in models:
            frozen = _Frozen(graph, args, live)
            held = [x for position, x in enumerate(args) if position not in live]
            models[key] = compile(frozen, inputs, **(options or {})), frozen, held
            if len(models) > _RECENT_SHAPES:
                models.popitem(last=False)
        models.move_to_end(key)
        results = models[key][0](*inputs)
        return results if inputs else pytree.tree_map(torch.as_tensor, results)

    return call


def _is_weight(x: torch.Tensor) -> bool:
    """Dynamo passes parameters and buffers as inputs, and marks them as static."""
    static = isinstance(x, torch.nn.Parameter) or hasattr(x, "_dynamo_static_input_type")
    return static and not x.is_inference()  # Those keep no count of changes.


def _identity(x: Any) -> Any:
    return (id(x), x.data_ptr(), x._version) if isinstance(x, torch.Tensor) else x
