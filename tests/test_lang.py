import numpy as np
import pytest
import torch

import vulkite
from tests.support import Function, check, node, run_onnx
from vulkite import lang, sizes

pytestmark = pytest.mark.kernels
FLOATS = np.dtype(np.float32)


def traced(body, size=256):
    x, y = (lang.Array(lang.Memory(name), FLOATS, size) for name in "xy")

    def kernel():
        with lang.each_thread([size // 4], 64) as (i,):
            y.write(4 * i, body(x, 4 * i))

    return lang.trace(kernel)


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
