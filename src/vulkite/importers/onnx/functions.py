"""Inlining the functions that a model defines, unless that would never end."""

from collections.abc import Iterable

import onnx
import onnx.inliner

from vulkite.errors import ModelError

_DEEPEST, _MOST_NODES = 32, 1_000_000


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    bodies = {(f.domain, f.name, f.overload): f.node for f in model.functions}
    counts: dict[tuple[str, str, str], int] = {}

    def count(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        if depth > _DEEPEST:
            raise ModelError(f"The model's functions and branches nest more than {_DEEPEST} deep.")
        total = 0
        for node in nodes:
            if (
                name := (node.domain, node.op_type, node.overload)
            ) in bodies and name not in counts:
                counts[name] = count(bodies[name], depth + 1)
            branches = (each.g.node for each in node.attribute if each.HasField("g"))
            total += counts.get(name, 1) + sum(count(branch, depth + 1) for branch in branches)
        return total

    if (total := count(model.graph.node, 0)) > _MOST_NODES:
        raise ModelError(f"The model comes to {total:,} nodes, and the limit is {_MOST_NODES:,}.")
    return onnx.inliner.inline_local_functions(model) if bodies else model
