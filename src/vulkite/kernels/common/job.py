"""What the planner hands a kernel, and what it expects of one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from vulkite import sizes
from vulkite.graph.node import Node
from vulkite.kernels.access.output import Output
from vulkite.kernels.access.tensors import VECTOR, Constants, Placeholder, Tensor
from vulkite.sizes import Size
from vulkite.targets import Target


@dataclass(frozen=True)
class Job:
    node: Node
    inputs: list[Tensor]
    out: Output
    constants: Constants
    dtype: str  # Of the products: "fp32", "fp16" or "int8".
    target: Target
    dimensions: Mapping[str, int]  # The values of open dimensions to choose a configuration for.
    producer: "Job | None" = None  # A step that runs in the same dispatch,
    handed: Placeholder | None = None  # and its result, which the epilogue never reads.

    def fed_by(self, source: Tensor) -> "Job":
        """The job, with its inputs reading the producer's result from `source`."""
        assert self.handed is not None
        return replace(self, inputs=[x.given(self.handed, source) for x in self.inputs])

    def estimate(self, size: Size) -> int:
        return max(sizes.evaluate(size, self.dimensions), 1)

    def lanes(self, itemsize: int) -> int:
        """How many neighbouring results of this size one thread takes by default."""
        wanted = max(self.target.thread_bytes // itemsize, VECTOR)
        return sizes.alignment(sizes.round_up(self.node.shape[self.out.axis], VECTOR), wanted)


class Kernel(Protocol):
    def name(self, job: Job) -> str: ...

    def candidates(self, job: Job) -> Sequence[Any]:
        """Every configuration that fits the target, as dataclasses, the likely fastest first."""

    def run(self, job: Job, config: Any) -> None:
        """The kernel itself, to be traced."""


class PairKernel(Kernel, Protocol):
    """One that also runs the job's producer."""

    def suits(self, first: Node, second: Node) -> bool:
        """Whether it can run these two anchors."""

    def pays(self, job: Job) -> bool:
        """Whether the dispatch that it saves is worth the work that it repeats."""
