"""Near misses of what the passes match, and values that are not finite."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import vulkite
from tests.support import Function, check, ops
from vulkite import sizes

pytestmark = pytest.mark.kernels
NAN, INF = math.nan, math.inf


def check_specials(module, *inputs, **options):
    """As `check`, with each NaN and infinity where PyTorch has it."""
    module = (module if isinstance(module, nn.Module) else Function(module)).requires_grad_(False)
    model = vulkite.compile(module.eval(), inputs, **options)
    tolerance = 1e-2 if options.get("precision") else 1e-4
    torch.testing.assert_close(
        model(*inputs), module(*inputs), equal_nan=True, rtol=tolerance, atol=tolerance
    )
    return model


def spoiled(shape, value, *index):
    x = torch.randn(shape)
    x[index] = value
    return x


@pytest.mark.parametrize("offset", [(3, 1, 1), (2, 1, 1, 1), (2, 1, 3, 1, 1), (1, 6), ()])
@pytest.mark.parametrize("gain", [(3, 1, 1), (1, 1, 1), (6,)])
def test_a_gain_after_a_broadcast(offset, gain):
    parts = nn.Conv2d(3, 1, 3), torch.randn(offset), torch.randn(gain)
    check(Function(lambda x, conv, a, b: (conv(x) + a) * b, *parts), (1, 3, 8, 8))


def test_a_gain_after_a_product_that_is_widened():
    parts = nn.Linear(4, 1), torch.randn(5), torch.randn(5)
    check(Function(lambda x, linear, a, b: (linear(x) + a) * b, *parts), (3, 4))


@pytest.mark.parametrize("gain", [INF, -INF, NAN, 0.0, 3e38])
def test_a_gain_that_is_extreme(gain):
    layer = nn.Linear(4, 2)
    layer.weight.data *= 8
    gains = torch.tensor([gain, 1.0])
    check_specials(Function(lambda x, f: f(x) * gains, layer), torch.randn(5, 4) * 1e-3)


def test_a_mean_by_an_infinite_count():
    check_specials(lambda x: x / ((x * x).sum(-1, True) / INF + 1).sqrt(), torch.randn(3, 8))


PADDED = torch.arange(6) < 2
ROWS = (torch.arange(6) == 3)[:, None]
MASKS = {
    "replaces": lambda s: s.masked_fill(PADDED, -INF),
    "replaces with the lowest": lambda s: s.masked_fill(PADDED | ROWS, torch.finfo().min),
    "replaces with a number": lambda s: s.masked_fill(PADDED | ROWS, -1e4) * 0.5,
    "keeps": lambda s: torch.where(~PADDED, s + torch.arange(6.0), 2.0) + ROWS.float(),
    "replaces twice": lambda s: s.masked_fill(PADDED, -INF).masked_fill(ROWS, 0),
    "replaces a row": lambda s: s.masked_fill(ROWS, -INF),
    "adds": lambda s: s + torch.zeros(6).masked_fill(PADDED, -INF),
    "adds to a row": lambda s: torch.zeros(6, 1).masked_fill(ROWS, -INF) + s,
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("guarded", [False, True])
def test_spelled_out_attention(mask, guarded):
    def attend(q, k, v):
        weights = MASKS[mask](q @ k.mT).softmax(-1)
        return (torch.where(weights.isnan(), 0.0, weights) if guarded else weights) @ v

    # Heads that are clean, and with NaN in a masked key, a query, and a value, and an infinity.
    q, k, v = (spoiled((5, 6, 8), NAN, head, 1, 2) for head in (2, 1, 3))
    k[4, 0, 0] = INF
    assert "attention" in ops(check_specials(attend, q, k, v))


@pytest.mark.parametrize("target", [None, "baseline"])
@pytest.mark.parametrize("width", [8, 160])
def test_a_masked_row_gives_zeros_and_nan_stays(width, target):
    def attend(q, k, mask):
        return F.scaled_dot_product_attention(q, k, torch.ones_like(k) + k * 0.5, mask)

    q = spoiled((2, 6, width), NAN, 1, 1, 1)
    check_specials(attend, q, torch.randn(2, 6, width), ~(PADDED | ROWS), target=target)


@pytest.mark.parametrize("value", [NAN, INF])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv2d(4, 4, 1, groups=2),
        lambda: nn.Conv2d(9, 15, 3, padding=1, groups=3),
        lambda: nn.ConvTranspose2d(4, 2, 3, stride=2),
        lambda: nn.ConvTranspose2d(4, 4, 3, stride=2, groups=4),
        lambda: nn.ConvTranspose2d(4, 6, 2, dilation=2, groups=2),
        lambda: nn.ConvTranspose2d(4, 8, 1, stride=2, output_padding=1),
    ],
)
@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}])
def test_a_bad_value_reaches_only_the_results_that_depend_on_it(make, value, options):
    layer = make()
    with torch.backends.mkldnn.flags(enabled=False):
        check_specials(layer, spoiled((1, layer.in_channels, 4, 5), value, 0, 1, 1, 1), **options)


@pytest.mark.parametrize("value", [NAN, INF])
def test_lookups_with_no_weight_hide_a_bad_value(value):
    x = spoiled((1, 2, 4, 4), value, 0, 1, 3, 3)
    check_specials(lambda x: F.interpolate(x.roll(2, 3), scale_factor=2, mode="bilinear"), x)
    check_specials(lambda x: F.adaptive_avg_pool2d(x, 3), x)
    check_specials(
        lambda *xs: F.grid_sample(*xs, align_corners=True), x, torch.randn(1, 5, 5, 2) * 2
    )


def shuffled(x, count):
    for turn in range(count):
        x = x.reshape(*[(6, 35), (10, 21), (14, 15)][turn % 3]).T
    return x


def shifted(x, count):
    for turn in range(count):
        x = x + x.roll(2**turn % 209 + 1)
    return x


@pytest.mark.parametrize("function", [shuffled, shifted])
def test_long_chains_of_views_take_little_work(function, monkeypatch):
    module = Function(lambda x, layer: function(layer(x).flatten(), 40), nn.Linear(4, 210))
    longest, divide = [0], sizes.divide

    def measured(a, b):
        longest[0] = max(longest[0], len(str(a)))
        assert longest[0] < 100_000
        return divide(a, b)

    monkeypatch.setattr(sizes, "divide", measured)
    model = check(module, (1, 4))
    assert max(len(step.spirv) for step in model.steps) < 100_000


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (lambda a, b, c, d: torch.where(a > b, c, d) * torch.arange(5.0), [(3, 5)] * 4),
        (lambda *xs: sum(xs), [()] * 7),
        (lambda *xs: sum(x.long() for x in xs), [()] * 7),
        (lambda x, w, b, y: F.conv2d(x, w, b) + y, [(1, 2, 3, 3), (4, 2, 1, 1), (4,), (3, 3)]),
        (lambda q, k, v: (q @ k.mT).softmax(-1) @ v, [(2, 5, 8)] * 3),
    ],
)
def test_baseline_needs_only_four_bindings(function, inputs):
    model = check(function, *inputs, target="baseline")
    assert max(len(step.bindings) for step in model.steps) <= 4


@pytest.mark.parametrize("number", [0.0, NAN])
def test_constants_that_a_driver_would_fold_wrongly(number):
    def function(x):
        c = torch.tensor(number)
        return x * c, x / c, c / x, torch.maximum(x, c), torch.minimum(c, x)

    check_specials(function, torch.tensor([1, -2, 0, NAN, INF, -INF]))


def test_a_mean_of_nothing_along_two_axes():
    check_specials(lambda x: x[..., :0].mean((2, 3)), torch.randn(1, 2, 7, 3))


def test_zeros_of_both_signs():
    check_specials(lambda x: 1 / torch.stack([x * 0.0, x * -0.0]), torch.tensor([1.0, -2]))
