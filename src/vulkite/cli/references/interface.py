"""What `verify` asks of a framework."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from vulkite.cli.rankings import Ranking

Arrays = Mapping[str, NDArray[Any]]


class Answer(NamedTuple):
    outputs: list[NDArray[Any]]
    rankings: dict[str, Ranking]  # By the name of their indices.


class Layer(NamedTuple):
    node: str  # As `step.nodes` shows it.
    op: str
    result: NDArray[Any]
    operands: list[NDArray[Any]]  # With its weights.


class Reference(Protocol):
    """Values go by the names that `outputs=` takes. `chosen` replaces the indices of rankings."""

    output_names: list[str]

    def answer(self, feeds: Arrays, chosen: Arrays) -> Answer: ...

    def layers(self, feeds: Arrays, chosen: Arrays) -> dict[str, Layer]:
        """Those with a float result, in order."""
