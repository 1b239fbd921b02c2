"""A driver that counts registers and spills, played by the real one with answers of ours."""

import json
from dataclasses import replace

import onnx
import pytest

import vulkite
from tests.api.test_saving import X, conv
from tests.fake_driver import Driver
from tests.support import assert_matches, run_onnxruntime
from vulkite import hardware
from vulkite.api import compiler
from vulkite.cli import compile as compile_command
from vulkite.runtime import pipelines
from vulkite.runtime import vulkan as vk
from vulkite.runtime.device import open_device


class Counting(Driver):
    """`report` gives the statistics of a step, by their names."""

    def __init__(self, report, monkeypatch):
        super().__init__()
        self.asked, steps, make = [], {}, pipelines.make_pipeline

        def noting(resources, step, layout, cache=0, flags=0):
            steps[pipeline := make(resources, step, layout, cache)] = step
            return pipeline

        @vk.ffi.callback("GetStatistics")
        def statistics(device, executable, count, rows):
            found = report(step := steps[executable.pipeline])
            count[0] = len(found)
            for number, (name, value) in enumerate(found.items() if rows else ()):
                rows[number].name, rows[number].value = name.encode(), value
                rows[number].format = vk.STATISTIC_UINT64
            self.asked += [step] * bool(rows)
            return vk.SUCCESS

        self.vkGetDeviceProcAddr = lambda device, name: statistics
        monkeypatch.setattr(pipelines, "make_pipeline", noting)
        info = open_device().info
        self.device = self.open(info=replace(info, features=(*info.features, hardware.STATISTICS)))


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VULKITE_CACHE_DIR", str(tmp_path))


def built(driver):
    return compiler.build(conv(), compiler.Options(), driver.device).program


def tiles(program):
    return {step.config["tile"] for step in program.steps_and_variants() if step.op == "conv2d"}


@pytest.mark.parametrize("name", ["Spills", "STP Count", "Spilled VGPRs"])
def test_a_step_that_spills_gives_way_and_the_answers_are_cached(name, monkeypatch):
    spilling = tiles(vulkite.compile(conv()).program)
    driver = Counting(lambda step: {name: 9 * (step.config.get("tile") in spilling)}, monkeypatch)
    program = built(driver)
    assert tiles(program).isdisjoint(spilling)
    assert_matches(vulkite.Model(program)(X), run_onnxruntime(conv(), {"x": X}))
    driver.asked.clear()
    assert tiles(built(driver)) == tiles(program)
    assert (driver.asked, driver.faults) == ([], [])


def test_where_all_spill_alike_the_rules_stand(monkeypatch):
    expected = tiles(vulkite.compile(conv()).program)
    assert tiles(built(Counting(lambda step: {"Spills": 3}, monkeypatch))) == expected


def test_a_driver_that_counts_no_spills_is_asked_once(monkeypatch):
    built(driver := Counting(lambda step: {"Register Count": 40}, monkeypatch))
    assert len(driver.asked) == 1


def test_inspect_shows_them(command, monkeypatch):
    onnx.save(conv(), "m.onnx")
    driver = Counting(lambda step: {"Cycles": 7, "Registers used": 41, "Spills": 0}, monkeypatch)
    monkeypatch.setattr(compile_command, "open_device", lambda wanted: driver.device)
    steps = json.loads(command("inspect", "m.onnx", "--json"))["steps"]
    assert {(step["registers"], step["spills"]) for step in steps} == {(41, 0)}
    assert "registers  spills" in command("inspect", "m.onnx")
    assert "registers" not in command("inspect", "m.onnx", "--target", "v3d")
