"""Judging a model's results for one sample, and finding out why they are wrong."""

from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vulkite.api.compiler import compile
from vulkite.api.model import Model
from vulkite.cli.comparing import LARGEST_HALF, magnitude, relative_error
from vulkite.cli.references import Answer, Arrays, Reference, reference_for
from vulkite.errors import UsageError

# Relative L2 error, by the narrowest type in the model. Whole networks come well within these.
_TOLERANCES = {"int8": 0.3, "fp16": 5e-2, "fp32": 1e-3}


class Verdict(NamedTuple):
    passed: bool
    errors: dict[str, float]
    wrong_indices: dict[str, int]  # How many, in each output that has any.
    near_ties: bool = False  # Whether the errors are those that remain once ties are allowed for.


class Checker:
    """`wishes` are keywords for `compile`."""

    def __init__(self, path: Path, wishes: dict[str, Any], tolerance: float | None) -> None:
        self.path, self.wishes, self.model = path, wishes, compile(path, **wishes)
        types = {"fp32", *(step.dtype for step in self.model.steps if step.op != "elementwise")}
        usual = next(usual for dtype, usual in _TOLERANCES.items() if dtype in types)
        self.tolerance = usual if tolerance is None else tolerance
        self._with_outputs = cache(self._compile_with_outputs)

    @cached_property
    def reference(self) -> Reference:
        return reference_for(self.path)

    def against_recording(self, feeds: Arrays, answer: Answer) -> Verdict:
        results = self.model.run(**feeds)
        verdict = self._judge(results, answer)
        for ranking in () if verdict.passed else reversed(answer.rankings.values()):
            results = ranking.realigned(results, answer.outputs, self.tolerance)
            if (realigned := self._judge(results, answer)).passed:
                return realigned._replace(near_ties=True)
        return verdict

    def against_reference(self, feeds: Arrays) -> tuple[Verdict, Answer]:
        """Where the model broke near ties its own way, the reference runs again, following it."""
        results, answer = self.model.run(**feeds), self.reference.answer(feeds, {})
        verdict = self._judge(results, answer)
        if not verdict.passed and answer.rankings:
            chosen = self._choices(feeds, [*answer.rankings])
            following = self.reference.answer(feeds, chosen)
            rankings = following.rankings.items()
            if all(ranking.allows(chosen[name], self.tolerance) for name, ranking in rankings):
                differ = not all(ranking.is_output(chosen[name]) for name, ranking in rankings)
                verdict = self._judge(results, following)._replace(near_ties=differ)
        return verdict, answer

    def first_divergence(self, feeds: Arrays, answer: Answer) -> str:
        names = [*self.reference.layers(feeds, {}), *answer.rankings]
        ours = dict(zip(names, self._with_outputs(*names).run(**feeds)))
        chosen = {name: ours[name] for name in answer.rankings}
        for name, (node, op, expected, _) in self.reference.layers(feeds, chosen).items():
            if (error := relative_error(ours[name], expected)) > self.tolerance:
                largest = magnitude(expected)
                beyond = largest > LARGEST_HALF
                cause = f" Its values reach {largest:.3g}, beyond fp16." if beyond else ""
                return f"The first layer to diverge is {node} ({op}), by {error:.1e}.{cause}"
        for name, ranking in self.reference.answer(feeds, chosen).rankings.items():
            if not ranking.allows(chosen[name], self.tolerance):
                return f"The indices in {name} differ by more than near ties explain."
        return "No single layer diverges when each is stored, so the cause is in a fused step."

    def _choices(self, feeds: Arrays, names: list[str]) -> Arrays:
        """The model keeps its own outputs too, so that it is planned as it was."""
        wanted = [*dict.fromkeys([*self.reference.output_names, *names])]
        values = dict(zip(wanted, self._with_outputs(*wanted).run(**feeds)))
        return {name: values[name] for name in names}

    def _compile_with_outputs(self, *names: str) -> Model:
        return compile(self.path, outputs=names, **self.wishes)

    def _judge(self, results: Sequence[NDArray[Any]], answer: Answer) -> Verdict:
        if len(answer.outputs) != len(results):
            raise UsageError(
                f"The model has {len(results)} outputs, "
                f"but the reference has {len(answer.outputs)}."
            )
        errors, wrong, rankings = {}, {}, answer.rankings.values()
        for port, ours, theirs in zip(self.model.outputs, results, answer.outputs):
            errors[port.name] = relative_error(ours, theirs)
            # An index that is nearly right is wrong.
            indices = any(theirs.dtype == np.int64 or each.is_output(theirs) for each in rankings)
            if indices and ours.shape == theirs.shape and (count := np.sum(ours != theirs)):
                wrong[port.name] = int(count)
        within = all(error <= self.tolerance for error in errors.values())
        return Verdict(within and not wrong, errors, wrong)
