"""Asking a driver which lane holds which element of a cooperative matrix.

Vulkan leaves that to the driver. A kernel that relies on the answer lists it among its needs.
"""

from contextlib import closing
from dataclasses import replace
from functools import cache as once
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vulkite import cache
from vulkite.hardware import DeviceInfo, FragmentLayout, MatrixLayouts
from vulkite.program import Block, Needs, Port, Program, Step
from vulkite.runtime.device import Device
from vulkite.runtime.slots import SlotPool


@once
def probed(device: Device) -> DeviceInfo:
    """What the device reports, with the layouts of its fp16 matrices as one more feature."""
    info = device.info
    if not (shape := info.matrix_shape("fp16")):
        return info
    entry = cache.path_of("layouts", info, device.physical.cache_uuid)
    if (found := cache.read(entry)) is None:
        left, right, total = (_layout(device, shape, use) for use in ("left", "right", "sum"))
        layouts = MatrixLayouts(left, right, total) if left and right and total else None
        found = layouts.feature(shape).encode() if layouts else b""
        cache.write(entry, found)
    return replace(info, features=(*info.features, *found.decode().splitlines()))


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
    lane, place = _run(Program((), (port,), (step,), (), {}, {}), device).astype(int) - 1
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


def _run(program: Program, device: Device) -> NDArray[np.generic]:
    with closing(SlotPool(program, device, keep_pipelines=False)) as pool:
        return pool.use(lambda slot: slot.recording((), dict).run([])[0])


def as_layout(holders: NDArray[np.int64]) -> FragmentLayout | None:
    """From the number of each position's holder, if a layout can describe them."""
    positions, size = holders.reshape(-1).argsort(), holders.size
    layout = FragmentLayout(tuple(int(positions[1 << bit]) for bit in range(size.bit_length() - 1)))
    if layout.covers(size) and [*holders.flat[layout.positions()]] == [*range(size)]:
        return layout
    return None
