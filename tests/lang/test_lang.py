from contextlib import closing
from typing import NamedTuple

import numpy as np
import pytest
import torch

import vulkite
from tests.support import Function, check, node, run_onnx
from vulkite import lang, sizes
from vulkite.program import Block, Needs, Port, Program, Step
from vulkite.runtime.device import open_device

pytestmark = pytest.mark.kernels
FLOATS = np.dtype(np.float32)


def traced(body, size=256):
    x, y = (lang.Array(lang.Memory(name), FLOATS, size) for name in "xy")

    def kernel():
        with lang.each_thread([size // 4], 64) as (i,):
            y.write(4 * i, body(x, 4 * i))

    return lang.trace(kernel)


def computed(body, data):
    """Run `body(x)` in one thread, where `x` holds `data`. It returns a multiple of four floats."""
    x = lang.Array(lang.Memory("x"), FLOATS, data.size)
    y = lang.Array(lang.Memory("y"), FLOATS, 64)
    results = []

    def kernel():
        lang.launch(1, 1)
        results.extend(body(x))
        for at in range(0, len(results), 4):
            y.write(at, results[at : at + 4])

    shader = lang.trace(kernel)
    blocks = {
        x.memory: Block("x", "weights", 4 * data.size, data.astype(FLOATS).ravel().view(np.uint8)),
        y.memory: Block("y", "output", 4 * len(results)),
    }
    bindings = tuple(blocks[memory] for memory in shader.buffers)
    needs = Needs(shader.features, 1, 0, len(bindings), 0)
    written = shader.buffers.index(y.memory)
    step = Step("test", "fp32", {}, ("test",), shader.spirv, bindings, written, 1, (), needs)
    port = Port("y", FLOATS, (len(results),), (blocks[y.memory],))
    program = Program((), (port,), (step,), (), {}, {})
    with closing(vulkite.Model(program, open_device())) as model:
        return model.run()[0]


def test_neighbouring_reads_share_one_load():
    listing = str(traced(lambda x, at: [x.read(at + lane)[0] for lane in range(4)]))
    assert listing.count("load x") == 1


def test_constants_fold_and_repeats_are_shared():
    def body(x, at):
        return [x.read(at)[0] * (lang.as_value(2.0) + 3) + 0.0 for _ in range(4)]

    lines = [line for line in str(traced(body)).splitlines() if line.endswith("5.0")]
    assert len(lines) == 1
    assert "mul" in lines[0]


def test_only_a_read_that_could_stray_is_clamped():
    assert "unsigned_min" not in str(traced(lambda x, at: x.read(at, 4)))
    assert "unsigned_min" in str(traced(lambda x, at: x.read(at - 4, 4)))


def test_an_open_size_arrives_as_a_push_constant():
    count = sizes.dimension("count")
    assert traced(lambda x, at: x.read(at, 4), size=4 * count).parameters == (count,)


def test_python_cannot_branch_on_a_traced_value():
    with pytest.raises(TypeError, match="with when"):
        traced(lambda x, at: x.read(at, 4) if x.read(at)[0] < 0 else [])


class Totals(NamedTuple):
    product: lang.RegisterTile
    nothing: None
    sums: list


@pytest.mark.parametrize("depth", [0, 1, 5])
def test_a_loop_carries_named_state_and_a_tile(depth):
    data = np.random.default_rng(0).integers(-9, 9, (5, 8))

    def body(x):
        def step(k, old):
            lefts, rights = x.read(8 * k, 2), x.read(8 * k + 4, 4)
            sums = [total + right for total, right in zip(old.sums, rights)]
            return Totals(old.product.plus_outer_product(lefts, rights), None, sums)

        zero = lang.as_value(0.0)
        final = lang.fold(depth, Totals(lang.RegisterTile.full(2, 4, zero), None, [zero] * 4), step)
        return [*final.product[0], *final.product[1], *final.sums]

    lefts, rights = data[:depth, :2], data[:depth, 4:]
    assert computed(body, data).tolist() == [*(lefts.T @ rights).flat, *rights.sum(0)]


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda a, b: ([*a, *b], []), "state changed"),
        (lambda a, b: (a, [b[0] < 0]), "state changed"),
        (lambda a, b: (a, [0.0]), "only traced values"),
    ],
)
def test_a_loop_must_keep_the_shape_and_types_of_its_state(step, message, count):
    def body(x, at):
        return lang.fold(count, (x.read(at, 4), x.read(at)), lambda _, state: step(*state))[0]

    with pytest.raises(TypeError, match=message):
        traced(body)


def test_a_tile_maps_by_column_and_rolls_by_row():
    data = np.arange(16).reshape(4, 4) ** 2

    def body(x):
        tile = lang.RegisterTile(x.read(4 * row, 4) for row in range(3))
        tile = tile.map(lambda element, offset: element - offset, x.read(12, 4))
        return [element for column in tile.rolled(1).columns() for element in column]

    assert computed(body, data).tolist() == [*(data[:3] - data[3])[[1, 2, 2]].T.flat]


def test_a_tile_is_rectangular():
    with pytest.raises(ValueError, match="differ in length"):
        traced(lambda x, at: lang.RegisterTile([x.read(at, 4), x.read(at, 2)])[0])


@pytest.mark.parametrize(
    ("count", "ahead", "drain"),
    [
        *((count, ahead, True) for count, ahead in [(1, 1), (5, 1), (3, 3), (4, 3), (11, 3)]),
        *((count, ahead, False) for count, ahead in [(1, 1), (5, 1), (6, 2)]),
    ],
)
def test_a_pipelined_loop_uses_each_load_once_and_in_order(count, ahead, drain):
    data = np.random.default_rng(0).integers(1, 9, 16)

    def body(x):
        def load(number):
            assert not drain or sizes.surely_at_most(number, count - 1)
            return x.read(number)[0]

        def step(trip, state):
            digits, weighted, last, trips = state
            following = trip.load_ahead()
            weighted += trip.loaded * lang.convert(trip.number, lang.FLOAT)
            last += trip.loaded * float(trip.is_last)
            return [digits * 2 + trip.loaded, weighted, last, trips + 1], following

        in_flight = [load(number) for number in range(ahead)]
        return lang.pipelined(count, [lang.as_value(0.0)] * 4, step, load, in_flight, drain=drain)

    used = data[:count]
    expected = [np.polyval(used, 2), used @ np.arange(count), used[-1] * drain, count]
    assert computed(body, data).tolist() == expected


@pytest.mark.parametrize(("count", "drain"), [(5, False), (sizes.dimension("count"), True)])
def test_a_pipelined_loop_refuses_trips_that_it_would_drop(count, drain):
    with pytest.raises(ValueError, match="2 at a time"):
        lang.pipelined(count, None, None, None, [None, None], drain=drain)


def test_a_logarithm_from_zero_down():
    x = torch.tensor([0, -0.0, -1e-30, -1, -torch.inf, torch.nan, torch.inf, 1])
    np.testing.assert_allclose(vulkite.compile(Function(torch.log), x)(x), x.log(), atol=1e-6)


LONGS = torch.tensor([0, 1, -1, 7, -7, 2**31, -(2**31) - 1, 2**32 + 5, 3 * 2**40 + 11, -(2**61)])


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a + b, a - b, a * b, -a, a.abs(), a & b, ~a),
        lambda a, b: (a < b, a <= b, a == b, torch.maximum(a, b), torch.minimum(a, b)),
        lambda a, b: (a // (b | 1), a % (b | 1), torch.div(a, b | 1, rounding_mode="trunc")),
        lambda a, b: (
            a.float(),
            a.float().long(),
            a.int(),
            a.bool(),
            (a + b).sum(0),
            (a + b).amax(1),
        ),
    ],
)
def test_int64_keeps_all_its_bits(function):
    check(function, LONGS[:, None], LONGS)


def test_narrow_integers_wrap():
    x = np.array([100, -128, 127], np.int8)
    assert run_onnx([node("Add", "x x", "t"), node("Abs", "t")], {"x": x}).tolist() == [56, 0, 2]
