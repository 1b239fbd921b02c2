"""Declaring in a shader that NaN, infinities and the sign of zero matter.

Otherwise a driver may assume that there are none, and drop NaN tests and -inf masks. This works on
the binary, so that a program planned for a GPU without the mode still gets it where it runs.
"""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from vulkite import hardware

_FEATURES = {16: hardware.KEEPS_FP16_NAN, 32: hardware.KEEPS_FP32_NAN}
_HEADER_WORDS = 5
_EXTENSION, _ENTRY_POINT, _EXECUTION_MODE, _CAPABILITY = 10, 15, 16, 17
_TYPE_FLOAT, _FUNCTION = 22, 54
_PRESERVE_MODE, _PRESERVE_CAPABILITY = 4461, 4466  # SignedZeroInfNanPreserve
_NAME = np.frombuffer(b"SPV_KHR_float_controls\0\0", "<u4").tolist()


def keeping_nan(spirv: bytes, available: Collection[str]) -> tuple[bytes, set[str]]:
    """The shader with the mode for each float type in it that may have it, and the features used.

    Unlike the rounding and denormal modes, this one is always independent between widths.
    """
    words = np.frombuffer(spirv, "<u4", len(spirv) // 4)
    head = [*_declarations(words)]
    floats = [line[2] for line in head if len(line) > 2 and _opcode(line) == _TYPE_FLOAT]
    widths = [bits for bits in floats if _FEATURES.get(bits) in available]
    entries = [line[2] for line in head if len(line) > 2 and _opcode(line) == _ENTRY_POINT]
    if not (widths and entries):
        return spirv, set()
    rest = spirv[4 * (_HEADER_WORDS + sum(map(len, head))) :]
    wanted = [(_CAPABILITY, _CAPABILITY, [_PRESERVE_CAPABILITY]), (_CAPABILITY, _EXTENSION, _NAME)]
    wanted += [(_ENTRY_POINT, _EXECUTION_MODE, [entries[0], _PRESERVE_MODE, n]) for n in widths]
    for after, opcode, operands in wanted:
        if (line := [(1 + len(operands)) << 16 | opcode, *operands]) not in head:
            last = max((i for i, other in enumerate(head) if _opcode(other) == after), default=-1)
            head.insert(last + 1, line)
    joined = np.array([word for line in head for word in line], "<u4").tobytes()
    return spirv[: 4 * _HEADER_WORDS] + joined + rest, {_FEATURES[bits] for bits in widths}


def _opcode(instruction: Sequence[int]) -> int:
    return instruction[0] & 0xFFFF


def _declarations(words: np.typing.NDArray[np.uint32]) -> Iterator[list[int]]:
    """The instructions before the first function."""
    at = _HEADER_WORDS
    while at < len(words):
        length, opcode = divmod(int(words[at]), 1 << 16)
        if opcode == _FUNCTION or not length:
            return
        yield words[at : at + length].tolist()
        at += length
