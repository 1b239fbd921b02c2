"""One copy of the weights that several steps have packed alike."""

from dataclasses import replace

import numpy as np

from vulkite.program import Block, Step


class SharedWeights:
    def __init__(self) -> None:
        self._by_name: dict[str, list[Block]] = {}

    def __call__(self, step: Step) -> Step:
        return replace(step, bindings=tuple(map(self._first_like, step.bindings)))

    def _first_like(self, block: Block) -> Block:
        if block.data is None:
            return block
        known = self._by_name.setdefault(block.name, [])
        for other in known:
            if other.data is not None and np.array_equal(other.data, block.data):
                return other
        known.append(block)
        return block
