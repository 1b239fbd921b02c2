"""The tuner, with a worker whose verdicts the tests can bend."""

import sys
from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from torch import nn

import vulkite
from tests.support import assert_matches, ops
from vulkite import targets
from vulkite.targets import chips
from vulkite.tuning import confirming, trials, tuner

MODULE = nn.Sequential(nn.Conv2d(8, 16, 1), nn.Conv2d(16, 16, 3, groups=16)).requires_grad_(False)
X = torch.randn(1, 8, 12, 12)
# Makes wide depthwise tiles look fastest, with `fault` applied to the widest.
BENT = """
import os, time
from vulkite.tuning import worker
measure = worker.measure
def bent(slot, warm):
    (_, result), config = measure(slot, 0), slot.loaded.program.steps[0].config
    width = config["tile"][0] if "rows" in config else 1
    if width == 4:
        {fault}
    return (5 if "patch" in config else 1 / width), result
worker.measure = bent
worker.serve()
"""
# Makes the steps that are `wanted` look fastest.
PREFERRING = """
from vulkite.tuning import worker
measure = worker.measure
def bent(slot, warm):
    step = slot.loaded.program.steps[0]
    return 2 - bool({wanted}), measure(slot, 0)[1]
worker.measure = bent
worker.serve()
"""


@pytest.fixture(autouse=True)
def small_search(tmp_path, monkeypatch):
    monkeypatch.setenv("VULKITE_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("VK_INSTANCE_LAYERS", raising=False)
    monkeypatch.setattr(
        targets,
        "for_device",
        lambda info: targets.Target(info, depthwise_tile=(1, 1)),
    )
    monkeypatch.setattr(tuner, "FAVOURITES", 2)
    monkeypatch.setattr(tuner, "OTHERS", 4)


@pytest.fixture
def bend(monkeypatch):
    def apply(fault="pass", confirmed=True, gain=1):
        monkeypatch.setattr(trials, "WORKER", [sys.executable, "-c", BENT.format(fault=fault)])
        monkeypatch.setattr(confirming, "is_faster", lambda *args: confirmed)
        monkeypatch.setattr(confirming, "gains_by_block", lambda *args: defaultdict(lambda: gain))

    return apply


def depthwise_width(**options):
    model = vulkite.compile(MODULE, X, **options)
    assert_matches(model(X), MODULE(X))
    return next(step.config["tile"][0] for step in model.steps if step.op == "depthwise_conv2d")


def test_real_timings_give_a_right_model_and_are_remembered(tmp_path, monkeypatch):
    tuned = vulkite.compile(MODULE, X, tune=True)
    assert_matches(tuned(X), MODULE(X))
    assert len(list(tmp_path.glob("tuning/*"))) == len(tuned.steps) + 1
    monkeypatch.delattr(trials.Runner, "run")
    for again in vulkite.compile(MODULE, X), vulkite.compile(MODULE, X, tune=True):
        assert [step.config for step in again.steps] == [step.config for step in tuned.steps]


def test_later_compiles_use_the_winner_unless_the_cache_is_damaged(bend, tmp_path):
    bend()
    assert [depthwise_width(), depthwise_width(tune=True), depthwise_width()] == [1, 4, 4]
    for entry in tmp_path.glob("tuning/*"):
        entry.write_bytes(b"\xff\x00")
    assert depthwise_width() == 1


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("result = result + 1", ""),
        ("raise MemoryError('no room')", "status 1: MemoryError: no room"),
        ("os.abort()", "ended with status"),
        ("time.sleep(600)", "no answer in 4 seconds"),
    ],
)
def test_a_wrong_crashing_or_hanging_candidate_costs_only_itself(
    bend, fault, report, monkeypatch, caplog
):
    bend(fault)
    monkeypatch.setattr(trials, "PATIENCE_SECONDS", 4)
    assert depthwise_width(tune=True) == 2
    assert report in caplog.text
    assert ("could not time depthwise_conv2d {'tile': (4," in caplog.text) == bool(report)


def test_a_worker_that_cannot_start_is_reported_and_nothing_is_remembered(
    monkeypatch, caplog, tmp_path
):
    monkeypatch.setattr(trials, "WORKER", [sys.executable, "-c", "import no_such_driver"])
    assert depthwise_width(tune=True) == 1
    assert caplog.text.count("No module named 'no_such_driver'") == 1
    assert not list(tmp_path.glob("tuning/*"))


@pytest.mark.parametrize("verdict", [{"confirmed": False}, {"gain": -1}])
def test_what_the_whole_model_does_not_confirm_is_dropped(bend, verdict):
    bend(**verdict)
    assert depthwise_width(tune=True) == 1


def test_fusion_is_a_choice(bend, monkeypatch):
    bend()
    rules = targets.for_device
    monkeypatch.setattr(targets, "for_device", lambda info: replace(rules(info), pairs_layers=True))
    assert vulkite.compile(MODULE, X).steps[1].op == "pointwise_depthwise_conv2d"
    assert depthwise_width(tune=True) == 4


def test_ctrl_c_keeps_what_was_found(bend, monkeypatch, tmp_path):
    bend()
    run, calls = trials.Runner.run, []

    def interrupted(runner, programs):
        calls.append(programs)
        if len(calls) > 1:
            raise KeyboardInterrupt
        return run(runner, programs)

    monkeypatch.setattr(trials.Runner, "run", interrupted)
    assert_matches(vulkite.compile(MODULE, X, tune=True)(X), MODULE(X))
    assert len(list(tmp_path.glob("tuning/*"))) == 2


def test_no_time_means_no_trials(monkeypatch):
    monkeypatch.delattr(trials.Runner, "run")
    assert depthwise_width(tune=1e-9) == 1


@pytest.mark.parametrize(
    ("wanted", "is_chosen"),
    [
        ("step.texels", lambda step: step.texels),
        (
            "step.config.get('arithmetic') == 'fp16'",
            lambda step: step.config.get("arithmetic") == "fp16",
        ),
    ],
    ids=["texels", "arithmetic"],
)
def test_what_the_rules_rank_last_is_tried_too(wanted, is_chosen, bend, monkeypatch):
    bend()
    monkeypatch.setattr(trials, "WORKER", [sys.executable, "-c", PREFERRING.format(wanted=wanted)])
    assert not any(map(is_chosen, vulkite.compile(MODULE, X, precision="fp16").steps))
    vulkite.compile(MODULE, X, precision="fp16", tune=True)
    model = vulkite.compile(MODULE, X, precision="fp16")
    assert all(is_chosen(step) for step in model.steps if "conv2d" in step.op)
    assert_matches(model(X), MODULE(X), 1.5e-3)


@pytest.mark.parametrize("confirmed", [True, False])
def test_tiles_and_fused_blocks_are_timed_in_the_whole_model(confirmed, bend, monkeypatch):
    def gains(program, other, device):
        """The fused block and the tile of four gain most."""
        blocks = (step for step in program.steps if step.op == "inverted_residual")
        products = (step for step in program.steps if step.op == "matmul")
        return [
            (step, max(b.nbytes for b in step.bindings if b.role == "weights"))
            for step in (*blocks, *products)
        ]

    bend(confirmed=confirmed)
    monkeypatch.setattr(confirming, "gains_by_step", gains)
    monkeypatch.setattr(
        targets,
        "for_device",
        lambda info: targets.Target(info, chip=chips.AMD, shared_on_chip=False),
    )
    monkeypatch.setattr(trials.Runner, "run", lambda runner, programs: ["skipped"])
    module = nn.Sequential(*MODULE, nn.Conv2d(16, 8, 1), nn.Conv2d(8, 8, 3)).requires_grad_(False)
    before = vulkite.compile(module, X)
    assert {"inverted_residual", "winograd_transform"}.isdisjoint(ops(before))
    vulkite.compile(module, X, tune=True)
    model = vulkite.compile(module, X)
    assert_matches(model(X), module(X))
    if confirmed:
        assert ops(model)[1:-1] == [
            "inverted_residual",
            "winograd_transform",
            "matmul",
            "winograd_transform",
        ]
        assert (
            max(b.nbytes for b in model.steps[3].bindings if b.role == "weights") == 36 * 8 * 8 * 4
        )
    else:
        assert ops(model) == ops(before)


def test_real_timings_decide_too(tmp_path):
    module, x = nn.Conv2d(8, 8, 3).requires_grad_(False), torch.randn(1, 8, 12, 12)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(targets, "for_device", lambda info: targets.Target(info, chip=chips.MALI))
        assert_matches((model := vulkite.compile(module, x, tune=True))(x), module(x))
    assert len(list(tmp_path.glob("tuning/*"))) == len(model.steps) + 2
