"""Kernels that only multiply, or only copy, to show the most that a device can do."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from vulkite import lang
from vulkite.graph.node import INT32
from vulkite.kernels.common.arithmetic import Arithmetic, arithmetic_named
from vulkite.lang import Value
from vulkite.lang.ir import HALF2
from vulkite.sizes import Size
from vulkite.targets import Target

THREADS = 128
_CHAINS, _UNROLLED, _TRIPS = 16, 8, 64
_COPIED_BYTES = THREADS * lang.VECTOR_BYTES  # By one workgroup.


class Peak(NamedTuple):
    """A kernel that reads one buffer and writes another, for a given number of workgroups."""

    kernel: Callable[[Size], None]
    work: int  # Of one workgroup: operations, or bytes.
    nbytes: int = 0  # That each workgroup needs in both buffers, if they do not share a few.


def peaks(target: Target) -> dict[str, Peak]:
    """By name: "memory", or the type that is multiplied, and then how."""
    device, found = target.device, {"memory": Peak(_copy, 2 * _COPIED_BYTES, _COPIED_BYTES)}
    ways = {"fp32": "fp32"}
    ways |= {"fp16": "fp16"} if device.rounds_halves else {}
    ways |= {"int8": "dot"} if device.fast_dot else {}
    for dtype, name in ways.items():
        arithmetic = arithmetic_named(name, target, is_signed=device.fast_dot == "signed")
        products = arithmetic.sums_in_a_register * arithmetic.terms_in_a_register
        operations = 2 * products * _CHAINS * _UNROLLED * _TRIPS * THREADS
        found[dtype] = Peak(partial(_multiply, arithmetic), operations)
    for dtype in ("fp16", "int8") if target.use_matrices else ():
        if shape := device.matrix_shape(dtype):
            products = int(np.prod(shape)) * THREADS // device.subgroup_size * _UNROLLED * _TRIPS
            found[f"{dtype} matrices"] = Peak(partial(_matrices, dtype, shape), 2 * products)
    return found


def _words(name: str, count: Size) -> lang.Array:
    return lang.Array(lang.Memory(name), INT32, count)


def _copy(groups: Size) -> None:
    group, thread = lang.launch(groups, THREADS)
    word, count = 4 * (group * THREADS + thread), 4 * groups * THREADS
    values = _words("source", count).read(word, 4)
    _words("result", count).write(word, values)


def _multiply(arithmetic: Arithmetic, groups: Size) -> None:
    """Each sum is its own operand, so that no product can be worked out beforehand."""
    _, thread = lang.launch(groups, THREADS)
    words, type = _words("source", 2 * THREADS).read(thread, _CHAINS + 1), arithmetic.zero().type
    weight, *sums = (lang.as_half2(x) if type == HALF2 else lang.bitcast(x, type) for x in words)

    def trip(_: Size, sums: list[Value]) -> list[Value]:
        for _ in range(_UNROLLED):
            sums = [arithmetic.multiply_add(total, weight, total) for total in sums]
        return sums

    results = [lang.bitcast(total, lang.INT) for total in lang.fold(_TRIPS, sums, trip)]
    _words("result", THREADS).write(thread, [sum(results[1:], results[0])])


def _matrices(dtype: str, shape: tuple[int, int, int], groups: Size) -> None:
    _, thread = lang.launch(groups, THREADS)
    fragments, shared = lang.Fragments(dtype, shape), lang.Shared(4 * THREADS * _UNROLLED, 4)
    shared.write(4 * thread, _words("source", 4 * THREADS).read(4 * thread, 4))
    lang.barrier()
    left, right = (fragments.load(use, shared, 0, 16) for use in ("left", "right"))
    starts = [fragments.zeros()]
    while len(starts) < _UNROLLED:  # Equal sums would be worked out once.
        starts.append(fragments.multiply_add(left, right, starts[-1]))
    sums = lang.fold(
        _TRIPS, starts, lambda _, old: [fragments.multiply_add(left, right, x) for x in old]
    )
    lang.barrier()
    for number, total in enumerate(sums):
        fragments.store(total, shared, 4 * THREADS * number, 16)
    lang.barrier()
    _words("result", 4 * THREADS).write(4 * thread, shared.read(4 * thread * _UNROLLED, 4))
