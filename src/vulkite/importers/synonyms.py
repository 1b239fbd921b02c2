"""Replacing a size with a shorter expression that is equal to it.

The pieces of a roll add up to the axis that they came from, but the algebra cannot show that. Left
alone, such a size would double in length with each layer.
"""

from dataclasses import replace
from functools import cache
from random import Random

from vulkite import sizes
from vulkite.graph.node import Node, require
from vulkite.sizes import Size

_ROUND = 2**10 * 3**2 * 5 * 7 * 11 * 13  # A multiple of any usual window.


@cache
def _samples(dimension: str) -> list[int]:
    """Values from tiny to huge, some the same for every dimension."""
    own = Random(dimension)
    spread = [own.randint(1, 2**bits) for bits in range(1, 29) for _ in range(2)]
    return [*range(1, 9), _ROUND, _ROUND * own.randint(2, 40), *spread]


class Synonyms:
    """Sizes that agree on every sample are taken to be equal, and each call checks that."""

    def __init__(self) -> None:
        self._by_values: dict[tuple[int, ...], Size] = {}
        self._values: dict[Size, tuple[int, ...]] = {}

    def shortened(self, node: Node) -> Node:
        shape = tuple(
            size if isinstance(size, int) else self._shortest(size) for size in node.shape
        )
        return node if shape == node.shape else replace(node, shape=shape)

    def _shortest(self, size: Size) -> Size:
        if size not in self._values:
            names = sizes.typical_values([(size,)])
            points = (dict(zip(names, values)) for values in zip(*map(_samples, names)))
            self._values[size] = tuple(sizes.evaluate(size, point) for point in points)
        known = self._by_values.setdefault(self._values[size], size)
        if len(str(size)) <= len(str(known)):
            return size
        require(size, "==", known, f"{size} is not {known}")
        return known
