"""Saved programs, the caches, and sending a model to another process."""

import io
import json
import multiprocessing
import zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from random import Random

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

import vulkite
from tests.api.test_api import Pair, affine, run_python
from tests.importers.test_files import edited
from tests.support import (
    assert_matches,
    graph_of,
    node,
    onnx_model,
    random,
    run_onnxruntime,
    target_with_bindings_of,
)
from vulkite import cache, planner
from vulkite.api import compiler
from vulkite.program import file
from vulkite.runtime.device import Resources

# A 3x3 convolution of any size, with padding and ReLU, whose 4x3x3x3 weights count up from -54.
FIXTURE = Path(__file__).parent.parent / "fixtures" / "format-1.vulkite"
WEIGHTS = np.arange(-54, 54, dtype="f").reshape(4, 3, 3, 3)
X = random(2, 3, 6, 5)


def conv():
    nodes = [node("Conv", "x w", "t", pads=[1] * 4), node("Relu", "t")]
    proto = onnx_model(nodes, {"x": ["N", 3, "H", "W"]}, {"w": WEIGHTS})
    onnx.helper.set_model_props(proto, {"names": "café"})
    return proto


def test_a_file_of_format_1_still_opens():
    model = vulkite.load(FIXTURE)
    assert_matches(model(X), F.conv2d(torch.tensor(X), torch.tensor(WEIGHTS), padding=1).relu())
    assert model.metadata == {"names": "café"}


def test_everything_survives_saving(tmp_path):
    model, path = vulkite.compile(conv(), precision="fp16"), tmp_path / "m.vulkite"
    model.save(path)
    loaded = vulkite.load(path)
    for x in X, random(1, 3, 40, 9):
        np.testing.assert_array_equal(loaded(x), model(x))
    assert repr(loaded.steps) == repr(model.steps)
    loaded.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()
    for source in path, path.read_bytes():
        np.testing.assert_array_equal(
            vulkite.InferenceSession(source).run(None, {"x": X})[0], model(X)
        )
    with pytest.raises(vulkite.UsageError, match="already compiled"):
        vulkite.compile(path, precision="fp16")


def test_a_modules_structure_is_kept(tmp_path):
    vulkite.compile(Pair(), (torch.ones(1), torch.ones(1))).save(tmp_path / "m")
    assert vulkite.load(tmp_path / "m")(torch.ones(1), torch.ones(1)) == {
        "sum": 2,
        "parts": [2, None],
    }


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    (tmp_path / "m").write_text("old")
    monkeypatch.delattr(zipfile.ZipFile, "writestr")
    with pytest.raises(AttributeError):
        vulkite.compile(affine()).save(tmp_path / "m")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("m", "old")]


def test_compiling_for_a_target_needs_no_gpu_and_loading_no_compiler(tmp_path):
    onnx.save(conv(), source := tmp_path / "m.onnx")
    code = f"import vulkite; model = vulkite.compile({str(source)!r}, target='mali-g52')"
    code += f"; model.save({str(tmp_path / 'm')!r})"
    assert run_python(code, VULKITE_LOADER="/missing") == ""
    code = f"""
import sys, numpy, vulkite
print(vulkite.load({str(tmp_path / "m")!r})(numpy.ones((1, 3, 2, 2), "f")).shape)
print({{"torch", "onnx", "vulkite.graph", "vulkite.lang"}} & {{*sys.modules}})"""
    assert "(1, 4, 2, 2)\nset()" in run_python(code)


def test_a_newer_format_and_a_missing_feature_are_named(tmp_path):
    path = tmp_path / "m"
    for old, new, message in (
        (b'"version": 1', b'"version": 7', "format version 7"),
        (b'"features": []', b'"features": ["ray tracing"]', "lacks.*ray tracing"),
    ):
        path.write_bytes(FIXTURE.read_bytes())
        with pytest.raises(vulkite.VulkiteError, match=message):
            vulkite.load(
                edited(path, "program.json", lambda data, pair=(old, new): data.replace(*pair))
            )


def test_damaged_bytes_are_noticed():
    file.write(file.read(FIXTURE), saved := io.BytesIO())
    whole, rng = saved.getvalue(), Random(0)
    for _ in range(300):
        damaged = bytearray(whole[: rng.choice([len(whole), rng.randrange(1, len(whole))])])
        damaged[rng.randrange(len(damaged))] ^= 1 << rng.randrange(8)
        try:
            program = file.read(io.BytesIO(damaged))
        except vulkite.ModelError:
            continue
        file.write(program, again := io.BytesIO())  # Zip has fields that nothing reads.
        assert again.getvalue() == whole


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.parametrize("banded", [False, True])
def test_any_change_to_the_manifest_gives_a_program_or_a_clear_error(banded, tmp_path):
    rng, refused, whole = Random(0), 0, FIXTURE.read_bytes()
    if banded:
        program = planner.plan(graph_of(affine([9, 100])), target_with_bindings_of(3000))
        file.write(program, saved := io.BytesIO())
        whole = saved.getvalue()
        assert b'"bands"' in whole

    def change(data):
        container, key = rng.choice([*places(manifest := json.loads(data))])
        container[key] = rng.choice([None, -1, 99, 2**70, 1.5, "x", [], {}, ["//", 1, 0]])
        return json.dumps(manifest)

    for _ in range(300):
        (tmp_path / "m").write_bytes(whole)
        try:
            file.read(edited(tmp_path / "m", "program.json", change))
        except vulkite.ModelError:
            refused += 1
    assert refused > 200


def test_a_model_can_be_sent_to_a_worker(monkeypatch):
    monkeypatch.delenv("VK_INSTANCE_LAYERS", raising=False)
    model = vulkite.compile(conv())
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for y in pool.map(vulkite.Model.__call__, [model] * 2, [X] * 2):
            np.testing.assert_array_equal(y, model(X))


@pytest.fixture
def builds(tmp_path, monkeypatch):
    counted, build = [], compiler.build
    monkeypatch.setenv("VULKITE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "build", lambda *args: counted.append(1) or build(*args))
    return counted


def test_a_file_is_compiled_again_only_if_something_changed(builds, tmp_path):
    onnx.save(conv(), path := tmp_path / "m.onnx")
    expected = run_onnxruntime(conv(), {"x": X})
    for _ in range(2):
        assert_matches(vulkite.compile(path)(X), expected)
    assert len(builds) == 1
    assert vulkite.compile(path, precision="fp16").steps[1].dtype == "fp16"
    for entry in (tmp_path / "cache").glob("*/*"):
        entry.write_bytes(entry.read_bytes()[:-40])
    assert_matches(vulkite.compile(path)(X), expected)
    onnx.save(affine(X.shape), path)
    assert_matches(vulkite.compile(path)(X), 2 * X + 1)
    assert len(builds) == 4


def test_a_second_load_hands_the_driver_its_compiled_shaders(builds, tmp_path, monkeypatch):
    given, create = [], Resources.create

    def noting(self, kind, **fields):
        given.extend([fields["initialDataSize"]] if kind == "PipelineCache" else [])
        return create(self, kind, **fields)

    monkeypatch.setattr(Resources, "create", noting)
    first, second = (vulkite.load(FIXTURE)(X) for _ in range(2))
    [entry] = (tmp_path / "cache/pipelines").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert_matches([second, vulkite.load(FIXTURE)(X)], [first, first], 0)
    assert [size > 0 for size in given] == [False, True, False]


def test_changed_side_files_are_seen(builds, tmp_path):
    onnx.save(
        conv(), tmp_path / "m.onnx", save_as_external_data=True, location="w", size_threshold=0
    )
    assert vulkite.compile(tmp_path / "m.onnx")(X).any()
    (tmp_path / "w").write_bytes(bytes(WEIGHTS.nbytes))
    assert not vulkite.compile(tmp_path / "m.onnx")(X).any()


def test_a_cache_that_cannot_be_written_costs_only_time(builds, tmp_path):
    (tmp_path / "cache").write_text("a file in its place")
    onnx.save(affine(X.shape), tmp_path / "m.onnx")
    assert_matches(vulkite.compile(tmp_path / "m.onnx")(X), 2 * X + 1)


def test_the_cache_is_bounded(builds, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 350)
    for number in range(10):
        cache.write(path := cache.path_of("test", number), bytes(100))
    assert len(list(path.parent.iterdir())) == 3
