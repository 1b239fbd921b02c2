"""Timing what changes which steps there are, such as Winograd's tiles, in the whole model."""

import time
from collections import defaultdict
from collections.abc import Callable

from vulkite.planner.decisions import Decision
from vulkite.planner.pipeline import Planner
from vulkite.planner.winners import Winners
from vulkite.program import Program
from vulkite.runtime.device import Device
from vulkite.tuning import confirming
from vulkite.tuning.tuning_cache import TuningCache

Prepare = Callable[[Winners], Planner]


def decided(
    prepare: Prepare, planner: Planner, device: Device, remembered: TuningCache, deadline: float
) -> dict[str, str]:
    """A winner for each new decision that was timed. An empty one keeps the rules' choice."""
    untried = [each for each in planner.decisions if remembered.recall(each.key) is None]
    if not untried or time.monotonic() > deadline:
        return {}

    def planned(choices: dict[str, str]) -> Program:
        return prepare(lambda name: choices.get(name) or remembered.recall(name)).plan()

    default, best = planner.plan(), {each.key: ("", 0.0) for each in untried}
    for number in range(1, max(len(each.options) for each in untried)):
        if time.monotonic() > deadline:
            break
        choices = {x.key: x.options[number] for x in untried if number < len(x.options)}
        for name, gain in _gains(untried, planned(choices), default, device).items():
            if name in choices and gain > best[name][1]:
                best[name] = choices[name], gain
    winners = {name: winner for name, (winner, _) in best.items()}
    gains = any(winners.values()) and confirming.is_faster(planned(winners), default, device)
    return winners if gains else dict.fromkeys(winners, "")


def _gains(
    decisions: list[Decision], program: Program, other: Program, device: Device
) -> dict[str, float]:
    """For each decision, how many seconds less `program` spends on its nodes."""
    gains = defaultdict[str, float](float)
    for step, seconds in confirming.gains_by_step(program, other, device):
        for name in {each.key for each in decisions if not set(each.nodes).isdisjoint(step.nodes)}:
            gains[name] += seconds
    return gains
