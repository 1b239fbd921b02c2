"""Noticing that weights have changed since they were compiled in."""

import ctypes
from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Any

import torch

from vulkite.adapters.dynamo.strides import Layout, is_wrapper
from vulkite.importers import require_extra

_hash = require_extra("xxhash", "torch").xxh3_64_intdigest

# A weight that changes this soon after the last change is passed as an input from then on...
_RESTLESS_CALLS = 16
# ...until there has been no change for this long.
_SETTLED_CALLS = 1000


def checksums(parameters: list[Any], buffers: list[Any]) -> list[Hashable]:
    """Of the bytes themselves, since fused optimizers and `.data` bypass torch's version count."""
    return [*map(_checksum, parameters + buffers)]


def _checksum(x: Any) -> Hashable:
    if is_wrapper(x):
        return tuple(_checksum(getattr(x, name)) for name in x.__tensor_flatten__()[0])
    if x.is_meta:  # Compiling refuses it.
        return None
    if not (x.is_cpu and (x.is_contiguous() or Layout.of(x).is_dense)):
        x = x.detach().cpu().contiguous()
    # `numpy()` is slower, lacks some types, and would bar the storage from being resized.
    digest = _hash((ctypes.c_char * x.nbytes).from_address(x.data_ptr()))
    return digest, x.stride(), x.dtype  # torch 2.11 skips its guards on those for a parameter.


def addresses(parameters: list[Any], buffers: list[Any]) -> list[Hashable]:
    """For freezing. It still has to see a buffer that the module changes beyond a graph break."""
    try:
        versions = [*map(attrgetter("_version"), buffers)]
    except RuntimeError:  # A tensor that was made in inference mode has none.
        versions = [_checksum(x) if x.is_inference() else x._version for x in buffers]
    address = torch.Tensor.data_ptr
    return [*map(address, parameters), *zip(map(address, buffers), versions)]


class Watch:
    """The history of one module's weights, which are known by their positions among the inputs."""

    def __init__(self, positions: list[int]) -> None:
        self._positions = positions
        self.restless: set[int] = set()
        self._seen: list[Hashable] = []
        self._calls_since_change = _RESTLESS_CALLS
        self._hold_all = False

    def outdates(self, now: list[Hashable], args: Sequence[Any]) -> bool:
        """Whether earlier programs must go, given the weights' fingerprints in this call."""
        self._calls_since_change += 1
        seen, self._seen = self._seen, now
        if not seen or seen == now:
            settled = bool(self.restless) and self._calls_since_change > _SETTLED_CALLS
            if settled:
                self.restless = set()
            return settled
        changed = {at for at, old, new in zip(self._positions, seen, now) if old != new}
        changed -= self.restless
        if self._calls_since_change <= _RESTLESS_CALLS and not self._hold_all:
            self.restless |= {at for at in changed if not is_wrapper(args[at])}
        self._calls_since_change = 0
        return bool(changed)

    def lose(self, position: int) -> None:
        """Its memory is gone, so whatever takes its place is a change, even if it is equal."""
        self._seen[self._positions.index(position)] = None

    def hold_all(self) -> None:
        """For a graph that needs its weights to be constants."""
        self.restless, self._hold_all = set(), True
