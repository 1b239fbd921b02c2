"""`torch.compile(module, backend="vulkite")`, for inference.

AOTAutograd would break linear layers, attention and resizing into pieces, so the graph goes through
`torch.export` instead, once for each set of sizes.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import list_mode_options

from vulkite.adapters.dynamo import host, layers
from vulkite.adapters.dynamo.compiled import CompiledGraph
from vulkite.api.compiler import compile
from vulkite.api.model import Model
from vulkite.errors import UsageError

# The others would change a graph's inputs or outputs, which are torch's to decide.
_OPTIONS = {"freezing", *inspect.signature(compile).parameters} - {
    "source",
    "example_inputs",
    "shapes",
    "outputs",
    "normalize",
}


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: dict[str, Any] | None = None,
    mode: str = "default",
) -> Callable[..., Any]:
    """`options` are keywords of `vulkite.compile`, and "freezing" to skip checking the weights."""
    keywords = dict(options or {})
    modes: dict[str, Any] = list_mode_options()
    if unknown := keywords.keys() - _OPTIONS:
        return _refusal(f"has no option {_listing(unknown)}. It has {_listing(_OPTIONS)}")
    if mode not in modes:
        return _refusal(f"has no mode {mode!r}. It has {_listing(modes)}")
    if not isinstance(freezing := keywords.pop("freezing", False), int):
        return _refusal(f"takes True or False for 'freezing', not {freezing!r}")
    if modes[mode].get("max_autotune"):
        keywords["tune"] = True

    globs = keywords.pop("keep_fp32", ())
    breaks = getattr(getattr(graph, "compile_subgraph_reason", None), "graph_break", False)

    def model(source: Any, examples: Any = None) -> Model:
        is_whole = not breaks and layers.place().is_outermost
        kept = layers.globs_within(globs, source, examples) if globs and not is_whole else globs
        return compile(source, examples, keep_fp32=kept, **keywords)

    def compiled(tensor_part: torch.fx.GraphModule, weights: list[Any]) -> Callable[..., Any]:
        return CompiledGraph(tensor_part, weights, model, bool(freezing), bool(globs)).run

    function = host.split(graph, example_inputs, compiled)

    # While any thread exports, Dynamo wraps calls in bookkeeping that is not thread-safe, and
    # raises a KeyError now and then. It spares only a function of this name.
    def __torch_dispatch__(*args: Any) -> Any:
        return function(*args)

    return __torch_dispatch__


def _refusal(problem: str) -> Callable[..., Any]:
    """The call raises, since Dynamo would wrap an error from the backend in one of its own."""

    def refuse(*args: Any) -> None:
        raise UsageError(f"Vulkite's backend {problem}.")

    return refuse


def _listing(names: Any) -> str:
    return ", ".join(sorted(map(repr, names)))
