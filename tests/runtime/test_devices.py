"""Finding Vulkan, choosing a device, and the rules that its vendor and name select."""

import json
from dataclasses import asdict

import pytest
import torch
from torch import nn

import vulkite
from tests.api.test_api import affine, run_python
from tests.support import check, graph_of
from vulkite import hardware, planner, targets
from vulkite.hardware import DeviceInfo
from vulkite.runtime import device, loader

THREE = [
    DeviceInfo("llvmpipe", "software"),
    DeviceInfo("Intel UHD 620"),
    DeviceInfo("GeForce RTX 4090", "discrete"),
]


@pytest.mark.parametrize(
    ("wanted", "index"), [(None, 2), (0, 0), ("1", 1), ("intel", 1), ("4090", 2), ("LLVM", 0)]
)
def test_choosing(wanted, index):
    assert device.choose(THREE, wanted) == index


@pytest.mark.parametrize("wanted", [9, "9", -1, "radeon"])
def test_an_unknown_device_lists_the_others(wanted):
    with pytest.raises(vulkite.DeviceError, match="0: llvmpipe; 1: Intel UHD 620; 2: GeForce"):
        device.choose(THREE, wanted)


def test_the_environment_chooses_too(monkeypatch):
    monkeypatch.setenv("VULKITE_DEVICE", "no such GPU")
    with pytest.raises(vulkite.DeviceError, match="no such GPU"):
        vulkite.compile(affine())
    assert vulkite.compile(affine(), device=0).device == vulkite.devices()[0]


def test_a_software_device_is_announced_once():
    output = run_python(
        "from vulkite.runtime.device import open_device as o; o(); print(o().info.kind)"
    )
    assert output.count("runs on the CPU") == output.count("software")


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"VULKITE_LOADER": "/missing/libvulkan.so"}, "No Vulkan loader was found (tried /missing"),
        (
            {"VK_DRIVER_FILES": "/missing.json", "VK_ICD_FILENAMES": "/missing.json"},
            "No Vulkan driver",
        ),
    ],
)
def test_without_vulkan_the_error_says_what_to_install(variables, cause):
    output = run_python("import vulkite; vulkite.devices()", **variables)
    assert f"DeviceError: {cause}" in output
    assert loader.install_advice() in output


@pytest.mark.parametrize(
    ("platform", "environ", "path", "advice"),
    [
        ("linux", {}, "libvulkan.so.1", "libvulkan1 mesa-vulkan-drivers"),
        ("win32", {}, "vulkan-1.dll", "graphics driver"),
        ("darwin", {}, "/opt/homebrew/lib/libvulkan.1.dylib", "brew install"),
        ("darwin", {"VULKAN_SDK": "/sdk/macOS"}, "/sdk/macOS/lib/libvulkan.1.dylib", "Vulkan SDK"),
        ("android", {}, "/system/lib64/libvulkan.so", "Termux"),
    ],
)
def test_where_each_system_keeps_the_loader(platform, environ, path, advice):
    assert path in loader.loader_paths(platform, environ)
    assert advice in loader.install_advice(platform)


def depthwise_config(info, size=3, half=False):
    layer = nn.Conv2d(144, 144, size, padding=size // 2, groups=144)
    program = planner.plan(
        graph_of(layer, torch.randn(1, 144, 56, 56)), targets.for_device(info), half
    )
    return next(step.config for step in program.steps if step.op == "depthwise_conv2d")


@pytest.mark.parametrize(
    ("vendor", "name", "tile", "rows"),
    [
        (0x13B5, "Mali-G715-Immortalis MC11", (1, 1), "unrolled"),
        (0x5143, "Turnip Adreno (TM) 643", (4, 2), "unrolled"),
        (0x5143, "Adreno (TM) 660", (4, 2), "unrolled"),
        (0x5143, "Adreno (TM) 680", (2, 1), "loop"),
        (0x5143, "Adreno (TM) 630", (2, 1), "loop"),
        (0x5143, "Qualcomm(R) Adreno(TM) X1-85 GPU", (4, 2), "unrolled"),
        (0xABCD, "Mystery 9000", (2, 1), "unrolled"),
    ],
)
def test_vendor_and_name_select_the_depthwise_tile(vendor, name, tile, rows):
    config = depthwise_config(DeviceInfo(name, vendor_id=vendor))
    assert (config["tile"], config["rows"]) == (tile, rows)


def test_a_tile_shrinks_where_it_would_spill():
    assert depthwise_config(targets.PROFILES["adreno-630"], size=7)["tile"] == (1, 1)


def test_a_target_from_a_file(tmp_path):
    path = tmp_path / "board.json"
    listing = json.dumps([asdict(THREE[0]), asdict(targets.PROFILES["mali-g52"])])
    for encoding in "utf-8", "utf-8-sig", "utf-16":  # As shells on Windows redirect it.
        path.write_text(listing, encoding)
        assert targets.named(path) == targets.named("Mali-G52")
    check(nn.Conv2d(3, 4, 3), (1, 3, 5, 5), target=path)
    for text in (
        "{",
        "[]",
        '[{"name": "x", "max_threads": "many"}]',
        json.dumps([*map(asdict, THREE)]),
    ):
        path.write_text(text)
        with pytest.raises(vulkite.UsageError, match=r"board\.json"):
            targets.named(path)


def test_a_plan_for_features_that_the_device_lacks_is_refused(tmp_path):
    feature = hardware.matrix_feature("fp16", (8, 16, 32))
    info = DeviceInfo("Future", vendor_id=hardware.NVIDIA, subgroup_size=16, features=(feature,))
    (tmp_path / "t.json").write_text(json.dumps([asdict(info)]))
    with pytest.raises(vulkite.DeviceError, match=f"lacks.*{feature}"):
        vulkite.compile(
            nn.Conv2d(64, 64, 3),
            torch.randn(1, 64, 30, 30),
            precision="fp16",
            target=tmp_path / "t.json",
            device=0,
        )
