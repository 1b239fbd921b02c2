"""Finding the `--keep-fp32` that cures an overflow of fp16."""

import glob
from collections.abc import Sequence

from vulkite.cli.checker import Checker
from vulkite.cli.comparing import LARGEST_HALF, magnitude
from vulkite.cli.references import Arrays

# Partial sums can overflow where none of the model's own values do.
_LIMITS = LARGEST_HALF, LARGEST_HALF / 16


def cure(checker: Checker, feeds: Arrays, known: Sequence[str]) -> list[str]:
    """Globs with which a sample that failed now passes, or else just those `known` from others."""
    from vulkite import importers

    if checker.wishes["precision"] != "fp16":
        return [*known]
    request = importers.Request(shapes=checker.wishes["shapes"])
    graph = importers.import_model(checker.path, request).graph
    names = {node.name for node in graph.nodes() if node.inputs}  # An identity leaves none.
    peaks = [
        (layer.node, max(map(magnitude, [layer.result, *layer.operands])))
        for layer in checker.reference.layers(feeds, {}).values()
        if layer.node in names
    ]
    for limit in _LIMITS:
        if large := [_glob_of(name) for name, peak in peaks if peak > limit]:
            globs = [*dict.fromkeys([*checker.wishes["keep_fp32"], *known, *large])]
            trial = Checker(checker.path, checker.wishes | {"keep_fp32": globs}, checker.tolerance)
            trial.reference = checker.reference
            if trial.against_reference(feeds)[0].passed:
                return globs
    return [*known]


def _glob_of(name: str) -> str:
    """One that matches `name`, and has only what any terminal shows."""
    return "".join(c if c.isascii() and c.isprintable() else "?" for c in glob.escape(name))
