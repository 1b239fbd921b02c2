"""Splitting a captured graph: Python's numbers stay on the host, and tensors go to the GPU."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from vulkite.adapters.dynamo.encoder import encoder_layer
from vulkite.adapters.dynamo.layers import path_of

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
# These give the same result for a number as for a tensor that holds it.
_TAKE_TENSORS = {
    *("add", "sub", "mul", "div", "truediv", "iadd", "isub", "imul", "itruediv"),
    *("lt", "le", "gt", "ge", "eq", "ne"),
    *("clamp", "clamp_min", "clamp_max", "clip", "fill", "lerp", "masked_fill", "where"),
}
# For what `torch.export` cannot follow or take apart.
_STAND_INS = {"_get_data_attr": torch.detach, "_transformer_encoder_layer_fwd": encoder_layer}


def split(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    compiled: Callable[[fx.GraphModule, list[Any]], Callable[..., Any]],
) -> Callable[..., Any]:
    """A function that does what `module` does, through `compiled(tensor_part, weights)`.

    `weights` has an entry for each input of that part: the tensor if it is a weight, or else None.
    """
    graph = module.graph
    _pass_weights_to_layers(module)
    for node in graph.nodes:
        if _name(node) in _STAND_INS:
            node.target = _STAND_INS[_name(node)]
        elif _name(node) == "tag_activation_checkpoint":
            node.target, node.kwargs = operator.call, {}
    weights = {
        node: x
        for node, x in zip(graph.find_nodes(op="placeholder"), example_inputs)
        if _is_weight(x) and not free_symbols(_example(node))
    }
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(x := operator.attrgetter(node.target)(module), torch.Tensor):
            weights[node] = x
    on_host = {*graph.find_nodes(op="placeholder"), *weights}
    for node in graph.nodes:
        if _is_host_arithmetic(node) and on_host.issuperset(node.all_input_nodes):
            on_host.add(node)
    on_host |= _pass_numbers_as_tensors(graph, on_host)

    results: Any = graph.output_node().args[0]
    work = [node for node in graph.nodes if node not in on_host and node.op != "output"]
    read = {x for node in work for x in node.all_input_nodes}
    inputs = [node for node in graph.nodes if node in on_host and node in read]
    outputs = [node for node in work if node in results]

    inner = fx.Graph()
    copies = {node: inner.placeholder(f"input_{number}") for number, node in enumerate(inputs)}
    for node in work:
        copies[node] = inner.node_copy(node, copies.__getitem__)
    inner.output(tuple(copies[node] for node in outputs))
    run = compiled(_module(module, inner), [weights.get(node) for node in inputs])

    outer = fx.Graph()
    copies = {}
    for node in graph.nodes:
        if node in on_host:
            copies[node] = outer.node_copy(node, copies.__getitem__)
    call = outer.call_function(run, tuple(copies[node] for node in inputs))
    for number, node in enumerate(outputs):
        copies[node] = outer.call_function(operator.getitem, (call, number))
    outer.output(fx.map_arg(results, copies.__getitem__))
    return _module(module, outer).forward


def _module(module: fx.GraphModule, graph: fx.Graph) -> fx.GraphModule:
    for node in graph.nodes:  # The rest has weak references, which would make `swap_tensors` fail.
        node.meta = {"path": path_of(node)}
    return fx.GraphModule(module, graph)


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def _is_weight(x: Any) -> bool:
    """Dynamo passes a module's tensors as inputs, and marks them as static."""
    return isinstance(x, torch.nn.Parameter) or hasattr(x, "_dynamo_static_input_type")


def _pass_weights_to_layers(module: fx.GraphModule) -> None:
    """A layer that Dynamo leaves whole would otherwise hide its weights."""
    graph = module.graph
    for node in graph.find_nodes(op="call_module"):
        layer = module.get_submodule(node.target)
        with graph.inserting_before(node):
            weights = {
                name: graph.get_attr(f"{node.target}.{name}")
                for name, _ in (*layer.named_parameters(), *layer.named_buffers())
            }
            arguments = graph.get_attr(node.target), weights, node.args, node.kwargs
            node.replace_all_uses_with(graph.call_function(_call_layer, arguments))
        graph.erase_node(node)


def _call_layer(layer: torch.nn.Module, weights: Any, args: Any, kwargs: Any) -> Any:
    """`functional_call` writes to its dict, and a graph's are immutable."""
    return torch.func.functional_call(layer, dict(weights), args, kwargs)


def _is_host_arithmetic(node: fx.Node) -> bool:
    """Dynamo wraps a float in a tensor on its way into a graph, and again on its way out."""
    if node.target is torch.scalar_tensor:
        return all(user.op == "output" for user in node.users)
    return isinstance(_example(node), _NUMBERS) and all(
        isinstance(_example(x), _NUMBERS) or _wraps_a_number(x) for x in node.all_input_nodes
    )


def _wraps_a_number(node: fx.Node) -> bool:
    return "grapharg" in node.meta and bool(node.meta["grapharg"].pass_arg_as_tensor)


def _pass_numbers_as_tensors(graph: fx.Graph, on_host: set[fx.Node]) -> set[fx.Node]:
    """Where an op allows it, so that a new value needs no new program. Returns the new nodes."""
    inputs = map(_example, graph.find_nodes(op="placeholder"))
    sizes = free_symbols([x for x in inputs if isinstance(x, torch.Tensor)])
    varying = {
        node
        for node in on_host
        if isinstance(_example(node), torch.SymInt | torch.SymFloat)
        and not free_symbols(_example(node)) <= sizes  # Those are fixed for a program anyway.
    }
    tensors = set()
    for node in list(graph.nodes):
        numbers = [x for x in node.all_input_nodes if x in varying]
        if numbers and (dtype := _type_as_tensor(node, numbers)):
            for number in numbers:
                with graph.inserting_before(node):
                    tensor = graph.call_function(torch.tensor, (number,), {"dtype": dtype})
                node.replace_input_with(number, tensor)
                tensors.add(tensor)
    return tensors


def _type_as_tensor(node: fx.Node, numbers: list[fx.Node]) -> torch.dtype | None:
    """The type that `node` computes in, if tensors of that type can stand for `numbers`."""
    name = _name(node).removesuffix("_")
    home = getattr(node.target, "__module__", "torch")
    examples = map(_example, node.all_input_nodes)
    types = [x.dtype for x in examples if isinstance(x, torch.Tensor)]
    if name not in _TAKE_TENSORS or home not in ("torch", "_operator") or not types:
        return None
    if node.kwargs.keys() - {"min", "max", "weight", "value"}:
        return None
    operands = [x for x in (*node.args, *node.kwargs.values()) if x is not None]
    if name in ("clamp", "clip") and any(x not in numbers for x in operands[1:]):
        return None  # Its bounds are both numbers or both tensors.
    operand = torch.empty(1, dtype=next((x for x in types if x != torch.bool), torch.bool))
    is_float = any(isinstance(_example(x), torch.SymFloat) for x in numbers)
    dtype = torch.result_type(operand, 1.0 if is_float else 1)
    # A narrower type would round the number, where torch does not.
    return dtype if dtype in (torch.float32, torch.int64) else None
