"""A graph's program for one set of sizes, numbers and weights."""

import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from vulkite.adapters.dynamo.effects import Effects
from vulkite.adapters.dynamo.overlaps import DECOMPOSITIONS, Overlap
from vulkite.api.model import Model


class Variant:
    """The inputs at the `constants` positions are compiled in, unless a write can reach them."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        constants: Collection[int],
        effects: Effects,
        overlaps: Sequence[Overlap],
        compile: Callable[..., Model],
    ) -> None:
        self._effects, self._overlaps = effects, overlaps
        joined = {position for overlap in overlaps for position, _ in overlap.members}
        held = {at: args[at] for at in constants if at not in joined}
        self._passed = [at for at in range(len(args)) if at not in held and at not in joined]
        self._model = None
        if effects.written or any(allocation.parts for allocation in effects.allocations):
            with torch.inference_mode(False), torch.no_grad():
                module = _Functional(function, len(args), held, self._passed, overlaps, effects)
                examples = tuple(map(_blank, self._inputs(args)))
                if overlaps:
                    exported = torch.export.export(module, examples)
                    self._model = compile(exported.run_decompositions(dict(DECOMPOSITIONS)))
                else:
                    self._model = compile(module, examples)
            # Not before, since another thread may still be in a call when this is outdated.
            weakref.finalize(self, self._model.close)

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        values = self._model.run(*self._inputs(args)) if self._model else []
        return self._effects.apply(args, values)

    def _inputs(self, args: Sequence[Any]) -> list[torch.Tensor]:
        return [args[at] for at in self._passed] + [each.joined(args) for each in self._overlaps]


class _Functional(torch.nn.Module):
    """The graph, working on copies of the inputs that it changes, and returning those too."""

    def __init__(
        self,
        function: Callable[..., Any],
        count: int,
        held: dict[int, Any],
        passed: list[int],
        overlaps: Sequence[Overlap],
        effects: Effects,
    ) -> None:
        super().__init__()
        self.function, self.count, self.passed = function, count, passed
        self.overlaps, self.effects = overlaps, effects
        for position, x in held.items():
            if isinstance(x, torch.Tensor):  # A copy, so that no program holds the user's memory.
                self.register_buffer(f"held_{position}", x.detach().clone())
            else:
                setattr(self, f"held_{position}", x)

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        args = [getattr(self, f"held_{position}", None) for position in range(self.count)]
        for position, x in zip(self.passed, inputs):
            args[position] = _blank(x).copy_(x) if position in self.effects.written else x
        for overlap, flat in zip(self.overlaps, inputs[len(self.passed) :]):
            flat = flat.clone()
            for position, layout in overlap.members:
                args[position] = flat.as_strided(*layout)
        return self.effects.values(self.function, args)


def _blank(x: torch.Tensor) -> torch.Tensor:
    """With the same strides, which decide whether a reshape is a view or a copy."""
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
