"""Naming a graph's nodes by their layers' paths, as `vulkite.compile` does, for `keep_fp32`."""

import inspect
import re
import traceback
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import fx

from vulkite import importers


class Place(NamedTuple):
    """Where a graph is called. After a graph break, Dynamo starts afresh inside a layer."""

    path: str  # Of that layer, in the module that was compiled.
    is_outermost: bool


def place() -> Place:
    """Only the call stack tells, since layers of one class share their graphs."""
    modules, callers = [], 0
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        package = frame.f_globals.get("__name__", "torch").partition(".")[0]
        callers += package not in ("torch", "vulkite")
        if package == "torch" and frame.f_code.co_name == "compile_wrapper":
            break
        if package == "torch" and frame.f_code.co_name == "_call_impl":
            modules.append(frame.f_locals["self"])
    layers = modules[-1].named_modules() if modules else ()
    path = next((path for path, layer in layers if layer is modules[0]), "")
    return Place(path, callers <= 1 and len(modules) <= 1)


def path_of(node: fx.Node) -> str:
    """Dynamo spells `blocks.0` as an expression, such as `L['self']._modules['blocks'][0]`."""
    source, _ = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", None))
    inside = re.sub(r"^.*?\b[LG]\['.*?'\]|^\w+", "", source)
    return ".".join(name for name in re.findall(r"[^][.,()' ]+", inside) if name != "_modules")


class Named(fx.Interpreter):
    """Runs a graph so that `torch.export` sees each node in the layer that its "path" names."""

    def __init__(self, module: fx.GraphModule, prefix: str) -> None:
        super().__init__(module)
        self.prefix, self.extra_traceback = prefix, False

    def run_node(self, node: fx.Node) -> Any:
        path = ".".join(filter(None, [self.prefix, node.meta.get("path")]))
        node.meta["nn_module_stack"] = {path: (path, "torch.nn.Module")}
        with fx.traceback.preserve_node_meta():
            return super().run_node(node)


def globs_within(globs: Any, source: Any, examples: Any) -> Any:
    """Without those that match nothing here, and may be meant for another of a model's graphs."""
    if not isinstance(globs := [globs] if isinstance(globs, str) else globs, Collection):
        return globs  # Compiling refuses it.
    graph = importers.import_model(source, importers.Request(examples)).graph
    names = {node.name for node in graph.nodes() if node.inputs}
    return [glob for glob in globs if any(x == glob or fnmatchcase(x, str(glob)) for x in names)]
