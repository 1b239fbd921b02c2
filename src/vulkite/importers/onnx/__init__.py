"""ONNX models, opset 7 and later."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from vulkite.errors import ModelError, UnsupportedError, VulkiteError
from vulkite.graph.node import Graph
from vulkite.importers.onnx import arithmetic, network, quantized, resizing, shaping  # noqa: F401
from vulkite.importers.onnx.converter import INVALID, convert
from vulkite.importers.onnx.functions import inlined
from vulkite.importers.request import Imported, Request

OLDEST_OPSET = 7


def read(source: Path | bytes) -> tuple[onnx.ModelProto, bool]:
    """The model with its weights, and whether any of those came from files beside it."""
    name = source if isinstance(source, Path) else "The data"
    if isinstance(source, Path) and source.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
        raise ModelError(f"{name} is not an ONNX model, which keeps under 2 GiB in one file.")
    try:
        model = onnx.load_from_string(source.read_bytes() if isinstance(source, Path) else source)
    except DecodeError as error:
        raise ModelError(
            f"{name} is not an ONNX or .pt2 model, or is cut short or nested too deeply."
        ) from error
    if not model.graph.output:
        raise ModelError(f"{name} is not an ONNX or .pt2 model: it has no graph.")
    # Tensors also lie in attributes and subgraphs, and only this helper finds them all.
    tensors = onnx.external_data_helper._get_all_tensors(model)
    external = [t for t in tensors if onnx.external_data_helper.uses_external_data(t)]
    files = ", ".join(
        sorted({e.value for t in external for e in t.external_data if e.key == "location"})
    )
    if external and isinstance(source, Path):
        try:
            onnx.load_external_data_for_model(model, str(source.parent))
        except (OSError, ValueError, onnx.checker.ValidationError) as error:
            raise ModelError(f"Cannot read the weights of {name} from {files}: {error}") from error
    return model, bool(external)


def load(source: Path | bytes | onnx.ModelProto, request: Request) -> Imported:
    model, external = (source, False) if isinstance(source, onnx.ModelProto) else read(source)
    try:
        return Imported(_graph(inlined(model), request), self_contained=not external)
    except VulkiteError:
        raise
    except (*INVALID, RuntimeError, onnx.checker.ValidationError) as error:
        raise ModelError(f"The model is damaged: {error!r}.") from error


def _graph(model: onnx.ModelProto, request: Request) -> Graph:
    named = *model.graph.node, *model.graph.input, *model.graph.output, *model.graph.initializer
    if not all(isinstance(each.name, str) for each in named):  # Protobuf then gives bytes.
        raise ModelError("The model is damaged: one of its names is not UTF-8.")
    opsets = {"" if o.domain == "ai.onnx" else o.domain: o.version for o in model.opset_import}
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= opsets.get("", newest) <= newest:
        raise UnsupportedError(
            f"The model has ONNX opset {opsets['']}; Vulkite reads {OLDEST_OPSET} to {newest}."
        )
    return convert(model, opsets, request)
