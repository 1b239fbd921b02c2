"""Where a tensor's elements lie in its storage."""

import math
from typing import NamedTuple, Self

import torch


class Layout(NamedTuple):
    """The arguments of `as_strided`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, x: torch.Tensor) -> Self:
        return cls(tuple(x.shape), x.stride(), int(x.storage_offset()))

    @property
    def order(self) -> list[int]:
        """The axes, from the outermost in memory."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    @property
    def span(self) -> int:
        """How many elements there are from the first to the last, gaps included."""
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))

    @property
    def is_nested(self) -> bool:
        """Whether each axis steps over all the axes inside it, so that no two elements meet."""
        inside = 1
        for axis in reversed(self.order):
            if self.shape[axis] > 1 and self.strides[axis] < inside:
                return False
            inside += (self.shape[axis] - 1) * self.strides[axis]
        return True

    @property
    def is_dense(self) -> bool:
        return self.is_nested and self.span == math.prod(self.shape)


def unexpanded(x: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """Without the repeats along each axis whose stride is zero."""
    for axis, stride in enumerate(strides):
        if stride == 0 and x.shape[axis] > 1:
            x = x.narrow(axis, 0, 1)
    return x


def is_wrapper(x: torch.Tensor) -> bool:
    """Whether it has no storage of its own, but holds other tensors, as a quantized weight does."""
    return hasattr(x, "__tensor_flatten__")
