import re
import shlex
from collections import OrderedDict
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import onnx
import pytest
import torch
from torch import nn

import vulkite
from scripts import list_ops
from tests.cli.test_cli import PHOTO
from tests.support import Function, assert_matches, export_onnx
from tests.test_vision_models import hub
from vulkite import kernels
from vulkite.importers.torch.table import OPS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_ops_page_is_current():
    assert list_ops.PAGE.read_text() == list_ops.page()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)
    assert found
    return found


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    if page == "README.md":
        hub()
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(page, "python")), {})


@pytest.mark.parametrize("page", ["command-line", "deployment", "quantization"])
def test_the_commands_run(page, command, tmp_path):
    stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    network = nn.Sequential(OrderedDict(stem=stem, head=nn.Linear(4, 3)))
    for name, x in ("resnet50", "x"), ("m", "x"), ("det", "images"):
        options = {"dynamic_axes": {x: [2, 3]} if name == "det" else None, "input_names": [x]}
        onnx.save(export_onnx(network, torch.ones(1, 3, 8, 8), **options), f"{name}.onnx")
    (tmp_path / "photos").mkdir()
    for name in "cat.jpg", "photo.jpg", "photos/a.jpg":
        PHOTO.save(name)
    (tmp_path / "classes.txt").write_text("cat\ndog\nowl\n")
    command("compile", "m.onnx")
    for line in "".join(blocks(f"docs/{page}.md", "sh")).splitlines():
        line, _, destination = line.partition("#")[0].partition(">")
        printed = command(*shlex.split(line)[1:])
        assert printed
        (tmp_path / (destination.strip() or "printed")).write_text(printed)


def test_the_recipe_for_an_op_is_real_code():
    op = blocks("docs/architecture.md", "py")[0]
    assert op.split("\n", 1)[1] in (ROOT / "src/vulkite/importers/pointwise.py").read_text()


RECIPE_IMPORTS = """
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from vulkite import lang, sizes
from vulkite.graph import ops, views
from vulkite.graph.node import Node, make_anchor
from vulkite.importers.torch.table import lowers
from vulkite.kernels import KERNELS
from vulkite.kernels.common.job import Job
from vulkite.sizes import Shape, Size
"""


def test_the_recipe_for_a_kernel_works():
    _, op, kernel, registration = blocks("docs/architecture.md", "py")
    flip_rows = ModuleType("flip_rows")
    exec(RECIPE_IMPORTS + kernel, vars(flip_rows))
    module, x = Function(lambda x: (x * 2).flip(0).relu()), torch.randn(5, 7)
    with patch.dict(kernels.KERNELS), patch.dict(OPS):
        exec(RECIPE_IMPORTS + op + registration, {"flip_rows": flip_rows})
        model = vulkite.compile(module, x)
    assert "flip_rows" in [step.op for step in model.steps]
    assert_matches(model(x), module(x), 0)
