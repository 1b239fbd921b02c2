"""Checking winners in the whole model. Timed alone, a step finds everything in the cache."""

import time
from collections import defaultdict

import numpy as np

from vulkite.api.model import Model, Timing
from vulkite.planner.pipeline import Planner
from vulkite.planner.winners import key
from vulkite.program import Block, Program, Step
from vulkite.program.signature import made_up_inputs
from vulkite.runtime.device import Device
from vulkite.tuning.tuning_cache import TuningCache

_SECONDS = 0.5


def confirmed(
    winners: dict[str, str], planner: Planner, device: Device, remembered: TuningCache
) -> dict[str, str]:
    """Those that gain in place, if the model does too. An empty entry keeps the rules' choice."""

    def planned(choices: dict[str, str]) -> Program:
        return planner.plan(lambda name: choices.get(name) or remembered.recall(name))

    nothing = dict.fromkeys(winners, "")
    if winners == nothing:
        return nothing
    default, totals = planned({}), defaultdict[str, float](float)
    gains = gains_by_block(planned(winners), default, device)
    for group in (group for group in planner.groups if key(planner.by_rules(group)) in winners):
        gain = sum(gains[planner.blocks[part.root]] for part in group.parts)
        for each in {group, *group.parts}:
            totals[key(planner.by_rules(each))] += gain
    kept = nothing | {name: winner for name, winner in winners.items() if totals[name] > 0}
    return kept if kept != nothing and is_faster(planned(kept), default, device) else nothing


def gains_by_block(program: Program, other: Program, device: Device) -> dict[Block, float]:
    """How many seconds less it spends on writing each block."""
    gains = defaultdict[Block, float](float)
    for step, seconds in gains_by_step(program, other, device):
        gains[step.writes] += seconds
    return gains


def gains_by_step(program: Program, other: Program, device: Device) -> list[tuple[Step, float]]:
    """Each step of `other` with its seconds, and each of `program` with the negative of its own."""
    ours, theirs = _timings(program, other, device)
    spent = ((step, -seconds) for step, seconds in zip(program.steps, ours.steps))
    return [*spent, *zip(other.steps, theirs.steps)]


def is_faster(program: Program, other: Program, device: Device) -> bool:
    ours, theirs = _timings(program, other, device)
    return ours.total < theirs.total


def _timings(program: Program, other: Program, device: Device) -> list[Timing]:
    """The medians of rounds in which the two take turns."""
    inputs = made_up_inputs(program).values()
    with Model(program, device) as ours, Model(other, device) as theirs:
        end, rounds = time.monotonic() + _SECONDS, list[list[Timing]]()
        while not rounds or time.monotonic() < end:
            rounds.append([model.time(*inputs) for model in (ours, theirs)])
    medians = (
        np.median([[t.total, *t.steps] for t in own], axis=0).tolist() for own in zip(*rounds)
    )
    return [Timing(total, steps) for total, *steps in medians]
