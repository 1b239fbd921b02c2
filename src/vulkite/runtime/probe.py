"""Asking a driver how it rounds fp16, and which lane holds which thread and which matrix element.

Vulkan leaves these to the driver. A kernel that relies on an answer lists it among its needs.
"""

from collections.abc import Callable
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
from vulkite.sizes import Size


@once
def probed(device: Device) -> DeviceInfo:
    """What the device reports, with the answers as more features."""
    info = device.info
    entry = cache.path_of("probes", info, device.physical.cache_uuid)
    if (found := cache.read(entry)) is None:
        found = "\n".join([*_rounding(device), *_shuffles(device), *_layouts(device)]).encode()
        cache.write(entry, found)
    return replace(info, features=(*info.features, *found.decode().splitlines()))


def _rounding(device: Device) -> list[str]:
    """Each sum is a quarter or three quarters of the way from one fp16 number to the next."""
    from vulkite import lang

    if hardware.HALF_FLOATS not in device.info.features:
        return []
    terms, factors, totals = operands = np.array(
        [[1, 3, -1, -3], [2**-12] * 4, [1, 1, -1, -1]], np.float16
    )

    def multiply_add(words: lang.Array, thread: Size) -> lang.Value:
        pairs = (lang.as_half2(words.read(2 * i + thread)[0]) for i in range(3))
        return lang.bitcast(lang.multiply_add(*pairs), lang.INT)

    sums = _on_each_thread(multiply_add, operands, 2, device).view(np.float16)
    return [hardware.PROBED_FP16] * np.array_equal(sums, totals + terms * factors)


def _shuffles(device: Device) -> list[str]:
    """Whether neighbouring threads are neighbouring lanes of a subgroup."""
    from vulkite import lang

    info, threads = device.info, np.arange(64, dtype=np.int32)
    if (
        hardware.SUBGROUP_SHUFFLE not in info.features
        or info.subgroup_size < hardware.SHUFFLING_THREADS
    ):
        return []
    flips = threads // hardware.SHUFFLING_THREADS

    def partner(words: lang.Array, thread: Size) -> lang.Value:
        return lang.from_neighbour(lang.as_value(thread), words.read(thread)[0])

    partners = _on_each_thread(partner, flips, len(threads), device)
    return [hardware.SHUFFLES] * np.array_equal(partners, threads ^ flips)


def _on_each_thread(
    function: Callable[[Any, Size], Any], data: NDArray[Any], threads: int, device: Device
) -> NDArray[np.generic]:
    """The word that `function` makes of the words of `data`, for each thread of one workgroup."""
    from vulkite import lang

    word = np.dtype("int32")

    def kernel() -> None:
        _, thread = lang.launch(1, threads)
        result = function(lang.Array(lang.Memory("data"), word, data.nbytes // 4), thread)
        lang.Array(lang.Memory("results"), word, threads).write(thread, [result])

    padded = np.pad(data.reshape(-1).view(np.uint8), (0, -data.nbytes % lang.VECTOR_BYTES))
    blocks = Block("data", "weights", len(padded), padded), Block("results", "output", 16 * threads)
    needs, spirv = Needs(frozenset(), threads, 0, 2, 0), lang.trace(kernel).spirv
    step = Step("probe", "int32", {}, ("a probe",), spirv, blocks, 1, 1, (), needs)
    return _run(step, Port("results", word, (threads,), blocks[1:]), device)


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
