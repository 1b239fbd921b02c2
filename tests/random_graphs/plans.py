"""Running a graph under a random plan: any target, any candidates, in bands or microbatches."""

from dataclasses import replace
from unittest import mock

import vulkite
from tests.checked import checked_model
from tests.support import roomy_target, target_with_bindings_of
from vulkite import planner, targets
from vulkite.graph import passes
from vulkite.runtime.device import open_device
from vulkite.targets.costs import MicrobatchCosts


def any_target(rng):
    """Some passes and fusions run only where layers are paired, and others on small GPUs."""
    paired = replace(roomy_target(), pairs_layers=True, cores=8)
    profile = rng.choice([*targets.PROFILES])
    choices = {
        "this device": roomy_target(),
        "this device with pairs": paired,
        "this device with pairs and Winograd": replace(paired, winograd_from=(1, 1)),
        "this device with texels": replace(roomy_target(), reads_texels=True),
        **{name: targets.named(name) for name in ("amd-rdna2", "adreno-android", "mali-g610")},
        "baseline": targets.named("baseline"),
        f"the profile {profile}": targets.named(profile),
    }
    return rng.choice([*choices.items()])


def any_plan(rng, graph, half, exact=False):
    name, target = any_target(rng)
    if exact:  # A layer that stays in floats would round its partial sums in fp16.
        target = replace(target, accumulates_in_fp32=True)
    limit = rng.random()
    if limit < 0.2:  # The largest tensor is then cut into bands.
        sizes = [node.size * 4 for node in graph.nodes() if isinstance(node.size, int)]
        if len(sizes) == len(graph.nodes()):
            nbytes = max([*sizes, 4096]) * rng.choice([3, 6, 12]) // 8
            target = target_with_bindings_of(nbytes, target)
            name += f", with bindings of {nbytes} bytes"
    elif limit < 0.45:  # A target's own rules split only batches of several megabytes.
        speed = rng.choice([1, 1e9]) / target.cores
        target = replace(target, microbatching=MicrobatchCosts(16, 0, speed, speed))
        name += f", with {target.microbatching}"
    print(f"Planned in {'fp16' if half else 'fp32'} for {name}.")
    winner = rng.choice(
        [None, "2", "4", "fused", "fused"]
    )  # Layers this small would get none of them.
    print(f"Where it is an option, {winner} wins.")
    return planner.prepare(graph, target, half, winners=lambda key: winner)


def with_any_candidates(rng, plan):
    """A function like `model.run`."""
    offered = (plan.draft(group).candidates() for group in plan.groups)
    configs = [rng.choice(each[: rng.choice([1, 1, 20, 120])]) for each in offered]
    if (way := rng.random()) < 0.5:
        return checked_model(plan, configs)
    if way < 0.65:  # Only the rules' own plan has variants for larger sizes.
        return vulkite.Model(plan.plan(), open_device()).run
    return _model(plan, configs)


def without_passes(graph):
    """A function like `model.run`, in fp32, with only the passes that kernels need."""
    with mock.patch.object(passes, "PASSES", passes.REQUIRED):
        plan = planner.prepare(graph, replace(roomy_target(), pairs_layers=False), half=False)
    return _model(plan, [plan.draft(group).candidates()[0] for group in plan.groups])


def _model(plan, configs):
    steps = [plan.draft(group).trace(c) for group, c in zip(plan.groups, configs)]
    return vulkite.Model(plan.program(steps), open_device()).run
