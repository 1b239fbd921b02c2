"""A stand-in for `onnxruntime.InferenceSession`."""

import io
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vulkite import sizes
from vulkite.api.compiler import compile
from vulkite.api.model import load
from vulkite.errors import InputError
from vulkite.program import Port


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str]


@dataclass(frozen=True)
class ModelMetadata:
    custom_metadata_map: dict[str, str] = field(default_factory=dict)
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0


class InferenceSession:
    """Session options and providers are accepted, and have no effect."""

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        *,
        precision: str | None = None,
        device: int | str | None = None,
        **ignored: Any,
    ) -> None:
        if isinstance(path_or_bytes, bytes) and path_or_bytes.startswith(b"PK"):
            self.model = load(io.BytesIO(path_or_bytes), device)
        else:
            self.model = compile(path_or_bytes, precision=precision, device=device)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        names = [port.name for port in self.model.outputs]
        for name in output_names or ():
            if name not in names:
                raise InputError(f"The model has no output {name!r}. Its outputs are {names}.")
        if not isinstance(input_feed, Mapping):
            raise InputError(
                f"The inputs must be a dict by name, not a {type(input_feed).__name__}."
            )
        types = {port.name: port.dtype for port in self.model.inputs}
        feeds = {
            name: np.array(x, types.get(name)) if isinstance(x, list) else x
            for name, x in input_feed.items()
        }
        results = self.model.run(**feeds)
        return [results[names.index(name)] for name in output_names or names]

    def get_inputs(self) -> list[NodeArg]:
        return [_describe(port) for port in self.model.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [_describe(port) for port in self.model.outputs]

    def get_providers(self) -> list[str]:
        return ["VulkiteExecutionProvider"]

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        pass

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {provider: {} for provider in self.get_providers()}

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(dict(self.model.metadata), **self.model.program.origin)


def _describe(port: Port) -> NodeArg:
    def name(size: sizes.Expr) -> str:
        return atom.source if (atom := sizes.lone_atom(size)) and atom.source else str(size)

    shape = [size if isinstance(size, int) else name(size) for size in port.shape]
    return NodeArg(port.name, f"tensor({port.dtype.name.replace('float32', 'float')})", shape)


def patch_onnxruntime(precision: str | None = None, device: int | str | None = None) -> ExitStack:
    """Make `onnxruntime.InferenceSession` build Vulkite's, also in modules that imported it.

    Use the result in a `with` statement, or call its `close()`, to undo that.
    """
    from vulkite.importers import require_extra

    original = require_extra("onnxruntime", "quantize").InferenceSession

    class Patched(InferenceSession):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{"precision": precision, "device": device, **kwargs})

    _rebind(original, Patched)
    undo = ExitStack()
    undo.callback(_rebind, Patched, original)
    return undo


def _rebind(old: type, new: type) -> None:
    for name, module in list(sys.modules.items()):
        # The original's own package needs it to stay, for sessions that are already open.
        internal = name.startswith("onnxruntime.")
        if not internal and getattr(module, "__dict__", {}).get("InferenceSession") is old:
            vars(module)["InferenceSession"] = new
