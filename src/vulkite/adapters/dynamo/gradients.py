"""Making `backward` fail where it would otherwise skip the compiled part."""

from collections.abc import Sequence
from typing import Any

import torch

from vulkite.errors import UsageError


class NoGradientError(UsageError, RuntimeError):
    """A `RuntimeError` too, as autograd's own are."""


class VulkiteInference(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, results: list[torch.Tensor], *sources: torch.Tensor) -> Any:
        # Arriving in a list, they count as new tensors, which may be changed in place later.
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise NoGradientError(
            "Vulkite computes no gradients, but an input or parameter of the compiled part "
            "requires one. Call that part under torch.no_grad(), or freeze it with "
            "requires_grad_(False) and detach() its inputs."
        )


def refusing_backward(results: list[torch.Tensor], args: Sequence[Any]) -> Sequence[torch.Tensor]:
    """`results`, with a history that leads to whichever of `args` require a gradient."""
    sources = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]
    with torch.enable_grad():
        tracked: Sequence[torch.Tensor] = VulkiteInference.apply(
            results, *sources or [torch.empty(0, requires_grad=True)]
        )
    return tracked
