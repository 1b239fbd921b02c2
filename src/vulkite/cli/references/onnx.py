"""ONNX Runtime as the reference."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from vulkite.cli.rankings import Ranking
from vulkite.cli.references.interface import Answer, Arrays, Layer
from vulkite.cli.references.session import onnxruntime_session
from vulkite.errors import InputError
from vulkite.importers.onnx import read
from vulkite.importers.onnx.functions import inlined

_INDEX_OUTPUT = {"TopK": 1, "ArgMax": 0, "ArgMin": 0}


class OnnxRuntime:
    def __init__(self, path: Path) -> None:
        self.path, self.model = path, inlined(read(path)[0])
        graph = self.model.graph
        self.output_names = [value.name for value in graph.output]
        used = {*self.output_names, *(name for node in graph.node for name in node.input)} - {""}
        self.rankers = {
            name: node
            for node in graph.node
            for number, name in enumerate(node.output)
            if number == _INDEX_OUTPUT.get(node.op_type) and name in used
        }
        self._session = cache(self._open)

    def answer(self, feeds: Arrays, chosen: Arrays) -> Answer:
        own = {name: _own(name) if name in chosen else name for name in self.rankers}
        scores = (node.input[0] for node in self.rankers.values())
        values = self._run([*self.output_names, *scores, *own.values()], feeds, chosen)
        rankings = {}
        for name, node in self.rankers.items():
            given = {attribute.name: attribute.i for attribute in node.attribute}
            rankings[name] = Ranking.along(
                values[node.input[0]],
                values[own[name]],
                given.get("axis", -1 if node.op_type == "TopK" else 0),
                largest=bool(given.get("largest", node.op_type != "ArgMin")),
                ordered=bool(given.get("sorted", 1)),
            )
        return Answer([values[name] for name in self.output_names], rankings)

    def layers(self, feeds: Arrays, chosen: Arrays) -> dict[str, Layer]:
        computed, nodes = set(feeds), {}
        for node in self.model.graph.node:
            if computed.intersection(node.input):
                computed.update(node.output)
                nodes[node.output[0]] = node
        operands = (name for node in nodes.values() for name in node.input if name)
        floats = {
            name: value
            for name, value in self._run([*nodes, *operands], feeds, chosen).items()
            if isinstance(value, np.ndarray) and value.dtype.kind == "f"
        }
        return {
            name: Layer(
                node.name or name,
                node.op_type,
                floats[name],
                [floats[x] for x in node.input if x in floats],
            )
            for name, node in nodes.items()
            if name in floats
        }

    def _run(self, wanted: Iterable[str], feeds: Arrays, chosen: Arrays) -> dict[str, Any]:
        names = tuple(dict.fromkeys(wanted))
        session = self._session(names, tuple(chosen))
        try:
            return dict(zip(names, session.run(names, {**feeds, **chosen})))
        except Exception as error:  # Its errors have no common base.
            raise InputError(f"ONNX Runtime cannot run it: {error}") from error

    def _open(self, outputs: tuple[str, ...], chosen: tuple[str, ...]) -> Any:
        """A session with these outputs, in which the `chosen` indices are inputs."""
        if [*outputs] == self.output_names and not chosen:
            return onnxruntime_session(self.path)  # Only a file can be over 2 GiB.
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        for node in model.graph.node:
            node.output[:] = [_own(name) if name in chosen else name for name in node.output]
        model.graph.input.extend(
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.INT64, None)
            for name in chosen
        )
        del model.graph.output[:]
        model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs))
        return onnxruntime_session(model.SerializeToString())


def _own(indices: str) -> str:
    return f"{indices}, before it is replaced"
