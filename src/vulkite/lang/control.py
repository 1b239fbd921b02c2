"""Threads, branches, loops and the variables that outlive them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from vulkite import hardware, sizes
from vulkite.lang.ir import INT, VOID, Block, current
from vulkite.lang.state import State, flattened, outline, shaped_like
from vulkite.lang.values import Truth, Value, apply, as_index, as_value, emit, pure, within
from vulkite.program import MAX_GROUPS
from vulkite.sizes import Size


def launch(groups: Size, threads: int) -> tuple[Size, Size]:
    """Declare the grid. Returns this workgroup's number, and this thread's number within it."""
    trace = current.get()
    trace.groups = groups
    trace.threads = threads
    group = pure("builtin", INT, detail="group")
    if not sizes.surely_at_most(groups, MAX_GROUPS):
        group += pure("parameter", INT, detail=0)  # The runtime dispatches the grid in parts.
    return as_index(group, groups), as_index(pure("builtin", INT, detail="thread"), threads)


def subgroup_number(subgroups: int) -> Size:
    return as_index(pure("builtin", INT, detail="subgroup", block=current.get().root), subgroups)


def lane_number(lanes: int) -> Size:
    """This thread's number within its subgroup."""
    return as_index(pure("builtin", INT, detail="lane", block=current.get().root), lanes)


def from_lane(value: Value, flipped: int | Value) -> Value:
    """The `value` of the lane whose number differs from this one's in the `flipped` bits."""
    return emit("shuffle", value.type, value, as_value(flipped))


def from_neighbour(value: Value, flipped: Value) -> Value:
    """The same by the threads' own numbers, among `hardware.SHUFFLING_THREADS` of them."""
    current.get().features.add(hardware.SHUFFLES)
    return from_lane(value, flipped)


@contextmanager
def each_thread(shape: Sequence[Size], threads: int) -> Iterator[list[Size]]:
    """Run the body once for every index of `shape`, the last axis varying fastest."""
    count = sizes.product(shape)
    group, thread = launch(sizes.ceil_div(count, threads), threads)
    number = group * threads + thread
    with when(within(number, count)):
        yield sizes.unravel(as_index(number, count), shape)


@contextmanager
def when(condition: Truth) -> Iterator[None]:
    if condition is True:
        yield
        return
    trace = current.get()
    test = as_value(condition)
    body = Block(trace.block, trace.block.depth + 1)
    with trace.inside(body):
        yield
    emit("if", VOID, test, detail=body)


def fold(
    count: Size,
    initial: State,
    step: Callable[[Size, State], State],
    short: bool = False,
    counted: bool = True,
) -> State:
    """A loop on the GPU: `state = step(i, state)` for each `i` in `range(count)`.

    The state is any nest of values, such as a `NamedTuple` of lists and `RegisterTile`s.
    `short` forbids the driver to unroll it, for a step whose time goes into fetching its code.
    A loop that is not `counted` in the shader's trip count must notice if it is cut short.
    """

    def advanced(i: Size, values: list[Value]) -> list[Value]:
        state = step(i, shaped_like(initial, values))
        if outline(state) != outline(initial):
            raise TypeError(f"a loop's state changed from {outline(initial)} to {outline(state)}")
        return flattened(state)

    if count == 0:
        return shaped_like(initial, flattened(initial))
    if count == 1:
        return shaped_like(initial, advanced(0, flattened(initial)))
    trace = current.get()
    limit = as_value(count)
    start = [as_value(0), *flattened(initial)]
    variables = [emit("variable", value.type) for value in start]

    def read() -> list[Value]:
        return [emit("get", variable.type, variable) for variable in variables]

    def write(values: Sequence[Value]) -> None:
        for variable, value in zip(variables, values, strict=True):
            emit("set", VOID, variable, value)

    write(start)
    trips_before = trace.trip_count
    trace.trip_count = 0
    body = Block(trace.block, trace.block.depth + 1)
    with trace.inside(body):
        counter, *state = read()
        write([apply("add", counter, 1), *advanced(as_index(counter, count), state)])
    varies = any(atom.kind == "variable" for atom in sizes.atoms(count))
    most = (sizes.bounds(count)[1] if varies else count) if counted else 0
    trace.trip_count = trips_before + most * (trace.trip_count + 1) + 1
    emit(
        "loop", VOID, variables[0], limit, as_value(short or trace.habits.keeps_loops), detail=body
    )
    return shaped_like(initial, read()[1:])


def loop(count: Size, body: Callable[[Size], None], short: bool = False) -> None:
    """A `fold` that carries nothing from one trip to the next."""
    fold(count, None, lambda i, _: body(i), short)


def barrier() -> None:
    """Wait for the workgroup's other threads, and see what they wrote to shared memory."""
    emit("barrier", VOID)
