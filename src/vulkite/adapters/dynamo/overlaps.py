"""Inputs that share memory with one that the graph writes to.

Each such group goes to the GPU as one flat tensor, of which its members are views. torch's
functionalization then carries a write through one member to all the others.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from vulkite.adapters.dynamo.strides import Layout, is_wrapper, unexpanded
from vulkite.errors import UnsupportedError


class Overlap(NamedTuple):
    length: int
    dtype: torch.dtype
    members: tuple[tuple[int, Layout], ...]  # Each with its position among the inputs.

    def joined(self, args: Sequence[Any]) -> torch.Tensor:
        """A copy, as the members may have storages of their own, such as two from NumPy."""
        flat = torch.zeros(self.length, dtype=self.dtype, device=args[self.members[0][0]].device)
        for position, layout in self.members:
            source = unexpanded(args[position].detach(), layout.strides)
            unexpanded(flat.as_strided(*layout), layout.strides).copy_(source)
        return flat


def find(written: Collection[int], args: Sequence[Any]) -> tuple[Overlap, ...]:
    """Dynamo does not guard on shared memory, so each call has to look."""
    if not written:
        return ()
    ranges = [
        (x.data_ptr(), x.nbytes if x.is_contiguous() else Layout.of(x).span * x.itemsize, position)
        for position, x in enumerate(args)
        if isinstance(x, torch.Tensor) and not is_wrapper(x) and x.numel()
    ]
    groups: list[list[int]] = []
    end = 0
    for start, nbytes, position in sorted(ranges):
        if start >= end:
            groups.append([])
        groups[-1].append(position)
        end = max(end, start + nbytes)
    return tuple(
        _overlap(group, args)
        for group in sorted(group for group in groups if len(group) > 1)
        if any(position in written for position in group)
    )


def _overlap(group: list[int], args: Sequence[Any]) -> Overlap:
    first, members = args[group[0]], []
    for position in group:
        x = args[position]
        offset, rest = divmod(x.data_ptr() - first.data_ptr(), x.itemsize)
        if rest or x.dtype != first.dtype:
            raise UnsupportedError(
                f"An input is changed in place, and its memory is read as both {first.dtype} and "
                f"{x.dtype}. Pass a clone() of one of them."
            )
        members.append((position, Layout(tuple(x.shape), x.stride(), offset)))
    length = max(layout.offset + layout.span for _, layout in members)
    return Overlap(length, first.dtype, tuple(members))


def _is_flat(x: torch.Tensor) -> bool:
    return x.stride() == (1,) and not x.storage_offset()


def _read(flat: torch.Tensor, shape: Any, strides: Any, offset: int | None = None) -> Any:
    if not _is_flat(flat):
        return NotImplemented
    index = torch.full((), offset or 0, device=flat.device)
    for size, stride in zip(shape, strides):
        index = index[..., None] + torch.arange(size, device=flat.device) * stride
    return flat[index.reshape(-1)].reshape(shape)


def _write(
    flat: torch.Tensor, new: torch.Tensor, shape: Any, strides: Any, offset: int | None = None
) -> Any:
    """Each element of `flat` works out which element of `new` lands on it, if any does."""
    layout = Layout(shape, strides, offset or 0)
    if not (_is_flat(flat) and layout.is_nested):
        return NotImplemented
    rest = torch.arange(len(flat), device=flat.device) - layout.offset
    hit, index = rest >= 0, torch.zeros_like(rest)
    for axis in (axis for axis in layout.order if shape[axis] > 1):
        step, rest = rest // strides[axis], rest % strides[axis]
        hit = hit & (step < shape[axis])
        index = index * shape[axis] + step.clamp(0, shape[axis] - 1)
    return torch.where(hit & (rest == 0), new.permute(layout.order).reshape(-1)[index], flat)


# A program has no strides, so the members' views become lookups.
DECOMPOSITIONS: dict[Any, Any] = {
    torch.ops.aten.as_strided.default: _read,
    torch.ops.aten.as_strided_scatter.default: _write,
}
