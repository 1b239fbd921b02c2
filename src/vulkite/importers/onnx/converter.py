"""Walking an ONNX graph and building ours."""

import inspect
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import onnx

from vulkite.errors import ModelError, UnsupportedError
from vulkite.graph.node import DType, Graph, Node, constant
from vulkite.importers.onnx.kinds import check_kinds
from vulkite.importers.onnx.known import fixed
from vulkite.importers.onnx.table import OPS, dtype_of
from vulkite.importers.request import Conversion, Request, check_names, open_dimension
from vulkite.program import TYPES
from vulkite.sizes import Size

Values = MutableMapping[str, Node | None]  # None where converting failed.
# What comes of a field that has the wrong type, length or value.
INVALID = ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError
_ADVICE = {
    "com.microsoft.MatMulNBits": "4-bit weights and grouped scales are unsupported; use int8",
    "NonMaxSuppression": "its result has no fixed size. Cut the graph before it with `outputs=`",
}
_signature = cache(inspect.signature)


def convert(model: onnx.ModelProto, opsets: dict[str, int], request: Request) -> Graph:
    graph, walker = model.graph, _Walker(opsets)
    inputs = request.input_nodes(declared_inputs(graph), may_open=True)
    for x in inputs.values():
        walker.synonyms.shortened(x)
    outputs = request.outputs or [value.name for value in graph.output]
    check_names(request.outputs or [], [*inputs, *(y for node in graph.node for y in node.output)])
    results = walker.graph(graph, dict(inputs), outputs)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    origin = {
        "producer_name": model.producer_name,
        "graph_name": graph.name,
        "domain": model.domain,
        "description": model.doc_string,
        "graph_description": graph.doc_string,
        "version": model.model_version,
    }
    converted = walker.finish(list(inputs.values()), [*zip(outputs, results)])
    return replace(converted, metadata=metadata, origin=origin)


def declared_inputs(graph: onnx.GraphProto) -> dict[str, tuple[DType, list[Size] | None]]:
    """Early exporters list weights as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return {x.name: _declared(x) for x in graph.input if x.name not in weights}


def _declared(value: onnx.ValueInfoProto) -> tuple[DType, list[Size] | None]:
    if not value.type.HasField("tensor_type"):
        raise UnsupportedError(f"Input {value.name!r} is not a tensor.")
    tensor, shape = value.type.tensor_type, list[Size]()
    for axis, size in enumerate(tensor.shape.dim):
        if size.HasField("dim_value") and size.dim_value >= 0:
            shape.append(size.dim_value)
        else:
            nameless = size.dim_param in ("", "?", "-1", "None")
            shape.append(
                open_dimension(f"{value.name}_{axis}" if nameless else size.dim_param, axis)
            )
    return dtype_of(tensor.elem_type), shape if tensor.HasField("shape") else None


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)
        yield from (value.name for value in attribute.g.output)


def _needed(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[onnx.NodeProto]:
    """The nodes that `outputs` depend on, each after its inputs, whatever the file's order."""
    producers = {name: number for number, node in enumerate(nodes) for name in node.output if name}
    done: dict[int, None] = {}
    started: set[int] = set()
    stack = [(producers[name], False) for name in reversed(outputs) if name in producers]
    while stack:
        number, ready = stack.pop()
        if ready:
            done[number] = None
        elif number not in done:
            if number in started:
                raise ModelError(f"The graph has a cycle through {nodes[number].output[0]!r}.")
            started.add(number)
            stack.append((number, True))
            stack += reversed(
                [(producers[x], False) for x in _reads(nodes[number]) if x in producers]
            )
    return [nodes[number] for number in done]


def _tensor(proto: onnx.TensorProto) -> Node:
    if onnx.external_data_helper.uses_external_data(proto):
        raise ModelError("its data is in another file, so give the model by its path")
    try:
        return constant(onnx.numpy_helper.to_array(proto))
    except (TypeError, ValueError, KeyError) as error:
        raise ModelError(f"its data is damaged: {error}") from error


def _attribute(proto: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(proto)
    if isinstance(value, onnx.TensorProto):
        return _tensor(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


class _Walker(Conversion):
    def __init__(self, opsets: dict[str, int]) -> None:
        super().__init__()
        self.opsets = opsets

    def graph(
        self, graph: onnx.GraphProto, values: Values, outputs: Sequence[str]
    ) -> list[Node | None]:
        for proto in graph.initializer:
            values[proto.name] = None
            with self.of(proto.name, "initializer"):
                values[proto.name] = _tensor(proto)
        for node in _needed(graph.node, outputs):
            name, results = node.name or node.output[0], list[Node | None]()
            typed = (x for x in map(values.get, node.input) if x is not None)
            types = ", ".join(dict.fromkeys(str(x.dtype) for x in typed))
            with self.of(name, f"{node.op_type} ({types})" if types else node.op_type):
                found = self._node(node, values, self.opsets)
                results = [x and self.synonyms.shortened(x) for x in found]
            values.update(dict.fromkeys(filter(None, node.output)))
            values.update((name, x) for name, x in zip(node.output, results) if name)
        if missing := [name for name in outputs if name not in values]:
            raise ModelError(f"Nothing in the graph computes its output {missing[0]!r}.")
        return [values[name] for name in outputs]

    def _node(
        self, node: onnx.NodeProto, values: Values, opsets: Mapping[str, int]
    ) -> list[Node | None]:
        domain = "" if node.domain == "ai.onnx" else node.domain
        op, opset = f"{domain}.{node.op_type}".lstrip("."), opsets.get(domain, 1)
        schema = None
        if op not in OPS and op != "If":
            if onnx.defs.has(node.op_type, opset, domain):
                schema = onnx.defs.get_schema(node.op_type, opset, domain)
            if not (schema and (schema.has_function or schema.has_context_dependent_function)):  # type: ignore[attr-defined]
                raise UnsupportedError(_ADVICE.get(op, "this op is unsupported"))
        if missing := [name for name in node.input if name and name not in values]:
            raise ModelError(f"nothing computes its input {missing[0]!r}")
        if any(values[name] is None for name in node.input if name):
            return []
        inputs = [values[name] if name else None for name in node.input]
        if schema:
            return self._function(node, schema, inputs, opsets)
        attributes = {proto.name: _attribute(proto) for proto in node.attribute}
        if op == "If":
            assert inputs[0] is not None
            branch = attributes["then_branch" if fixed(inputs[0])[0] else "else_branch"]
            return self.graph(branch, ChainMap({}, values), [y.name for y in branch.output])
        check_kinds(node.op_type, domain, inputs)
        used = max(number for number, name in enumerate(node.output, 1) if name)
        return _call(OPS[op], inputs, attributes, {"opset": opset, "outputs": used})

    def _function(
        self,
        node: onnx.NodeProto,
        schema: Any,
        inputs: list[Node | None],
        opsets: Mapping[str, int],
    ) -> list[Node | None]:
        """Expand an op that ONNX itself defines in terms of others."""
        opset = opsets.get(schema.domain, 1)
        if schema.has_context_dependent_function:
            version = max(v for v in schema.context_dependent_function_opset_versions if v <= opset)
            types = [_type_proto(x).SerializeToString() for x in inputs]
            data = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), types
            )
        else:
            data = schema.get_function_with_opset_version(opset)
        body = onnx.FunctionProto.FromString(data)
        if not body.node:
            raise UnsupportedError("this form of the op is unsupported")
        defaults = {name: each.default_value for name, each in schema.attributes.items()}
        given = {**defaults, **{attribute.name: attribute for attribute in node.attribute}}
        values: Values = {name: x for name, x in zip(body.input, inputs) if x is not None}
        wanted = [inner if outer else "" for inner, outer in zip(body.output, node.output)]
        opsets = {**opsets, **{entry.domain: entry.version for entry in body.opset_import}}
        for inner in _needed(body.node, wanted):
            inner.input[:] = ["" if x in body.input and x not in values else x for x in inner.input]
            for attribute in [each for each in inner.attribute if each.ref_attr_name]:
                inner.attribute.remove(attribute)
                if given[attribute.ref_attr_name].type:
                    inner.attribute.append(given[attribute.ref_attr_name])
                    inner.attribute[-1].name = attribute.name
            values.update(dict.fromkeys(inner.output))
            values.update(zip(inner.output, self._node(inner, values, opsets)))
        return [values.get(name) for name in wanted]


def _type_proto(x: Node | None) -> onnx.TypeProto:
    if x is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in x.shape]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(x.dtype), shape)


def _call(
    function: Callable[..., Any],
    inputs: list[Node | None],
    attributes: dict[str, Any],
    context: dict[str, int],
) -> list[Node | None]:
    signature = _signature(function)
    attributes |= {key: value for key, value in context.items() if key in signature.parameters}
    for x in inputs:
        if (
            x is not None
            and x.dtype.name not in TYPES
            and not (x.is_constant and x.dtype.isbuiltin == 1 and x.dtype.kind in "fu")
        ):
            raise UnsupportedError(f"type {x.dtype} is unsupported")
    try:
        signature.bind(*inputs, **attributes)
    except TypeError as error:
        raise UnsupportedError(f"this form of the op is unsupported: {error}") from None
    try:
        results = function(*inputs, **attributes)
    except ModelError:
        raise
    except INVALID as error:
        raise ModelError(f"its inputs or attributes are not valid ({error})") from error
    results = [results] if isinstance(results, Node) else list(results)
    if len(results) < context["outputs"]:
        raise UnsupportedError(f"only its first {len(results)} output(s) are supported")
    return results
