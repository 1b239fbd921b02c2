"""A graph as text, with one line for each node."""

from dataclasses import fields

from vulkite.graph.node import Graph, Node

_MOST_SHOWN = 4  # Of a constant's values.


def listing(graph: Graph) -> str:
    nodes = dict.fromkeys([*graph.inputs, *graph.nodes()])
    labels = {node: f"%{number}" for number, node in enumerate(nodes)}
    lines = []
    for node, label in labels.items():
        arguments = ", ".join([*(labels[x] for x in node.inputs), *_attributes(node)])
        result = f"{node.dtype}{list(node.shape)}"
        lines.append(f"{label}: {result} = {node.op.name()}({arguments})  # {node.name!r}")
    lines += [f"output {name!r} = {labels[node]}" for name, node in graph.outputs]
    return "".join(f"{line}\n" for line in lines)


def _attributes(node: Node) -> list[str]:
    if node.is_constant:
        return [str(node.data.tolist()) if node.data.size <= _MOST_SHOWN else "..."]
    return [f"{field.name}={getattr(node.op, field.name)!r}" for field in fields(node.op)]
