"""A compiled model as plain data. Sizes are expressions of the inputs' open dimensions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vulkite.errors import InputError
from vulkite.hardware import DeviceInfo
from vulkite.program.structure import arranged
from vulkite.sizes import Condition, Shape, Size, evaluate

MAX_GROUPS = 65_535  # In one dispatch, on any device.
PUSH_CONSTANT_BYTES = 128
MAX_PARAMETERS = PUSH_CONSTANT_BYTES // 4 - 1  # The first group's number comes before them.
IN_RANGE = -(2**63)
TYPES = ("float32", "float16", "int8", "uint8", "int16", "uint16", "int32", "int64", "bool")


@dataclass(frozen=True, eq=False)
class Block:
    """Memory that steps bind as one range."""

    name: str
    role: str  # "input", "output", "activation" or "weights"
    nbytes: Size
    data: NDArray[np.uint8] | None = field(default=None, repr=False)


class Scores(NamedTuple):
    """What an output's values mean, if they are a classifier's."""

    kind: str  # "logits", "probabilities" or "log probabilities"
    never: float = 0.0  # The values that stand for probabilities of 0 and 1.
    surely: float = 1.0


@dataclass(frozen=True)
class Port:
    """An input or an output, which lies in its block in row-major order.

    One that no binding could hold has a block for each band, of these `lengths` along `axis`.
    """

    name: str
    dtype: np.dtype[Any]
    shape: Shape
    blocks: tuple[Block, ...] = field(repr=False)
    axis: int = field(default=0, repr=False)
    lengths: tuple[int, ...] = field(default=(), repr=False)
    # If an input may arrive in parts: a step, and how much of the first axis is read from then on.
    microbatches: tuple[tuple[int, int], ...] = field(default=(), repr=False)
    scores: Scores | None = field(default=None, repr=False)  # A saved file may not say.

    def parts(self) -> list[tuple[Block, Shape]]:
        """Each block, with the shape of what it holds."""
        before, after = self.shape[: self.axis], self.shape[self.axis + 1 :]
        shapes = [(*before, length, *after) for length in self.lengths] or [self.shape]
        return [*zip(self.blocks, shapes, strict=True)]


@dataclass(frozen=True)
class Check:
    """An output of one int64, named for a node: an index outside its axis, or else `IN_RANGE`."""

    port: Port
    size: Size


@dataclass(frozen=True)
class Needs:
    """What a device must have to run a step."""

    features: frozenset[str]
    threads: int
    shared_bytes: int
    bindings: int
    subgroup_size: int  # Zero if any will do.

    def unmet_by(self, device: DeviceInfo) -> list[str]:
        limits = [
            ("threads in a workgroup", self.threads, device.max_threads),
            ("bytes of shared memory", self.shared_bytes, device.max_shared_bytes),
            ("storage buffers", self.bindings, device.max_bindings),
        ]
        unmet = sorted(self.features - set(device.features))
        unmet += [f"{need} {what} (it has {has})" for what, need, has in limits if need > has]
        if self.subgroup_size not in (0, device.subgroup_size):
            unmet.append(f"subgroups of {self.subgroup_size} (it has {device.subgroup_size})")
        return unmet


@dataclass(frozen=True)
class Step:
    """One dispatch."""

    op: str
    dtype: str
    config: dict[str, Any]
    nodes: tuple[str, ...]  # The model's own names for what was fused into this step.
    spirv: bytes = field(repr=False)
    bindings: tuple[Block, ...] = field(repr=False)
    written: int = field(repr=False)  # The binding that it writes; it only reads the others.
    groups: Size = field(repr=False)
    parameters: tuple[Size, ...] = field(repr=False)  # Pushed after the first group's number.
    needs: Needs = field(repr=False)
    operations: Size = field(default=0, repr=False)  # Of arithmetic, roughly.
    trip_count: Size = field(default=0, repr=False)  # Of one thread's loops together, at most.
    # If it reads any binding as a texel buffer: the words in each one's texels, or else zero.
    texels: tuple[int, ...] = field(default=(), repr=False)
    # With open dimensions: steps that do the same, each better from that `load` up.
    variants: tuple[tuple[int, "Step"], ...] = field(default=(), repr=False)

    @property
    def writes(self) -> Block:
        return self.bindings[self.written]

    @property
    def texel_words(self) -> tuple[int, ...]:
        return self.texels or (0,) * len(self.bindings)

    def load(self, dimensions: Mapping[str, int]) -> int:
        return sum(
            evaluate(block.nbytes, dimensions) for block in self.bindings if block.data is None
        )

    def for_size(self, dimensions: Mapping[str, int]) -> "Step":
        load = self.load(dimensions) if self.variants else 0
        return next((step for least, step in reversed(self.variants) if load >= least), self)


@dataclass(frozen=True)
class Program:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    steps: tuple[Step, ...]
    conditions: tuple[Condition, ...]
    metadata: dict[str, str]
    origin: dict[str, Any]  # An ONNX file's producer and the like.
    structure: Any = None  # How the results are nested, if not as one array or a tuple.
    checks: tuple[Check, ...] = ()

    @property
    def results(self) -> tuple[Port, ...]:
        """All that is read back after a run."""
        return (*self.outputs, *(check.port for check in self.checks))

    def checked(self, results: list[Any]) -> list[Any]:
        """The outputs among a run's `results`, unless an index was out of range."""
        if not self.checks:
            return results
        for check, stray in zip(self.checks, results[len(self.outputs) :], strict=True):
            if (index := stray.item()) != IN_RANGE:
                raise InputError(
                    f"With these inputs, {check.port.name} gets the index {index}, "
                    f"which is out of range for a size of {check.size}."
                )
        return results[: len(self.outputs)]

    def arranged(self, results: list[Any]) -> Any:
        if self.structure is not None:
            return arranged(self.structure, results)
        return results[0] if len(results) == 1 else tuple(results)

    def steps_and_variants(self) -> list[Step]:
        return [*self.steps, *(variant for step in self.steps for _, variant in step.variants)]

    def unmet_by(self, device: DeviceInfo) -> list[str]:
        lacking = (
            need for step in self.steps_and_variants() for need in step.needs.unmet_by(device)
        )
        return list(dict.fromkeys(lacking))

    def blocks(self, role: str) -> list[Block]:
        ports = [block for port in self.inputs + self.results for block in port.blocks]
        bound = [block for step in self.steps_and_variants() for block in step.bindings]
        return [block for block in dict.fromkeys(ports + bound) if block.role == role]
