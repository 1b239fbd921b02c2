"""The GEMM's model of run time against an H100's timings, and fitting it to them."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from bench import fit, timings
from bench.fingerprint import H100
from vulkite import targets
from vulkite.kernels.gemm import cost
from vulkite.targets.costs import h100_gemm

TARGET = targets.named(H100)
GEMMS = timings.read_gemms(H100.with_suffix(".sweep.json.gz"))


def chooses_well(target):
    regrets = [gemm.regret(target) for gemm in GEMMS]
    return np.mean(regrets) < 0.1 and max(regrets) < 0.3


def test_the_choices_are_near_the_fastest():
    assert chooses_well(TARGET)


@pytest.mark.parametrize("seed", range(3))
def test_the_timings_tell_scrambled_weights_apart(seed):
    shuffled = np.random.default_rng(seed).permutation
    weights = {
        family: tuple(dict(zip(side, shuffled([*side.values()]))) for side in sides)
        for family, sides in TARGET.costs.gemm.items()
    }
    assert not chooses_well(fit.with_weights(TARGET, weights))


@pytest.mark.parametrize(
    ("family", "correlation"), [("direct", 0.45), ("matrix", 0.7), ("staged", 0.7), ("thread", 0.7)]
)
def test_the_estimates_of_each_core_follow_its_timings(family, correlation):
    """Within each layer, as rankings are. The direct core was timed mostly near its best."""
    logs = []
    for extents, times in GEMMS:
        own = [config for config in times if cost.family(config) == family]
        if own:
            pairs = np.log([(cost.nanoseconds(extents, c, TARGET), times[c]) for c in own])
            logs += [*(pairs - pairs.mean(0))]
    assert np.corrcoef(np.transpose(logs))[0, 1] > correlation


def test_the_default_is_as_fast_as_the_best_estimate_among_those_timed():
    """The ranking also drops and defers configurations, by rules that the estimates do not see."""
    for gemm in GEMMS[::4]:
        half, cores = gemm.extents.itemsize == 2, {config.core for config in gemm.microseconds}
        ranked = cost.ranked_for(
            gemm.extents, TARGET, "fp16" if half else "fp32", True, half, "direct" in cores
        )
        default = next(config for config in ranked if config in gemm.microseconds)
        assert gemm.microseconds[default] < 1.3 * min(gemm.microseconds.values())


def test_a_target_ranks_by_its_own_costs():
    extents = cost.Extents(1, 784, 128, 1152, 4, 9, 0)
    slow = fit.with_weights(TARGET, TARGET.costs.gemm | {"staged": ({"start": 1e9}, {})})
    chosen = [cost.ranked_for(extents, t, "fp32", True, False, False)[0] for t in (TARGET, slow)]
    assert [config.core for config in chosen] == ["staged", "fma"]


def test_fitting_writes_weights_that_choose_well(tmp_path):
    unfitted = TARGET.costs.gemm | {"staged": ({"moments": 7.0}, {})}
    gemms = [gemm for gemm in GEMMS if gemm.extents.itemsize == 4]
    fit.write(
        path := tmp_path / "new.py", fit.fit(gemms, fit.with_weights(TARGET, unfitted), ["staged"])
    )
    weights = runpy.run_path(path)["WEIGHTS"]
    assert chooses_well(fit.with_weights(TARGET, weights))
    assert weights["staged"][0]["moments"] == 7  # No layer there has a norm.
    assert weights["direct"] == TARGET.costs.gemm["direct"]


def test_the_file_of_weights_is_as_fitting_writes_it(tmp_path):
    fit.write(path := tmp_path / "same.py", TARGET.costs.gemm)
    assert path.read_text() == Path(h100_gemm.__file__).read_text()
