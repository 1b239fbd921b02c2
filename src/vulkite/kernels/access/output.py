"""Where a kernel's results go: through the fused ops after it, and into a buffer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from vulkite import lang, sizes
from vulkite.graph import ops
from vulkite.graph.node import Node
from vulkite.kernels.access.computed import reshaped
from vulkite.kernels.access.tensors import (
    VECTOR,
    Index,
    Placeholder,
    Stored,
    Tensor,
    Uniform,
    lane_exists,
    moved,
)
from vulkite.lang import Truth, Value

# From a run of a kernel's results, and its index, to what should take its place.
Mend = Callable[[Index, Sequence[Value]], list[Value]]


@dataclass(frozen=True, eq=False)
class Output:
    """`final` is computed from `result`, with the `views` that lie between them, and is stored.

    A kernel writes runs along its result's `axis`.
    """

    result: Placeholder
    axis: int
    views: Sequence[Node]
    final: Tensor
    stored: Stored
    reads: int  # How many stored tensors the fused ops read, such as a residual.
    mend: Mend | None = None

    @property
    def itemsize(self) -> int:
        return self.stored.dtype.itemsize

    def write(self, index: Index, values: Sequence[Value], valid: Truth = True) -> None:
        """Store an aligned run of a multiple of `VECTOR`, or the part of it that exists."""
        extent = sizes.round_up(self.result.shape[self.axis], VECTOR)
        # Views keep only single vectors in one piece.
        lanes = self.stored.longest_run(
            sizes.alignment(extent, VECTOR if self.views else len(values))
        )
        for start in range(0, len(values), lanes):
            first = moved(index, self.axis, start)
            place, kept = self._forward(first)
            exists = lang.within(first[self.axis] // lanes, extent // lanes)
            with lang.when(lang.all_of(valid, exists, kept)):
                run = values[start : start + lanes]
                results = self.finished(place, self.mend(first, run) if self.mend else run)
                self.stored.array.write(self.stored.position(place), results)

    def prefetch(self, index: Index, count: int) -> None:
        """Start the loads that writing this run will need, so that they overlap other work."""
        place, _ = self._forward(index)
        zero = lang.constant(0, lang.register_type(self.result.dtype))
        self.finished(place, [zero] * (VECTOR if self.views else count))

    def _forward(self, index: Index) -> tuple[Index, Truth]:
        kept: Truth = True
        for view in self.views:
            if isinstance(view.op, ops.Reshape):
                index = reshaped(index, view.inputs[0].shape, view.shape)
            elif isinstance(view.op, ops.Transpose):
                index = [index[axis] for axis in view.op.order]
            else:
                axis = ops.Narrow.of(view).axis
                index = moved(index, axis, -ops.Narrow.of(view).start)
                kept = lang.all_of(kept, lang.within(index[axis], view.shape[axis]))
        return index, kept

    def finished(self, index: Index, values: Sequence[Value]) -> list[Value]:
        """A run after the fused ops. `index` is that of the stored tensor."""
        axis = self.stored.axis
        assert axis is not None
        finished = []
        for lane, result in enumerate(values):
            exists = lane_exists(index[axis], lane, self.stored.shape[axis], len(values))
            zero = lang.constant(0, lang.register_type(self.stored.dtype))
            value = zero if exists is False else self._final(moved(index, axis, lane), result)
            finished.append(lang.select(exists, value, zero))
        return finished

    def _final(self, index: Index, result: Value) -> Value:
        source = Uniform(self.result.shape, self.result.dtype, result)
        return self.final.given(self.result, source).at(index)
