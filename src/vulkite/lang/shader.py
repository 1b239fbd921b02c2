"""Tracing a Python function into a shader."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from vulkite import hardware
from vulkite.lang import ir
from vulkite.lang.spirv import emit_spirv
from vulkite.sizes import Size


@dataclass(frozen=True)
class Shader:
    spirv: bytes
    body: ir.Block
    buffers: list[ir.Memory]  # In binding order.
    parameters: tuple[Size, ...]
    groups: Size
    trip_count: Size
    threads: int
    shared_bytes: int
    features: frozenset[str]
    uses_matrices: bool

    def __str__(self) -> str:
        return ir.listing(self.body)


_PLAIN = ir.Habits()
_recorded: ContextVar[list[Shader] | None] = ContextVar("recorded", default=None)


@contextmanager
def recording() -> Iterator[list[Shader]]:
    """Gather the shaders that are traced inside, which are otherwise dropped with their IR."""
    shaders: list[Shader] = []
    token = _recorded.set(shaders)
    try:
        yield shaders
    finally:
        _recorded.reset(token)


def trace(
    kernel: Callable[[], None],
    features: tuple[str, ...] = (),
    habits: ir.Habits = _PLAIN,
    as_texels: Callable[[ir.Memory], bool] = lambda memory: False,
) -> Shader:
    """Record what `kernel` does for one thread, on a device with these optional features.

    `as_texels` is then asked about each buffer that is only read.
    """
    state = ir.Trace(features, habits)
    token = ir.current.set(state)
    try:
        kernel()
    finally:
        ir.current.reset(token)
    ir.remove_unused(state.root, set())
    instructions = list(ir.walk(state.root))
    memories = [*dict.fromkeys(i.detail for i in instructions if isinstance(i.detail, ir.Memory))]
    for memory in memories:
        memory.as_texels = not memory.written and as_texels(memory)
    for memory in memories if habits.loads_pairs and hardware.INT64 in features else ():
        types = {item.type for item in instructions if item.detail is memory}
        if not (memory.written or memory.as_texels) and types == {ir.Vector(ir.INT, 4)}:
            memory.in_pairs = True
            state.features.add(hardware.INT64)
    uses_matrices = any(isinstance(item.type, ir.MatrixType) for item in instructions)
    shader = Shader(
        spirv=emit_spirv(state, memories, uses_matrices),
        body=state.root,
        buffers=[memory for memory in memories if not memory.shared_words],
        parameters=tuple(state.parameters),
        groups=state.groups,
        trip_count=state.trip_count,
        threads=state.threads,
        shared_bytes=sum(4 * memory.shared_words for memory in memories),
        features=frozenset(state.features),
        uses_matrices=uses_matrices,
    )
    if (shaders := _recorded.get()) is not None:
        shaders.append(shader)
    return shader
