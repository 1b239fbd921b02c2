"""What other drivers do differently, acted out on the one that is present."""

import json
import struct
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from torch import nn

import vulkite
from tests.api.test_api import affine, run_python
from tests.fake_driver import Driver
from tests.support import Function, assert_matches, graph_of, random
from vulkite import hardware, planner, targets
from vulkite.hardware import DeviceInfo
from vulkite.profiles import PROFILES
from vulkite.runtime import buffers, loader
from vulkite.runtime import vulkan as vk
from vulkite.runtime.device import MemoryType, open_device
from vulkite.runtime.slots import SlotPool
from vulkite.tuning import worker

X = random(4)
PRESERVE, ROUND_TO_EVEN = 4461, 4462  # SPIR-V's SignedZeroInfNanPreserve and RoundingModeRTE.
KEEPS_NAN = hardware.KEEPS_FP16_NAN, hardware.KEEPS_FP32_NAN
FLOAT_CONTROLS = hardware.FP16, hardware.ROUNDS_TO_EVEN, *KEEPS_NAN


@pytest.fixture(scope="module")
def program():
    return vulkite.compile(affine([4]), target="baseline").program


def pretending(driver, /, **info):
    return driver.open(info=replace(open_device().info, **info))


@pytest.mark.parametrize("result", [vk.INCOMPLETE, 1000297000, -13, vk.SUCCESS])
def test_a_pipeline_that_was_not_made_is_an_error(result, program):
    driver = Driver()
    driver.vkCreateComputePipelines = lambda *args: result
    with pytest.raises(vulkite.DeviceError, match="Could not compile the elementwise kernel"):
        vulkite.Model(program, driver.open())
    assert (driver.faults, driver.live) == ([], set())


def float_modes(spirv):
    """Pairs of a float control and its width."""
    words, at, found = struct.unpack(f"<{len(spirv) // 4}I", spirv), 5, []
    while at < len(words):
        if words[at] == 4 << 16 | 16:
            found.append(words[at + 2 : at + 4])
        at += words[at] >> 16
    assert (b"SPV_KHR_float_controls" in spirv) == bool(found)
    return sorted(found)


def planned(info):
    """A program that stores fp16, and integers."""
    x = torch.randn(8)
    both = Function(lambda x: ((x * 3).half(), x.long() + 1))
    return planner.plan(graph_of(both, x), targets.for_device(info), True)


@pytest.mark.parametrize(
    ("info", "modes"),
    [
        (PROFILES["apple-m1"], {(PRESERVE, 32)}),
        (PROFILES["amd-rdna2"], {(PRESERVE, 16), (PRESERVE, 32), (ROUND_TO_EVEN, 16)}),
        (PROFILES["mali-g610"], {(ROUND_TO_EVEN, 16)}),
        (PROFILES["adreno-740"], set()),
        (DeviceInfo("Adreno 750", vendor_id=hardware.QUALCOMM, features=FLOAT_CONTROLS), set()),
        (PROFILES["baseline"], set()),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_float_controls_of_a_plan(info, modes):
    steps = planned(info).steps
    assert {mode for step in steps for mode in float_modes(step.spirv)} == modes
    for step in steps:
        assert len(step.needs.features) == len(float_modes(step.spirv))


@pytest.mark.parametrize("target", ["baseline", "apple-m1"])
@pytest.mark.parametrize("vendor", [hardware.APPLE, hardware.QUALCOMM])
def test_any_program_keeps_nan_where_the_driver_can_be_trusted_to(target, vendor):
    if hardware.KEEPS_FP32_NAN not in open_device().info.features:
        pytest.skip("needs shaderSignedZeroInfNanPreserveFloat32")
    driver, given = Driver(), []
    create = driver.vkCreateShaderModule

    def noting(device, info, *rest):
        given.append(float_modes(vk.ffi.buffer(info.pCode, info.codeSize)[:]))
        return create(device, info, *rest)

    driver.vkCreateShaderModule = noting
    function = Function(lambda x: torch.where(x.isnan(), -torch.inf, x))
    x = torch.tensor([torch.nan, torch.inf, 1])
    program = vulkite.compile(function, x, target=target).program
    assert torch.equal(vulkite.Model(program, pretending(driver, vendor_id=vendor))(x), function(x))
    declared = vendor == hardware.APPLE or target == "apple-m1"
    assert given == [[(PRESERVE, 32)] * declared]


def test_moltenvk_is_told_to_honour_float_controls():
    assert loader.driver_settings("darwin") == {"MVK_CONFIG_FAST_MATH_ENABLED": "2"}
    assert loader.driver_settings("linux") == {}


@pytest.mark.kernels
@pytest.mark.parametrize("target", [None, "baseline"])
def test_fp16_stores_round_to_nearest_even(target):
    halves = np.arange(0x7C01, dtype=np.uint16).view(np.float16).astype("f")
    ties = (halves[:-1] + np.minimum(halves[1:], 65536)) / 2
    beyond = np.array([1e-45, 1e-30, 65536, 1e5, 1e9, 3e38], "f")
    x = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), beyond])
    nans = np.array([0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF], np.uint32).view("f")
    x = torch.tensor(np.concatenate([nans, x, -x]))
    ours = vulkite.compile(Function(lambda x: x.half()), x, target=target)(x)
    assert ours[:3].isnan().all()
    np.testing.assert_array_equal(ours[3:].view(torch.int16), x[3:].half().view(torch.int16))


@pytest.mark.kernels
@pytest.mark.parametrize("target", ["adreno-740", "apple-m1"])
def test_fp16_stores_round_to_nearest_without_float_controls(target):
    if target == "apple-m1" and hardware.KEEPS_FP32_NAN not in open_device().info.features:
        pytest.skip("needs shaderSignedZeroInfNanPreserveFloat32")
    halves = np.arange(0x400, 0x7C00, dtype=np.uint16).view(np.float16).astype("f")
    ties = (halves[:-1] + halves[1:]) / 2
    x = np.concatenate([halves, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    x = torch.tensor(np.concatenate([x, -x]))
    assert torch.equal(vulkite.compile(Function(lambda x: x.half()), x, target=target)(x), x.half())


@pytest.mark.kernels
def test_fp16_loads_are_exact():
    x = torch.tensor(np.arange(1 << 16, dtype=np.uint16).view(np.float16))
    np.testing.assert_array_equal(vulkite.compile(Function(lambda x: x.float()), x)(x), x.float())


def test_a_program_for_apple_loads_on_moltenvk_without_rounding_modes():
    old = replace(PROFILES["apple-m1"], driver_id=14, features=(*KEEPS_NAN, hardware.INT64))
    assert planned(PROFILES["apple-m1"]).unmet_by(old) == []


def test_asahi_gets_apples_rules():
    asahi = DeviceInfo("Apple M1 (G13G B1)", vendor_id=0x10005, driver_id=26)
    rules = targets.for_device(replace(asahi, vendor_id=hardware.APPLE, driver_id=14))
    assert targets.for_device(asahi) == replace(rules, device=asahi)
    assert targets.for_device(replace(asahi, driver_id=13)).registers != rules.registers


@pytest.mark.parametrize(
    ("vendor", "threads", "target"),
    [(hardware.ARM, 512, "mali-g52"), (hardware.ARM, 128, "baseline"), (0xABCD, 512, "baseline")],
)
def test_a_refusal_names_the_driver_and_a_target_that_works(vendor, threads, target):
    device = pretending(
        Driver(), vendor_id=vendor, driver="panvk Mesa 25.0.7", features=(), max_threads=threads
    )
    with pytest.raises(vulkite.DeviceError) as refusal:
        vulkite.Model(planned(PROFILES["mali-g610"]), device)
    refusal.match(f'Mesa 25.0.7, lacks.*fp16 arithmetic.*target="{target}"')
    assert ("On Mali-G610, that needs Mesa 25.2" in str(refusal.value)) == (vendor == hardware.ARM)
    x = torch.arange(8.0)
    assert torch.equal(vulkite.Model(planned(PROFILES[target]), device)(x)[0], (x * 3).half())


def test_without_timestamps_the_hosts_clock_is_used():
    module = nn.Sequential(nn.Conv2d(4, 64, 1), nn.Conv2d(64, 64, 5), nn.AdaptiveAvgPool2d(1))
    x, driver = torch.randn(1, 4, 16, 16), Driver()
    driver.vkCreateQueryPool = driver.vkCmdWriteTimestamp = None
    program = vulkite.compile(module, x, target="baseline").program
    model = vulkite.Model(program, driver.open(timestamp_bits=0))
    total, steps = model.time(x)
    assert len(steps) == len(model.steps) and min(steps) > 0
    assert model.steps[np.argmax(steps)].op == "conv2d"
    assert max(steps) / 10 < total < 10 * sum(steps)
    assert_matches(model(x), module(x).detach())


def test_the_tuner_flushes_what_it_writes_and_needs_no_timestamps(program):
    driver, calls = Driver(), []
    device = driver.open(timestamp_bits=0)
    pool = SlotPool(replace(program, steps=program.steps * 4), device)
    driver.vkFlushMappedMemoryRanges = lambda *args: calls.append("flush") or vk.SUCCESS
    driver.vkInvalidateMappedMemoryRanges = lambda *args: calls.append("invalidate") or vk.SUCCESS

    def measure(slot):
        slot.recording("to allocate", dict)
        slot.buffers["output"][0].coherent = False
        return worker.measure(slot, warm=0)

    assert pool.use(measure)[0] > 0
    pool.close()
    assert calls == ["flush", "invalidate"]


def test_memory_types_in_order_of_preference():
    mapped, cached = vk.HOST_VISIBLE | vk.HOST_COHERENT, vk.HOST_VISIBLE | vk.HOST_CACHED
    protected = vk.DEVICE_LOCAL | 0x20
    types = [MemoryType(flags, 1) for flags in (protected, vk.DEVICE_LOCAL, mapped, cached)]
    chosen = [buffers.suitable_types(types, 15, role) for role in ("weights", "input", "output")]
    assert chosen == [[1, 2, 3], [2], [3, 2]]  # Outputs prefer cached memory to coherent.
    assert buffers.suitable_types(types, 0b1001, "weights") == [3]


@pytest.mark.parametrize("heap_bytes", [8, 1 << 28])
def test_a_full_device_local_heap_overflows_into_the_next(heap_bytes, caplog):
    driver, asked = Driver(), []
    device, allocate = pretending(driver, kind="discrete"), driver.vkAllocateMemory
    mapped = vk.HOST_VISIBLE | vk.HOST_COHERENT
    real = next(i for i, each in enumerate(device.memory_types) if each.flags & mapped == mapped)
    device.memory_types = [
        MemoryType(vk.DEVICE_LOCAL | mapped, heap_bytes),
        MemoryType(mapped, 1 << 30),
    ]

    def requirements(handle, buffer, needs):
        driver.real.vkGetBufferMemoryRequirements(handle, buffer, needs)
        needs.memoryTypeBits = 0b11

    def first_is_full(handle, info, *rest):
        asked.append(index := info.memoryTypeIndex)
        info.memoryTypeIndex = real
        return allocate(handle, info, *rest) if index else vk.OUT_OF_DEVICE_MEMORY

    driver.vkGetBufferMemoryRequirements, driver.vkAllocateMemory = requirements, first_is_full
    module, x = nn.Conv2d(3, 4, 3).requires_grad_(False), torch.randn(1, 3, 5, 5)
    with vulkite.Model(vulkite.compile(module, x).program, device) as model:
        assert_matches(model(x), module(x))
    assert (0 in asked) == (heap_bytes > 8)
    assert caplog.text.count("is full") == 1
    assert (driver.faults, driver.live) == ([], set())


def test_pipelines_are_cached_by_the_drivers_uuid(program, tmp_path, monkeypatch):
    monkeypatch.setenv("VULKITE_CACHE_DIR", str(tmp_path))
    for uuid, entries in (b"a" * 16, 1), (b"a" * 16, 1), (b"b" * 16, 2):
        vulkite.Model(program, Driver().open(cache_uuid=uuid)).close()
        assert len(list(tmp_path.glob("pipelines/*"))) == entries
    assert any(open_device().physical.cache_uuid)


# The first {count} devices that are listed claim to be a Mali with Vulkan 1.0.
OLD_MALI = """
import sys, vulkite, vulkite.cli
from vulkite.runtime import vulkan as vk
real, left = vk.library(), {count}
listed = vk.enumerate_all
vk.enumerate_all = lambda f, item, *a: [*listed(f, item, *a)] * (1 + (item == "Object"))
class Library:
    def __getattr__(self, name): return getattr(real, name)
    def vkGetPhysicalDeviceProperties(self, handle, properties):
        global left
        real.vkGetPhysicalDeviceProperties(handle, properties)
        if (left := left - 1) >= 0:
            properties.apiVersion, properties.vendorID = 1 << 22, 0x13B5
            properties.deviceName = b"Mali-G52"
vk.library = Library
"""
COMMAND = "sys.argv[1:] = {}; vulkite.cli.main()"


@pytest.mark.parametrize(
    ("count", "action"),
    [
        (99, "vulkite.devices()"),
        (1, "vulkite.runtime.device.open_device('mali')"),
        (1, COMMAND.format(["devices"])),
        (1, COMMAND.format(["devices", "--json"])),
    ],
)
def test_a_device_with_vulkan_1_0_is_named(count, action):
    output = run_python(OLD_MALI.format(count=count) + action)
    assert "Mali-G52 is skipped" in output
    assert "PAN_I_WANT_A_BROKEN_VULKAN_DRIVER=1 MESA_VK_VERSION_OVERRIDE=1.1" in output


def test_an_adrenos_own_listing_gives_plans_without_float_controls(tmp_path):
    info = replace(PROFILES["adreno-740"], features=FLOAT_CONTROLS)
    (path := tmp_path / "phone.json").write_text(json.dumps([asdict(info)]))
    model = vulkite.compile(affine([4]), precision="fp16", target=path)
    assert [float_modes(step.spirv) for step in model.steps] == [[]]
    assert_matches(model(X), 2 * X + 1)
