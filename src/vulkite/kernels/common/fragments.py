"""Relabelling a fragment's positions so that each lane's elements are neighbours in memory.

A product does not depend on the order of K, and the order of its columns is that of the weights.
"""

import itertools
from functools import cache
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from vulkite.hardware import FragmentLayout
from vulkite.kernels.access.tensors import VECTOR
from vulkite.sizes import Size

_Item = TypeVar("_Item")


class RelabelledLayout:
    """A bundle of `count` fragments side by side, each with lines of this `length`.

    A lane holds a `run` of each of its `lines`, which are counted from its `corner`.
    """

    def __init__(self, layout: FragmentLayout, length: int, lanes: int, wanted_run: int) -> None:
        positions = np.reshape(layout.positions(), (lanes, -1))
        self.line_of, self.place_of = np.divmod(positions, length)  # By lane and element.
        lines, line_ranks = np.unique(self.line_of[0], return_inverse=True)
        places, place_ranks = np.unique(self.place_of[0], return_inverse=True)
        self.count = min(max(wanted_run // len(places), 1), VECTOR)
        self.lines = lines.tolist()
        self.run = self.count * len(places)
        self._starts = self.run * np.unique(self.place_of[:, 0], return_inverse=True)[1]
        self.sharers = length // len(places)  # Lanes that hold a run of the same line.
        # For each fragment, where each place along a line really lies.
        self.order = np.empty((self.count, length), int)
        self._sources = []
        for number, order in enumerate(self.order):
            in_run = number * len(places) + place_ranks
            order[self.place_of] = self._starts[:, None] + in_run
            self._sources.append((line_ranks * self.run + in_run).tolist())

    def corner(self, lane: Size) -> tuple[Size, Size]:
        """A lane's first line, and the start of its runs."""
        return looked_up(self.line_of[:, 0], lane), looked_up(self._starts, lane)

    def elements(self, runs: list[list[_Item]]) -> list[list[_Item]]:
        """From a lane's runs to its elements of each fragment."""
        items = list(itertools.chain(*runs))
        return [[items[at] for at in sources] for sources in self._sources]

    def runs(self, fragments: list[list[_Item]]) -> list[list[_Item]]:
        """From a lane's elements of each fragment to its runs."""
        items = dict(zip(itertools.chain(*self._sources), itertools.chain(*fragments)))
        starts = range(0, len(items), self.run)
        return [[items[start + at] for at in range(self.run)] for start in starts]


relabelled = cache(RelabelledLayout)


def parts(items: list[_Item], count: int) -> list[list[_Item]]:
    length = len(items) // count
    return [items[i * length : (i + 1) * length] for i in range(count)]


def looked_up(table: NDArray[np.int64], lane: Size) -> Size:
    """Each bit of `lane` adds its own amount. Neighbouring bits that double are taken together."""
    total: Size = 0
    bits = range(len(table).bit_length() - 1)
    for _, group in itertools.groupby(bits, lambda bit: table[1 << bit] / (1 << bit)):
        first, *others = group
        total += lane // (1 << first) % (2 << len(others)) * int(table[1 << first])
    return total
