"""Choosing, and if need be compiling, the program for each call of a graph."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.convert_frame import compile_lock

from vulkite.adapters.dynamo import effects, layers, overlaps
from vulkite.adapters.dynamo.variant import Variant
from vulkite.adapters.dynamo.weights import Watch, addresses, checksums
from vulkite.api.model import Model
from vulkite.errors import UnsupportedError

_RECENT_VARIANTS = 8


class _Instance:
    """One module's programs. Dynamo gives all modules of the same structure the same graph."""

    def __init__(self, weights: list[int]) -> None:
        self.watch = Watch(weights)
        self.variants: OrderedDict[Hashable, Variant] = OrderedDict()
        self._references: dict[int, weakref.ref[Any]] = {}

    def depend_on(self, weights: dict[int, torch.Tensor]) -> None:
        """Free the programs with any of these. `swap_tensors` allows no reference to the tensor."""
        for position, weight in weights.items():
            on_death = partial(self._lose, position)
            self._references[position] = weakref.ref(weight.untyped_storage(), on_death)

    def forget(self) -> None:
        self.variants, self._references = OrderedDict(), {}

    def _lose(self, position: int, _: object) -> None:
        self.watch.lose(position)
        self.variants = OrderedDict()


class CompiledGraph:
    """`weights` has an entry for each input: an example if it is a weight, or else None.

    With `by_layer`, how the graph is compiled depends on which layer calls it.
    """

    def __init__(
        self,
        module: torch.fx.GraphModule,
        weights: Sequence[torch.Tensor | None],
        compile: Callable[..., Model],
        freezing: bool,
        by_layer: bool,
    ) -> None:
        self._module, self._compile, self._by_layer = module, compile, by_layer
        self._fingerprints = addresses if freezing else checksums
        self._inputs = [at for at, x in enumerate(weights) if x is None]
        self._parameters = [at for at, x in enumerate(weights) if isinstance(x, torch.nn.Parameter)]
        self._buffers = sorted({*range(len(weights))} - {*self._inputs, *self._parameters})
        self._written: set[int] = set()  # By any variant so far.
        self._instances: dict[Hashable, _Instance] = {}
        self._lock = threading.Lock()

    def run(self, *args: Any) -> list[Any]:
        with self._lock:
            variant = self._variant(args)
        return variant(args)

    def _variant(self, args: Sequence[Any]) -> Variant:
        parameters = [args[at] for at in self._parameters]
        instance = self._instance((*map(id, parameters), self._by_layer and layers.place().path))
        fingerprints = self._fingerprints(parameters, [args[at] for at in self._buffers])
        if instance.watch.outdates(fingerprints, args):
            instance.forget()
        variants, key = instance.variants, self._key(args)
        if key not in variants:
            with compile_lock:  # torch's tracers keep their state in globals.
                observed = effects.observe(self._module.forward, args)
                if changed := {*observed.written, *observed.rebound} - self._written:
                    self._start_over(changed)
                    return self._variant(args)
                if len(variants) == _RECENT_VARIANTS:
                    variants.popitem(last=False)
                variant = self._compiled(args, observed, instance)
            variants = instance.variants  # The collector may have had it forget meanwhile.
            variants[key] = variant
        variants.move_to_end(key)
        return variants[key]

    def _instance(self, ids: Hashable) -> _Instance:
        if (instance := self._instances.get(ids)) is None:
            self._instances = {key: each for key, each in self._instances.items() if each.variants}
            instance = self._instances[ids] = _Instance(self._parameters + self._buffers)
        return instance

    def _key(self, args: Sequence[Any]) -> Hashable:
        forms = [_form(args[at]) for at in self._inputs]
        if torch.is_grad_enabled():  # torch 2.11 misses a parameter that is frozen or thawed.
            forms += [getattr(x, "requires_grad", False) for x in args]
        return *forms, overlaps.find(self._written, args)

    def _start_over(self, written: set[int]) -> None:
        """A weight that the graph itself changes, such as a counter, is an input like any other."""
        self._written |= written
        self._inputs = sorted({*self._inputs, *written})
        self._parameters = [at for at in self._parameters if at not in written]
        self._buffers = [at for at in self._buffers if at not in written]
        while self._instances:
            self._instances.popitem()[1].forget()

    def _compiled(
        self, args: Sequence[Any], observed: effects.Effects, instance: _Instance
    ) -> Variant:
        weights = {*self._parameters, *self._buffers} - instance.watch.restless
        numbers = {at for at in self._inputs if _is_number(args[at])} - self._written
        shared = overlaps.find(observed.written, args)
        instance.depend_on({at: args[at] for at in weights})
        function = layers.Named(self._module, layers.place().path).run
        try:
            return Variant(function, args, weights | numbers, observed, shared, self._compile)
        except UnsupportedError:
            if not instance.watch.restless:
                raise
        instance.watch.hold_all()
        return self._compiled(args, observed, instance)


def _is_number(x: Any) -> bool:
    """NumPy's floats arrive as tensors, of a type that only a constant may have."""
    return not isinstance(x, torch.Tensor) or (x.dtype == torch.float64 and x.ndim == 0)


def _form(x: Any) -> Hashable:
    if not _is_number(x):
        return x.shape, x.stride()
    # As text, 0.0 differs from -0.0, and NaN equals itself.
    return repr(x.item() if isinstance(x, torch.Tensor) else x)
