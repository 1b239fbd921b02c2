"""Installing outside the checkout, and running across a cluster."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image
from torch import nn

import vulkite
from tests import validation
from tests.api.test_saving import FIXTURE

ROOT = Path(__file__).parent.parent


def call(*command, cwd, **environment):
    env = {k: v for k, v in validation.without_layer().items() if k != "PYTHONPATH"} | environment
    result = subprocess.run(
        [*map(str, command)], cwd=cwd, env=env, capture_output=True, text=True, check=False
    )
    return result.returncode, result.stdout + result.stderr


@pytest.mark.parametrize("form", ["wheel", pytest.param("git", marks=pytest.mark.full)])
def test_the_base_install_is_small_and_runs_a_saved_program(form, tmp_path):
    pip, package = [sys.executable, "-m", "pip"], f"git+{ROOT.as_uri()}"
    if form == "wheel":
        assert call(*pip, "wheel", "--no-deps", ROOT, cwd=tmp_path)[0] == 0
        [package] = tmp_path.glob("*.whl")
    assert call(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)[0] == 0
    assert call(*pip, "--python", "env", "install", package, cwd=tmp_path)[0] == 0
    files = [path for path in (tmp_path / "env/lib").rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 150e6
    assert any(path.match("vulkite/py.typed") for path in files)

    model = vulkite.load(FIXTURE)
    np.save(tmp_path / "x.npy", x := np.ones((1, 3, 5, 6), "f"))
    assert call("env/bin/vulkite", "run", FIXTURE, "x.npy", "-o", "y", cwd=tmp_path)[0] == 0
    np.testing.assert_array_equal(np.load(tmp_path / "y/x.npy.npy"), model(x))
    for content, extra in (b"\x08\x0a", "[onnx]"), (b"PK\x05\x06" + bytes(18), "[torch]"):
        (tmp_path / "m").write_bytes(content)
        status, output = call("env/bin/vulkite", "compile", "m", cwd=tmp_path)
        assert (status, extra in output, "Traceback" in output) == (1, True, False)


def test_the_ray_example(tmp_path):
    pytest.importorskip("ray.data")
    module = nn.Sequential(nn.Conv2d(3, 50, 8, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
    vulkite.compile(module, torch.zeros(1, 3, 16, 24)).save(tmp_path / "m.vulkite")
    (tmp_path / "photos").mkdir()
    expected = {}
    for name in "chelsea", "coffee", "astronaut", "rocket":
        photo = Image.fromarray(getattr(skimage.data, name)()).resize((24, 16))
        photo.save(tmp_path / f"photos/{name}.png")
        x = (np.asarray(photo) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        expected[name] = module(torch.tensor(x).float().permute(2, 0, 1)[None]).argmax()
    assert len({*map(int, expected.values())}) > 1
    # Without this file, Ray asks cloud providers' metadata addresses where it is running.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0")
    _, output = call(
        sys.executable,
        ROOT / "examples/ray_folder.py",
        "m.vulkite",
        "photos",
        cwd=tmp_path,
        HOME=str(tmp_path),
        RAY_ADDRESS="local",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_OVERRIDE_RESOURCES=json.dumps({"CPU": 3, "GPU": 1}),
    )
    for name, number in expected.items():
        assert f"{name}.png {number}\n" in output
