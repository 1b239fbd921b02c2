"""What a graph does besides computing values: its writes, aliases, strides and gradients.

They are seen by running it on fake tensors, and acted out around each call of its program.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_symbols
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from vulkite.adapters.dynamo.gradients import refusing_backward
from vulkite.adapters.dynamo.strides import Layout, is_wrapper, unexpanded
from vulkite.errors import ModelError, UnsupportedError


class View(NamedTuple):
    """A tensor in the memory of a base. The bases are the inputs, and then the allocations."""

    base: int
    layout: Layout  # Its offset counts from the base's.
    dtype: torch.dtype
    requires_grad: bool
    is_base: bool

    def of(self, base: torch.Tensor) -> torch.Tensor:
        if self.is_base:
            return base
        shape, strides, offset = self.layout
        offset += int(base.storage_offset()) * base.itemsize // self.dtype.itemsize
        if base.dtype != self.dtype:
            empty = base.new_empty(0, dtype=self.dtype)
            return empty.set_(base.untyped_storage(), offset, shape, strides)
        return (base if self.requires_grad else base.detach()).as_strided(shape, strides, offset)


class Allocation(NamedTuple):
    """New memory that results lie in, and the fewest of them that the GPU must compute."""

    parts: dict[int, View]  # By the result's number.
    length: int
    dtype: torch.dtype
    device: torch.device

    def values(self, results: Sequence[Any]) -> Iterator[torch.Tensor]:
        for number, view in self.parts.items():
            x = unexpanded(results[number], view.layout.strides)
            # In the order of its memory, it needs no copy to get its strides.
            yield x.permute(view.layout.order) if view.is_base else x

    def filled(self, values: Iterator[Any]) -> torch.Tensor:
        for view in self.parts.values():
            if view.is_base:
                whole = torch.as_tensor(next(values), device=self.device)
                return whole.as_strided_(*view.layout)
        flat = torch.zeros(self.length, dtype=self.dtype, device=self.device)
        for view in self.parts.values():
            unexpanded(view.of(flat), view.layout.strides).copy_(torch.as_tensor(next(values)))
        return flat


@dataclass(frozen=True)
class Effects:
    written: list[int]  # Inputs whose memory is written to.
    rebound: list[int]  # Inputs that end with another shape or memory, as by `x.data = y`.
    allocations: list[Allocation]
    results: list[Any]  # Views and constants: the graph's outputs, and then the rebound inputs.
    differentiable: list[int]  # Bases that autograd would give a new history.
    grad_enabled: bool | None  # How the graph leaves that switch, if it changes it.

    def values(self, function: Callable[..., Any], args: list[Any]) -> list[torch.Tensor]:
        """All that the GPU must compute. `function` may change `args`."""
        memory = [args[position] for position in self.written]
        for position in self.rebound:
            args[position] = args[position].view_as(args[position])
        results = [*function(*args), *(args[position] for position in self.rebound)]
        return [*(x for each in self.allocations for x in each.values(results)), *memory]

    def apply(self, args: Sequence[Any], computed: Sequence[Any]) -> list[Any]:
        """The graph's outputs, given `values` as computed. The inputs are changed in place."""
        values = iter(computed)
        new = {len(args) + n: each.filled(values) for n, each in enumerate(self.allocations)}
        for position in self.written:
            new[position] = torch.as_tensor(next(values))
        if self.differentiable:
            tracked = refusing_backward([new[base] for base in self.differentiable], args)
            new.update(zip(self.differentiable, tracked))
        for position in self.written:
            x, value = args[position], new.pop(position)
            with torch.set_grad_enabled(value.requires_grad):
                x.copy_(value)
        results = [
            x.of(new[x.base] if x.base in new else args[x.base]) if isinstance(x, View) else x
            for x in self.results
        ]
        for position in reversed(self.rebound):
            args[position].data = results.pop()
        if self.grad_enabled is not None:
            torch.set_grad_enabled(self.grad_enabled)
        return results


def observe(function: Callable[..., Any], args: Sequence[Any]) -> Effects:
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    grad_enabled = torch.is_grad_enabled()
    fakes = [_fake(x, mode) if isinstance(x, torch.Tensor) else x for x in args]
    tensors = {at: x for at, x in enumerate(fakes) if isinstance(x, torch.Tensor)}
    before = {at: (x.untyped_storage(), Layout.of(x)) for at, x in tensors.items()}
    histories = {at: x.grad_fn for at, x in tensors.items()}
    bases = {storage: at for at, (storage, _) in before.items()}
    try:
        with torch.set_grad_enabled(grad_enabled), mode, _Writes(set(bases)) as writes:
            outputs = function(*fakes)
            left_enabled = torch.is_grad_enabled()
    except UnsupportedError:
        raise
    except Exception as error:
        raise ModelError(f"torch cannot trace the graph at these sizes: {error}") from error
    if free_symbols(outputs):
        raise UnsupportedError("A size or a Python number that depends on the data is unsupported.")
    written = sorted(bases[storage] for storage in writes.written)
    rebound = [at for at, x in tensors.items() if (x.untyped_storage(), Layout.of(x)) != before[at]]
    differentiable = [at for at in written if tensors[at].grad_fn is not histories[at]]

    results: list[Any] = [*outputs, *(tensors[at] for at in rebound)]
    sharing: dict[Any, dict[int, torch.Tensor]] = {}
    for number, x in enumerate(results):
        if isinstance(x, torch.Tensor):
            sharing.setdefault(x.untyped_storage(), {})[number] = x
    allocations: list[Allocation] = []
    for storage, members in sharing.items():
        base = bases.get(storage, len(args) + len(allocations))
        if storage in bases:
            whole = None if base in rebound else tensors[base]
        else:
            whole = _filling(storage, list(members.values()))
        for number, x in members.items():
            results[number] = View(base, Layout.of(x), x.dtype, x.requires_grad, x is whole)
        if storage not in bases:
            needed = [n for n, x in members.items() if x is whole][:1] or list(members)
            parts = {n: results[n] for n in needed if members[n].numel()}
            first = members[needed[0]]
            length = storage.nbytes() // first.itemsize
            allocations.append(Allocation(parts, length, first.dtype, first.device))
            if any(x.requires_grad for x in members.values()):
                differentiable.append(base)
    switched = None if left_enabled == grad_enabled else left_enabled
    return Effects(written, rebound, allocations, results, differentiable, switched)


def _filling(storage: Any, members: list[torch.Tensor]) -> torch.Tensor | None:
    """A member that all the others can be views of."""
    requires_grad = any(x.requires_grad for x in members)
    for x in members:
        fills = 0 < x.nbytes == storage.nbytes() and Layout.of(x).is_dense
        if fills and x.requires_grad == requires_grad:
            return x
    return None


def _fake(x: torch.Tensor, mode: FakeTensorMode) -> torch.Tensor:
    """Alone in its storage, at the start."""
    if is_wrapper(x):
        return mode.from_tensor(x)
    with mode, torch.inference_mode(False), torch.enable_grad():
        fake = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
        # Unlike a leaf, a tensor with a history may be changed in place.
        return refusing_backward([fake], [])[0] if x.requires_grad else fake


class _Writes(TorchDispatchMode):
    """Notes which of the inputs' storages are written to."""

    supports_higher_order_operators = True

    def __init__(self, inputs: set[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.inputs = inputs
        self.written: set[Any] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(op, torch._ops.OpOverload) and torch.Tag.inplace_view not in op.tags:
            declared = op._schema.arguments
            given = dict(zip((argument.name for argument in declared), args)) | kwargs
            for argument in declared:
                if argument.alias_info and argument.alias_info.is_write:
                    self.written |= self._inputs_among(given.get(argument.name))
            if given.get("storage_offset") is not None and self._inputs_among(args[0]):
                raise UnsupportedError(f"{op} of an input with a storage_offset is unsupported.")
        return op(*args, **kwargs)

    def _inputs_among(self, tensors: Any) -> set[Any]:
        leaves = pytree.tree_leaves(tensors)
        return self.inputs & {x.untyped_storage() for x in leaves if isinstance(x, torch.Tensor)}
