"""Chaining blocks into a function. Each is tried on real values, and dropped if torch objects."""

from typing import NamedTuple

import torch

from tests.random_graphs import values
from tests.random_graphs.pytorch.draws import Draws

OBJECTIONS = RuntimeError, IndexError, ValueError, ZeroDivisionError


class Step(NamedTuple):
    draws: Draws
    first: int
    second: int


class Chain(torch.nn.Module):
    """Values are numbered: the two float inputs, and then each step's result."""

    def __init__(self, steps, wanted, constants):
        super().__init__()
        needed = set(wanted)
        for at, step in reversed(steps.items()):
            needed |= {step.first, step.second} if at in needed else set()
        self.steps = {at: step for at, step in steps.items() if at in needed}
        self.wanted, self.constants = wanted, constants

    @property
    def draws(self):
        return [step.draws for step in self.steps.values()]

    def forward(self, a, b, picks):
        computed, taps = {0: a, 1: b}, []
        for at, (draws, first, second) in self.steps.items():
            computed[at], *middles = draws.run(computed[first], computed[second], picks)
            taps += middles
        # A lookup's result is an output, since an error in one that nothing reads need not show.
        checked = [at for at, step in self.steps.items() if step.draws.may_stray]
        results = [computed[at] for at in (*self.wanted, *checked)]
        return (*results, *taps, a + b, picks + 1, *(x.to(a) * 2 for x in self.constants))


def random_chain(rng, menus, trials):
    """A block from each of `menus`, which works on each set of inputs in `trials`."""
    trials = [[torch.from_numpy(x) for x in inputs] for inputs in trials]
    usable = {at: [inputs[at] for inputs in trials] for at in (0, 1)}
    steps, ends = {}, []
    for at, menu in enumerate(menus, 2):
        block = rng.choice(menu)
        for attempt in range(12):
            block = block if attempt % 6 else rng.choice(menu)
            latest = max(usable) if len(usable) > 2 else 0
            first = latest if rng.random() < 0.7 else rng.choice([*usable])
            step = Step(Draws(rng, block), first, rng.choice([*usable]))
            operands = zip(usable[first], usable[step.second], (inputs[2] for inputs in trials))
            try:
                results = [step.draws.run(*each)[0] for each in operands]
            except OBJECTIONS:
                continue
            small = all(y.numel() < values.LARGEST and y.ndim <= 6 for y in results)
            if small and (results[0].numel() or rng.random() < 0.2):
                steps[at] = step
                if all(map(values.is_ordinary, results)):
                    usable[at] = results
                else:
                    ends.append(at)
                break
    read = {step.first for step in steps.values()}
    ends += [at for at in usable if at == max(usable) or (at > 1 and at not in read)][-2:]
    ends += [rng.choice([*usable]) for _ in range(rng.choice([0, 0, 0, 1]))]
    constants = [torch.randn(rng.choice([(), (3,), (0, 2)]))][: rng.random() < 0.2]
    return Chain(steps, ends, constants).eval()
