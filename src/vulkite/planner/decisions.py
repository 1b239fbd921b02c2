"""Choices that change which steps there are, and so can only be timed in a whole model."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from vulkite.planner.winners import Winners


class Decision(NamedTuple):
    key: str
    options: tuple[str, ...]  # The rules' own comes first.
    nodes: tuple[str, ...]  # Those whose steps it changes.


@dataclass(frozen=True, eq=False)
class Decisions:
    """Lets tuning overrule the rules, and keeps what there was to decide."""

    winners: Winners
    made: list[Decision] = field(default_factory=list)

    def decide(self, about: object, options: Sequence[str], nodes: Sequence[str]) -> str:
        """`about` has the same `repr` for all layers that should be decided alike."""
        key = hashlib.sha256(repr(about).encode()).hexdigest()
        if len(options) > 1:
            self.made.append(Decision(key, tuple(options), tuple(nodes)))
            if (winner := self.winners(key)) and winner in options:
                return winner
        return options[0]
