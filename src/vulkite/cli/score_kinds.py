"""What kind of scores a program's output holds, read off the shaders that compute it.

Only a shader shows what was fused into its step, and it does so in every saved program.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Literal, NamedTuple

import numpy as np

from vulkite.lang import spirv_codes as codes
from vulkite.lang.spirv_codes import Decoration, Op
from vulkite.program import Block, Port, Program, Step

_STEPS_BACK = 8  # More than lie between any classifier's activation and its output.
_HEADER_WORDS = 5
_ROUNDING = 0.01  # What fp16 and quantizing may add to a bound.
_NAMES = {
    (isinstance(code, codes.Extended), int(code)): name
    for name, entry in codes.OPERATIONS.items()
    for code in (entry.values() if isinstance(entry, dict) else [entry])
} | {(False, Op.CompositeExtract): "extract"}
_MEANS, _POSITIVE = ("reduce", "avg_pool2d"), {"positive", "sum of positives"}
# These round, pack or unpack their first operand.
_KEEPING = {"bitcast", "convert", "narrow", "round", "extract", "pack_halves", "unpack_halves"}
_KEEPING |= {"and", "signed_field", "unsigned_field", "shift_left", "unsigned_shift_right"}


class Scores(NamedTuple):
    """`gain * x + offset`, where `x` is of this kind."""

    kind: Literal["probability", "log probability", "positive", "sum of positives", "logarithm"]
    gain: float = 1.0
    offset: float = 0.0

    def is_plain(self, kind: str) -> bool:
        return self.kind == kind and abs(self.gain - 1) + abs(self.offset) < _ROUNDING

    def is_fraction(self) -> bool:
        """Whether it lies from 0 to 1, as a mean of probabilities or a complement does too."""
        low, high = _bounds(self)
        return self.kind == "probability" and low > -_ROUNDING and high < 1 + _ROUNDING


Meaning = Scores | float | None  # A number is a constant, and None could be anything.


def scores_of(program: Program, output: Port) -> Scores | None:
    needed = set(output.blocks)
    for _ in range(_STEPS_BACK - 1):
        needed |= {block for s in program.steps if s.writes in needed for block in s.bindings}
    blocks: dict[Block, Meaning] = {}
    for step in program.steps:
        if step.writes in needed:
            for stored in _stores(step, blocks):
                blocks[step.writes] = _either(blocks.get(step.writes, stored), stored)
    meaning = reduce(_either, map(blocks.get, output.blocks))
    return meaning if isinstance(meaning, Scores) else None


def _instructions(spirv: bytes) -> Iterator[tuple[int, list[int]]]:
    words, at = np.frombuffer(spirv, "<u4").tolist(), _HEADER_WORDS
    while at < len(words):
        length, opcode = divmod(words[at], 1 << 16)
        yield opcode, words[at + 1 : at + length]
        at += max(length, 1)


def _stores(step: Step, blocks: dict[Block, Meaning]) -> Iterator[Meaning]:
    """What the step writes to its block. A loop counts as one turn."""
    values: dict[int, Meaning] = {}  # By id. A variable has what was last stored in it.
    variables: dict[int, int] = {}  # By the id of a pointer into one.
    floats, written = set(), None
    for opcode, operands in _instructions(step.spirv):
        match opcode, operands:
            case Op.Decorate, [variable, Decoration.Binding, binding]:
                values[variable] = blocks.get(step.bindings[binding])
                written = variable if binding == step.written else written
            case Op.TypeFloat, [result, 32]:
                floats.add(result)
            case Op.Constant, [type, result, word]:
                values[result] = float(np.uint32(word).view("f4" if type in floats else "i4"))
            case Op.AccessChain, [_, result, variable, *_]:
                variables[result] = variable
            case Op.Load, [_, result, pointer, *_]:
                values[result] = values.get(variables.get(pointer, pointer))
            case Op.Store, [pointer, value, *_]:
                values[variables.get(pointer, pointer)] = values.get(value)
                if variables.get(pointer) == written:
                    yield values.get(value)
            case (Op.ExtInst, [_, result, _, code, *args]) | (code, [_, result, *args]):
                if name := _NAMES.get((opcode == Op.ExtInst, code)):
                    values[result] = _apply(name, [*map(values.get, args)], step.op)


def _apply(name: str, args: Sequence[Meaning], kernel: str) -> Meaning:
    return _activation(name, args, kernel) or _arithmetic(name, args)


def _activation(name: str, args: Sequence[Meaning], kernel: str) -> Scores | None:
    """The instructions that make scores of a new kind."""
    match name, args:
        case "exp", [Scores() as x] if x.is_plain("log probability"):
            return Scores("probability")
        case ("exp", _) | ("max", [None, 0]):
            return Scores("positive")
        case "add", [Scores(first, 1, 0), Scores(second, 1, 0)] if {first, second} <= _POSITIVE:
            return Scores("sum of positives")
        case "div", [Scores("positive", 1, 0), Scores("sum of positives", 1)]:
            return Scores("probability")
        case "div", [1 | Scores("positive", 1, 0), Scores("positive", 1, 1)]:  # A sigmoid.
            return Scores("probability")
        case "min", [Scores("positive", 1, 0), 1]:  # A hard sigmoid.
            return Scores("probability")
        case "mul", [Scores("positive"), _] if kernel == "softmax":
            return Scores("probability")
        case "mul", [Scores() as x, Scores() as y] if x.is_fraction() and y.is_fraction():
            return Scores("probability")
        case "add", [Scores("probability") as x, Scores("probability")] if kernel in _MEANS:
            return x  # Loops hide the number of terms, which a mean then divides by.
        case "log", [Scores() as x] if x.is_fraction():
            return Scores("log probability")
        case ("log", _) | ("select", [_, None, Scores("logarithm")]):  # The latter is log1p.
            return Scores("logarithm")
        case "sub", [_, Scores("logarithm", 1, 0)] if kernel == "log_softmax":
            return Scores("log probability")
    return None


def _arithmetic(name: str, args: Sequence[Meaning]) -> Meaning:
    """The instructions that keep their operand's kind."""
    match name, args:
        case "bitcast", [Scores() as rounded] if 2**23 < rounded.offset < 2**24:
            # Adding so much rounds a float, whose low bits then count whole numbers.
            return rounded._replace(offset=int(np.float32(rounded.offset).view(np.int32)))
        case _, [x, *_] if name in _KEEPING:
            return x
        case ("less", [0x7F800000, x]) | ("select", [x, 0x7E00, _]):
            return x  # Rounding to fp16 in integers ends with this test for NaN.
        case "is_nan", _:
            return np.nan
        case "select", [float(test), _, x] if np.isnan(test):  # This only lets NaN through.
            return x
        case "or", [Scores() as signed, None]:  # Rounding to fp16 joins its sign to a new size.
            return signed
        case ("select", [_, a, b]) | ("insert_field" | "or" | "min" | "max", [a, b, *_]):
            return _either(a, b)
        case "construct", _:
            return reduce(_either, args)
        case "div", [x, float(divisor)] if divisor:
            return _product(x, 1 / divisor)
        case "mul", [a, b]:
            return _product(a, b)
        case "neg", [x]:
            return _product(x, -1.0)
        case "add", [a, b]:
            return _sum(a, b)
        case "sub", [a, b]:
            return _sum(a, _product(b, -1.0))
        case "fma", [a, b, c]:
            return _sum(_product(a, b), c)
    return None


def _bounds(x: Scores) -> list[float]:
    return sorted([x.offset, x.offset + x.gain])


def _either(a: Meaning, b: Meaning) -> Meaning:
    """A constant beside scores is padding, or a limit."""
    if isinstance(a, Scores) and isinstance(b, Scores) and a.kind == b.kind and a != b:
        low, *_, high = sorted(_bounds(a) + _bounds(b))
        return Scores(a.kind, high - low, low)
    return a if a == b or isinstance(b, float) else b if isinstance(a, float) else None


def _sum(a: Meaning, b: Meaning) -> Meaning:
    a, b = (b, a) if isinstance(a, float) else (a, b)
    if a is not None and isinstance(b, float):
        return a._replace(offset=a.offset + b) if isinstance(a, Scores) else a + b
    if isinstance(a, Scores) and isinstance(b, Scores) and a.kind == b.kind == "probability":
        low, high = np.add(_bounds(a), _bounds(b)).tolist()
        return Scores("probability", high - low, low)
    return None


def _product(a: Meaning, b: Meaning) -> Meaning:
    a, b = (b, a) if isinstance(a, float) else (a, b)
    if a is not None and isinstance(b, float):
        return Scores(a.kind, a.gain * b, a.offset * b) if isinstance(a, Scores) else a * b
    return None
