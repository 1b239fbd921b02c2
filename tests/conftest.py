"""Every test runs with poisoned buffers, `spirv-val` and, if installed, the validation layer."""

import os
import shutil
import struct
import subprocess
import sys
import tempfile
from contextlib import closing
from functools import cache
from pathlib import Path

import pytest
import torch

from tests import validation
from vulkite import cli
from vulkite.graph import passes
from vulkite.graph.verify import verify
from vulkite.lang import shader
from vulkite.runtime import slots
from vulkite.runtime import vulkan as vk
from vulkite.runtime.buffers import Buffer
from vulkite.runtime.commands import Commands
from vulkite.runtime.device import Resources


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every case, not a seeded sample")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: runs only with --full")
    config.addinivalue_line("markers", "kernels: worth running again on a second driver")
    os.environ["VULKITE_CACHE_DIR"] = tempfile.mkdtemp()
    validation.enable(Path(tempfile.mkdtemp()) / "validation.log")
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


def pytest_report_header():
    import vulkite

    names = ", ".join(f"{device.name} ({device.driver})" for device in vulkite.devices())
    return [
        f"devices: {names}",
        f"validation layer: {validation.installed()}, spirv-val: {validated_versions()}",
    ]


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_validation_messages():
    yield
    assert validation.new_messages() == ""


def spirv_val(spirv, version):
    command = ["spirv-val", "--target-env", version, "-"]
    return subprocess.run(command, input=spirv, capture_output=True, check=False)


@cache
def validated_versions():
    """Matrix kernels are for Vulkan 1.3. Debian 12's spirv-val is older than their extension."""
    if not shutil.which("spirv-val"):
        return []
    header, capability = (0x07230203, 0x10600, 0, 1, 0), (2 << 16 | 17, 6022)
    answer = spirv_val(struct.pack("<7I", *header, *capability), "vulkan1.3")
    return ["vulkan1.1"] if b"Invalid capability" in answer.stderr else ["vulkan1.1", "vulkan1.3"]


@pytest.fixture(autouse=True)
def valid_spirv(monkeypatch):
    emitted, emit = {}, shader.emit_spirv

    def recording(trace, memories, uses_matrices):
        spirv = emit(trace, memories, uses_matrices)
        emitted[spirv] = "vulkan1.3" if uses_matrices else "vulkan1.1"
        return spirv

    monkeypatch.setattr(shader, "emit_spirv", recording)
    yield
    for spirv, version in emitted.items():
        if version in validated_versions():
            result = spirv_val(spirv, version)
            assert result.returncode == 0, result.stderr.decode()


@pytest.fixture(autouse=True)
def poisoned_buffers(monkeypatch):
    """All ones is NaN in both float types, so a missed write or a stray read shows."""

    def poisoned(resources, nbytes, role):
        buffer = Buffer(resources, nbytes, role)
        with closing(Resources(resources.device)) as temporary:
            ones, commands = Buffer(temporary, nbytes, "staging"), Commands(temporary)
            ones.bytes[:] = 0xFF
            region = vk.struct("VkBufferCopy", size=nbytes)
            commands.lib.vkCmdCopyBuffer(commands.handle, ones.handle, buffer.handle, 1, region)
            commands.barrier(after=(vk.STAGE_TRANSFER, vk.TRANSFER_WRITE))
            commands.end()
            commands.run()
        return buffer

    monkeypatch.setattr(slots, "Buffer", poisoned)


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*args, status=0):
        monkeypatch.setattr(sys, "argv", ["vulkite", *args])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        printed = capsys.readouterr()
        assert stopped.value.code == status, printed.err
        return printed.err + printed.out if status else printed.out

    return run


@pytest.fixture(autouse=True)
def verified_graphs():
    def watch(name, graph):
        try:
            verify(graph)
        except Exception as error:
            error.add_note(f"After the pass {name}")
            raise

    with passes.watching(watch):
        yield
