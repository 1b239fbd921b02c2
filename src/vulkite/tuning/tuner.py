"""Finding each distinct step's fastest candidate."""

import logging
import time
from collections import defaultdict
from contextlib import closing

import numpy as np
from rich.console import Console
from rich.progress import track

from vulkite.planner.fusion import Group
from vulkite.planner.pipeline import Planner
from vulkite.planner.winners import APART, OTHER_READS, key
from vulkite.runtime.device import Device, devices
from vulkite.tuning import trials
from vulkite.tuning.confirming import confirmed
from vulkite.tuning.deciding import Prepare, decided
from vulkite.tuning.tuning_cache import TuningCache

BUDGET_SECONDS = 50.0
FAVOURITES, OTHERS = 10, 10
_WORTHWHILE = 0.98  # A smaller gain than this is noise.
_DECIDING = 0.4  # The share of the time in which a whole model may be tried.
_STOPPED = "Tuning stopped early, and keeps what it found."


def tune(
    prepare: Prepare, device: Device, remembered: TuningCache, seconds: float = BUDGET_SECONDS
) -> Planner:
    """Remember what beats the rules. Ctrl-C, or running out of time, keeps what was found."""
    start, planner = time.monotonic(), prepare(remembered.recall)
    try:
        decisions = decided(prepare, planner, device, remembered, start + _DECIDING * seconds)
    except KeyboardInterrupt:
        logging.getLogger("vulkite").warning(_STOPPED)
        return planner
    if decisions:
        remembered.keep(decisions)
    if any(decisions.values()):
        planner = prepare(remembered.recall)
    _tune_steps(planner, device, remembered, start + seconds)
    return planner


def _tune_steps(planner: Planner, device: Device, remembered: TuningCache, deadline: float) -> None:
    distinct = {key(planner.by_rules(group)): group for group in planner.groups}
    untried = [group for name, group in distinct.items() if remembered.recall(name) is None]
    untried.sort(key=lambda group: -planner.by_rules(group).load(planner.size_classes[0]))
    console = Console(stderr=True)
    with closing(trials.Runner(devices().index(device.info))) as runner:
        search = _Search(planner, runner)
        try:
            for group in track(
                untried, "Tuning", console=console, transient=True, disable=not console.is_terminal
            ):
                if time.monotonic() < deadline:
                    search.best_seconds(group)
        except KeyboardInterrupt:
            logging.getLogger("vulkite").warning(_STOPPED)
    for cause, (first, *others) in search.failures.items():
        more = f" and {len(others)} more" if others else ""
        logging.getLogger("vulkite").warning("Tuning could not time %s%s. %s", first, more, cause)
    if search.winners:
        remembered.keep(confirmed(search.winners, planner, device, remembered))


def _kind(config: object) -> object:
    return type(config), getattr(config, "arithmetic", None)


class _Search:
    def __init__(self, planner: Planner, runner: trials.Runner) -> None:
        self.planner, self.runner = planner, runner
        self.winners: dict[str, str] = {}
        self.seconds: dict[str, float] = {}
        self.failures = defaultdict[str, list[str]](list)  # Candidates, by the cause.

    def best_seconds(self, group: Group) -> float:
        name = key(self.planner.by_rules(group))
        if name not in self.seconds:
            winner, seconds = self._fastest(group)
            if group.producer and (apart := sum(map(self.best_seconds, group.parts))) < seconds:
                winner, seconds = APART, apart
            self.seconds[name] = seconds
            if seconds < np.inf:  # What could not be timed is tried again next time.
                self.winners[name] = winner
        return self.seconds[name]

    def _fastest(self, group: Group) -> tuple[str, float]:
        draft = self.planner.draft(group)
        ranked, inputs = draft.candidates(), trials.made_up_inputs(draft)
        # The rules' favourites, and a spread of those behind them in case the rules are off.
        behind = ranked[FAVOURITES : 12 * FAVOURITES]
        configs = ranked[:FAVOURITES] + behind[:: max(len(behind) // OTHERS, 1)][:OTHERS]
        # Counts and timings each rank only some of them, so the best of every kind is tried too.
        kinds = {_kind(config): config for config in reversed(ranked)}
        configs = [*dict.fromkeys([*configs, *kinds.values()])]
        steps = [self.planner.by_rules(group), *map(draft.trace, configs[1:])]
        names = [*map(repr, configs)]
        if (other := draft.trace(configs[0], other_reads=True)).texels != steps[0].texels:
            steps.append(other)
            names.append(names[0] + OTHER_READS)
        outcomes = self.runner.run([trials.trial(step, draft, inputs) for step in steps])
        for step, outcome in zip(steps, outcomes):
            if isinstance(outcome, str):
                candidate = f"{step.op} {step.config} for {', '.join(step.nodes)}"
                self.failures[outcome].append(candidate)
        default, *others = outcomes
        if isinstance(default, str):
            return "", np.inf
        best = "", default[0]
        for name, outcome in zip(names[1:], others):
            if (
                not isinstance(outcome, str)
                and outcome[0] < min(best[1], _WORTHWHILE * default[0])
                and trials.agree(outcome[1], default[1])
            ):
                best = name, outcome[0]
        return best
