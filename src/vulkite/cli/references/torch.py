"""PyTorch as the reference."""

import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from vulkite.cli.rankings import Ranking
from vulkite.cli.references.interface import Answer, Arrays, Layer
from vulkite.errors import InputError
from vulkite.importers.torch import archive, decomposed
from vulkite.importers.torch.converter import module_paths

_aten = torch.ops.aten
_SEARCHES = _aten.argmax.default, _aten.argmin.default  # These give indices alone.
_PAIRS = _aten.topk.default, _aten.sort.default, _aten.sort.stable, _aten.max.dim, _aten.min.dim
_SMALLEST_FIRST = _aten.argmin.default, _aten.min.dim


class Torch:
    def __init__(self, path: Path) -> None:
        self.program = decomposed(archive.read(path))
        results = self.program.graph.output_node().args[0]
        self.output_names = [x.name for x in results if isinstance(x, torch.fx.Node)]

    def answer(self, feeds: Arrays, chosen: Arrays) -> Answer:
        rankings = {}

        def note(node: torch.fx.Node, value: Any, values: dict[torch.fx.Node, Any]) -> None:
            if ranker := _ranker(node):
                call = ranker.normalized_arguments(
                    self.program.graph_module, normalize_to_only_use_kwargs=True
                )
                assert call is not None
                given, scores = call.kwargs, values[ranker.all_input_nodes[0]].numpy(force=True)
                largest = given.get("descending", ranker.target not in _SMALLEST_FIRST)
                rankings[node.name] = Ranking.along(
                    scores.reshape(-1) if given["dim"] is None else scores,
                    value.numpy(force=True),
                    given["dim"] or 0,
                    largest=given.get("largest", largest),
                    ordered=given.get("sorted", True),
                )

        results = self._run(feeds, chosen, note)
        return Answer([y.numpy(force=True) for y in results if torch.is_tensor(y)], rankings)

    def layers(self, feeds: Arrays, chosen: Arrays) -> dict[str, Layer]:
        found, floats = {}, {}

        def note(node: torch.fx.Node, value: Any, values: object) -> None:
            if not (torch.is_tensor(value) and value.is_floating_point()):
                return
            floats[node] = value.numpy(force=True)
            if node.op == "call_function":
                name = [node.name, *module_paths(node)][-1]
                operands = [floats[x] for x in node.all_input_nodes if x in floats]
                found[node.name] = Layer(name, str(node.target), floats[node], operands)

        self._run(feeds, chosen, note)
        return found

    def _run(self, feeds: Arrays, chosen: Arrays, note: Callable[..., None]) -> Any:
        weights = {**self.program.state_dict, **self.program.constants}
        scores: dict[torch.fx.Node, Any] = {}  # The interpreter drops a value after its last use.

        class Recorder(torch.fx.Interpreter):
            def run_node(self, node: torch.fx.Node) -> Any:
                value = super().run_node(node)
                if any(user.target in _SEARCHES + _PAIRS for user in node.users):
                    scores[node] = value
                note(node, value, scores)
                return torch.tensor(chosen[node.name]) if node.name in chosen else value

        placeholders = self.program.graph.find_nodes(op="placeholder")
        args = [
            _laid_out_as(node.meta["val"], feeds[spec.arg.name])
            if spec.arg.name in feeds
            else weights.get(str(spec.target), getattr(spec.arg, "value", None))
            for spec, node in zip(self.program.graph_signature.input_specs, placeholders)
        ]
        try:
            with torch.no_grad():
                return Recorder(self.program.graph_module).run(*args, enable_io_processing=False)
        except (IndexError, RuntimeError) as error:
            raise InputError(f"PyTorch cannot run it: {error}") from error


def _laid_out_as(example: torch.Tensor, array: Any) -> torch.Tensor:
    """The program's views hold only for the order of axes that it was exported with."""
    x = torch.tensor(array)
    return torch.empty_permuted(x.shape, example.dim_order(), dtype=x.dtype).copy_(x)


def _ranker(node: torch.fx.Node) -> torch.fx.Node | None:
    """The op whose indices `node` is, if it ranks."""
    if node.target is operator.getitem and node.args[1] == 1:
        [source] = node.all_input_nodes
        return source if source.target in _PAIRS else None
    return node if node.target in _SEARCHES else None
