"""How tuning overrules the rules' choice for a step."""

import hashlib
from collections.abc import Callable

from vulkite.program import Step

# From the `key` of a step that the rules chose to a better choice: `repr` of a config, or `APART`.
Winners = Callable[[str], str | None]
OTHER_READS = ", with the other reads"  # After a config: see `Draft.trace`.
APART = "apart"  # Run a pair's kernels as steps of their own.


def key(step: Step) -> str:
    """The same for the same kernel, shapes, fused ops and compiler."""
    return hashlib.sha256(step.spirv + repr((step.groups, step.parameters)).encode()).hexdigest()
