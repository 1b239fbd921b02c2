"""Asking a driver how it rounds fp16, and which lane holds which element of a cooperative matrix.

Vulkan leaves both to the driver. A kernel that relies on an answer lists it among its needs.
"""

from contextlib import closing
from dataclasses import replace
from functools import cache as once
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vulkite import cache, hardware
from vulkite.hardware import DeviceInfo, FragmentLayout, MatrixLayouts
from vulkite.program import Block, Needs, Port, Program, Step
from vulkite.runtime.device import Device
from vulkite.runtime.slots import SlotPool


@once
def probed(device: Device) -> DeviceInfo:
    """What the device reports, with the answers as more features."""
    info = device.info
    entry = cache.path_of("probes", info, device.physical.cache_uuid)
    if (found := cache.read(entry)) is None:
        found = "\n".join([*_rounding(device), *_layouts(device)]).encode()
        cache.write(entry, found)
    return replace(info, features=(*info.features, *found.decode().splitlines()))


def _rounding(device: Device) -> list[str]:
    """Each sum is a quarter or three quarters of the way from one fp16 number to the next."""
    from vulkite import lang

    if hardware.HALF_FLOATS not in device.info.features:
        return []
    totals, terms = np.array([[1, 1, -1, -1], [1, 3, -1, -3]], np.float16)
    operands = np.stack([terms, np.full(4, 2**-12, np.float16), totals])

    def multiply_add() -> None:
        lang.launch(1, 1)
        words = lang.Array(lang.Memory("operands"), np.dtype("int32"), 6).read(0, 6)
        sums = [lang.multiply_add(*map(lang.as_half2, words[i::2])) for i in range(2)]
        result = lang.Array(lang.Memory("sums"), np.dtype("int32"), 2)
        result.write(0, [lang.bitcast(pair, lang.INT) for pair in sums])

    data = np.pad(operands.reshape(-1), (0, 4)).view(np.uint8)
    blocks = Block("operands", "weights", len(data), data), Block("sums", "output", 16)
    port = Port("sums", totals.dtype, totals.shape, blocks[1:])
    needs = Needs(frozenset(), 1, 0, 2, 0)
    step = Step(
        "probe", "fp16", {}, ("a probe",), lang.trace(multiply_add).spirv, blocks, 1, 1, (), needs
    )
    nearest = totals + terms * np.float16(2**-12)
    return [hardware.PROBED_FP16] * np.array_equal(_run(step, port, device), nearest)


def _layouts(device: Device) -> list[str]:
    if not (shape := device.info.matrix_shape("fp16")):
        return []
    left, right, total = (_layout(device, shape, use) for use in ("left", "right", "sum"))
    return [MatrixLayouts(left, right, total).feature(shape)] if left and right and total else []


def _layout(device: Device, shape: tuple[int, int, int], use: str) -> FragmentLayout | None:
    from vulkite import lang

    fragments, lanes = lang.Fragments("fp16", shape), device.info.subgroup_size
    matrix, dtype = fragments.types[use], fragments.element_type(use)
    own, rest = divmod(size := matrix.rows * matrix.columns, lanes)
    if rest or own % 2:
        return None
    shader = lang.trace(partial(_mark, fragments, use, lanes), device.info.features)
    port = Port("marks", dtype, (2, size), (Block("marks", "output", 2 * size * dtype.itemsize),))
    needs = Needs(shader.features, lanes, shader.shared_bytes, 1, lanes)
    step = Step("probe", "fp16", {}, ("a probe",), shader.spirv, port.blocks, 0, 1, (), needs)
    lane, place = _run(step, port, device).astype(int) - 1
    holders = (lane * own + place).reshape(matrix.rows, matrix.columns)
    return as_layout(holders.T if use == "right" else holders)


def _mark(fragments: Any, use: str, lanes: int) -> None:
    """Store a fragment whose elements hold their lane's number, and one with their own, from 1."""
    from vulkite import lang

    matrix, dtype = fragments.types[use], fragments.element_type(use)
    own, stride = matrix.rows * matrix.columns // lanes, matrix.columns * dtype.itemsize // 4
    words, lane = 2 * matrix.rows * stride, lang.lane_number(lanes)
    shared = lang.Shared(words, min(stride, 4))
    lang.launch(1, lanes)
    for start, marks in (0, [lane] * own), (words // 2, range(own)):
        values = [lang.as_value(mark + 1, lang.FLOAT) for mark in marks]
        fragments.store(fragments.of_elements(use, values), shared, start, stride)
    lang.barrier()
    result, share = lang.Array(lang.Memory("marks"), np.dtype("int32"), words), words // lanes
    result.write(lane * share, shared.read(lane * share, share))


def _run(step: Step, result: Port, device: Device) -> NDArray[np.generic]:
    program = Program((), (result,), (step,), (), {}, {})
    with closing(SlotPool(program, device, keep_pipelines=False)) as pool:
        return pool.use(lambda slot: slot.recording((), dict).run([])[0])


def as_layout(holders: NDArray[np.int64]) -> FragmentLayout | None:
    """From the number of each position's holder, if a layout can describe them."""
    positions, size = holders.reshape(-1).argsort(), holders.size
    layout = FragmentLayout(tuple(int(positions[1 << bit]) for bit in range(size.bit_length() - 1)))
    if layout.covers(size) and [*holders.flat[layout.positions()]] == [*range(size)]:
        return layout
    return None
