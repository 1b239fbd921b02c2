"""`torch.compile` against eager PyTorch: values, and everything else that a caller can observe."""

import copy
import gc
import math
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import vulkite
from tests.support import Function, assert_matches, ops
from vulkite.adapters import dynamo

compiled = partial(torch.compile, backend=dynamo.backend)
full = partial(pytest.param, marks=pytest.mark.full)


@pytest.fixture(autouse=True)
def models(monkeypatch):
    """Every model that the backend has compiled, in order."""
    made = []

    def recording(*args, **options):
        made.append(vulkite.compile(*args, **options))
        return made[-1]

    monkeypatch.setattr(dynamo, "compile", recording)
    torch.compiler.reset()
    return made


def on_device(models):
    return [model for model in models if model.memory]


def block():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True)).eval()


def agree(function, reference, *inputs):
    with torch.no_grad():
        assert_matches(function(*inputs), reference(*inputs))


def assert_same_tensors(ours, theirs):
    """Values, strides, and which of them are one object or share memory."""

    def relations(leaves):
        tensors = [x for x in leaves if torch.is_tensor(x)]
        storages = [x.untyped_storage() for x in tensors]
        return [
            (
                [x is other for other in tensors],
                [storage is other for other in storages],
                [stride for size, stride in zip(x.shape, x.stride()) if size > 1],
                x.storage_offset(),
            )
            for x, storage in zip(tensors, storages)
        ]

    ours, theirs = pytree.tree_leaves(ours), pytree.tree_leaves(theirs)
    assert [type(x) for x in ours] == [type(x) for x in theirs]
    assert_matches(ours, theirs)
    assert relations(ours) == relations(theirs)


def behaves_as_eager(function, *input_makers, **settings):
    """Each maker turns one tensor into a call's inputs."""
    ours = compiled(function, **settings)
    for make in input_makers or [lambda x: [x]]:
        seen = []
        for run in ours, function:
            memory = torch.randn(4, 6, generator=torch.Generator().manual_seed(1))
            inputs = make(memory)
            seen.append([run(*inputs), inputs, memory])
        assert_same_tensors(*seen)


def test_the_entry_point_follows_new_sizes_and_takes_options(models):
    if "vulkite" not in torch.compiler.list_backends():
        pytest.skip("Vulkite is not installed, so its entry point is missing")
    module = block()
    for batch in 1, 1, 2, 3, 3, 2:
        agree(torch.compile(module, backend="vulkite"), module, torch.randn(batch, 3, 6, 6))
    assert [len(model.inputs) for model in models] == [1, 1, 1]
    x = torch.randn(1, 3, 6, 6)
    with torch.no_grad():
        half = torch.compile(module, backend="vulkite", options={"precision": "fp16"})
        assert_matches(half(x), module(x), 1.5e-3)
    assert models[-1].steps[1].dtype == "fp16"


@pytest.mark.full
def test_layers_reach_the_importer_whole(models):
    def function(x, weight):
        y = F.layer_norm(F.linear(x, weight), [8])
        return F.interpolate(F.scaled_dot_product_attention(y, y, y), scale_factor=2)

    inputs = torch.randn(1, 2, 8, 8), torch.randn(8, 8)
    agree(compiled(function), function, *inputs)
    direct = vulkite.compile(Function(function), inputs)
    assert ops(models[0]) == ops(direct)


# Weights.


def fused_step(module):
    module(torch.randn(2, 3, 6, 6)).square().sum().backward()
    torch.optim.AdamW(module.parameters(), lr=0.1, fused=True).step()


def new_statistics(module):
    module.train()(torch.randn(2, 3, 6, 6))
    module.eval()


def swapped_rows(module):
    rows = module[0].weight.detach().numpy()
    rows[[0, 1]] = rows[[1, 0]]


CHANGES = [
    fused_step,
    new_statistics,
    swapped_rows,
    lambda module: module[0].bias.data[1::2].neg_(),
    lambda module: setattr(module[0].bias, "data", torch.randn(4)),
    lambda module: setattr(module[0], "bias", nn.Parameter(torch.randn(4))),
    lambda module: setattr(module[1], "running_mean", torch.randn(4)),
    lambda module: module.load_state_dict(block().state_dict()),
]


def test_each_change_to_a_weight_is_noticed_and_frees_the_old_model(models):
    module, x = block().to(memory_format=torch.channels_last), torch.randn(2, 3, 6, 6)
    ours = compiled(module)
    agree(ours, module, x)
    for count, change in enumerate(CHANGES, 2):
        for _ in range(20):  # Long enough for the weights to stay compiled in.
            agree(ours, module, x)
        change(module)
        addresses = [weight.data_ptr() for weight in module.state_dict().values()]
        agree(ours, module, x)
        assert [weight.data_ptr() for weight in module.state_dict().values()] == addresses
        assert len(models) == count and len(models[-1].inputs) == 1
    gc.collect()
    assert on_device(models) == models[-1:]


class Holder(nn.Module):
    def __init__(self, **weights):
        super().__init__()
        for name, weight in weights.items():
            setattr(self, name, weight)
        self.names = list(weights)

    def forward(self, x):
        return [x * getattr(self, name) for name in self.names]


@pytest.mark.full
def test_weights_in_any_kind_of_memory(tmp_path):
    tied, closed_over = nn.Parameter(torch.randn(3, 4)), torch.randn(3, 4)
    with torch.inference_mode():
        inference = nn.Buffer(torch.randn(3, 4))
    writable = np.memmap(tmp_path / "raw", np.float32, "w+", shape=(3, 4))
    with warnings.catch_warnings(action="ignore"):
        read_only = torch.from_numpy(np.memmap(tmp_path / "raw", np.float32, "r", shape=(3, 4)))
    torch.save(torch.randn(3, 4), tmp_path / "saved")
    safetensors.torch.save_file({"x": torch.randn(3, 4)}, tmp_path / "safe")
    module = Holder(
        attribute=torch.randn(3, 4),
        transposed=nn.Parameter(torch.randn(4, 3).T),
        gaps=nn.Buffer(torch.randn(3, 9)[:, 1::2]),
        expanded=nn.Buffer(torch.randn(4).expand(3, 4)),
        scalar=nn.Buffer(torch.tensor(2.0)),
        tied=tied,
        twin=tied,
        inference=inference,
        mapped=nn.Parameter(torch.load(tmp_path / "saved", mmap=True)),
        safe=nn.Parameter(safetensors.torch.load_file(tmp_path / "safe")["x"]),
        read_only=nn.Parameter(read_only),
    )

    def function(x):
        return module(x), x * closed_over

    ours, x = compiled(function), torch.randn(3, 4)
    weights = [getattr(module, name) for name in module.names]
    addresses = [weight.data_ptr() for weight in weights]
    agree(ours, function, x)
    assert module.attribute.untyped_storage().resizable()
    for array in writable, closed_over.numpy(), *(w.detach().numpy() for w in weights[:-1]):
        for _ in range(20):
            agree(ours, function, x)
        array[(-1,) * array.ndim] += 1
        agree(ours, function, x)
    assert [weight.data_ptr() for weight in weights] == addresses


@pytest.mark.full
def test_a_quantized_weight_is_checked_inside(models):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    module, x = nn.Sequential(nn.Linear(32, 32)).eval(), torch.randn(2, 32)
    quantize_(module, Int8WeightOnlyConfig(version=2))
    ours = compiled(module)
    for _ in range(4):
        agree(ours, module, x)
        module[0].weight.qdata.numpy()[0] //= 2


@pytest.mark.full
def test_weights_that_dynamo_keeps_in_the_graph():
    module, x = block(), torch.randn(1, 3, 6, 6)
    ours = dynamo.backend(torch.fx.symbolic_trace(Listed(module)), [x])
    agree(ours, module, x)
    module[0].weight.data.neg_()
    agree(ours, module, x)


class Listed(nn.Sequential):
    def forward(self, x):
        return (self[0](x) + 0 * self[0][0].bias.sum(),)


@pytest.mark.full
def test_weights_that_keep_changing_become_inputs_until_they_settle(models):
    module, x = block(), torch.randn(1, 3, 6, 6)
    ours = compiled(module)
    for _ in range(6):
        agree(ours, module, x)
        fused_step(module)
        new_statistics(module)
    assert [len(model.inputs) for model in models] == [1, 1, 7]
    with torch.no_grad():
        for _ in range(1001):
            ours(x)
    agree(ours, module, x)
    assert [len(model.inputs) for model in on_device(models)] == [1]


@pytest.mark.parametrize("freezing", [False, full(True)])
def test_modules_of_one_class_keep_their_own_models_while_they_live(models, freezing):
    modules, x = [nn.Sequential(nn.Linear(3, 3)) for _ in range(2)], torch.randn(2, 3)
    for module in modules * 3:
        agree(compiled(module, options={"freezing": freezing}), module, x)
    assert len(on_device(models)) == len(models) == 2
    del module, modules[1]
    gc.collect()
    assert on_device(models) == models[:1]


def test_weights_may_be_swapped_transposed_or_given_new_memory_in_every_call(models):
    module, x = nn.Sequential(nn.Linear(3, 3)), torch.randn(2, 3)
    ours, weight = compiled(module), module[0].weight
    agree(ours, module, x)
    weight.data = weight.data.T
    agree(ours, module, x)
    gc.collect()
    torch.utils.swap_tensors(weight, nn.Parameter(torch.randn(3, 3).T))
    for _ in range(8):
        agree(ours, module, x)
        weight.data = weight.data * 0.9
        module[0].bias.data = module[0].bias.data.clone()
    assert len(models) <= 4


def test_freezing_keeps_the_first_weights():
    module, x = block(), torch.randn(1, 3, 6, 6)
    ours, before = compiled(module, options={"freezing": True}), copy.deepcopy(module)
    agree(ours, module, x)
    module[0].weight.data.neg_()
    agree(ours, before, x)


# Gradients.


def refuses_backward():
    return pytest.raises(vulkite.UsageError, match=r"no_grad\(\).*requires_grad_\(False\)")


def test_backward_raises_for_a_parameter_or_an_input():
    module, head, x = block(), nn.Conv2d(4, 1, 1), torch.randn(1, 3, 6, 6)
    ours = compiled(module)
    assert_matches(ours(x).detach(), module(x).detach())
    with refuses_backward():
        head(ours(x).relu_()).sum().backward()
    with refuses_backward():
        torch.autograd.grad(ours(x).sum(), module[1].bias)
    module.requires_grad_(False)
    with refuses_backward():
        ours(x.requires_grad_()).sum().backward()


@pytest.mark.parametrize("freezing", [full(False), True])
def test_parameters_may_be_thawed_later(freezing):
    module, x = nn.Sequential(nn.Linear(3, 3)), torch.randn(2, 3)
    ours = compiled(module, options={"freezing": freezing})
    for requires_grad in False, False, True, False:
        module.requires_grad_(requires_grad)
        assert ours(x).requires_grad == requires_grad


@pytest.mark.full
def test_a_checkpointed_layer_runs_forward():
    layer, x = nn.Linear(3, 3), torch.randn(2, 3)
    ours = compiled(lambda x: checkpoint(layer, x, use_reentrant=False))
    assert_matches(ours(x).detach(), layer(x).detach())


def test_a_head_trains_on_a_frozen_backbone():
    backbone, head, x = block().requires_grad_(False), nn.Conv2d(4, 1, 1), torch.randn(1, 3, 6, 6)
    ours, theirs = (
        torch.autograd.grad(head(run(x)).square().sum(), head.weight)
        for run in (compiled(backbone), backbone)
    )
    assert_matches(ours, theirs)


def test_only_what_depends_on_a_gradient_refuses_one():
    def function(changed, untracked, constant, weight):
        changed.mul_(weight)
        with torch.no_grad():
            untracked.add_(1)
        return constant * 2, (weight * 2).detach(), weight.detach(), weight[1:]

    weight, untracked = (torch.ones(3, requires_grad=True) for _ in range(2))
    changed = torch.ones(3)
    results = compiled(function)(changed, untracked, torch.ones(3), weight)
    assert [x.requires_grad for x in results] == [False, False, False, True]
    assert untracked.is_leaf and untracked.tolist() == [2, 2, 2]
    with refuses_backward():
        changed.sum().backward()
    assert torch.autograd.grad(results[-1].sum(), weight)[0].tolist() == [0, 1, 1]


def test_a_graph_may_leave_gradients_switched_off():
    def function(x):
        torch.set_grad_enabled(False)
        return x + 1

    with torch.enable_grad():
        compiled(function)(torch.ones(2))
        assert not torch.is_grad_enabled()


# Writes and aliases.


def after_a_break(x):
    y = x * 2
    torch._dynamo.graph_break()
    return y.add_(1).relu_() * 3


def through_views(x):
    x[1:, ::2] = 5
    x.T[0].mul_(x[:, 1])
    x.data.add_(1)
    torch.neg(x[0], out=x[3])
    return x, x[1], x.sum()


def new_data(x):
    x.data = x * 2
    return x + 1


def shared_results(x):
    y, z = x + 1, x * 2
    return y[1:], y, y.T, y.contiguous(), z[:, ::2], z[1], x + 1, x.clone()


def strided_results(x):
    image = x.view(1, 4, 2, 3).contiguous(memory_format=torch.channels_last)
    return x.T + 1, F.max_pool2d(image, 2, 1), x.sum(0).expand(2, 6), (x * 2)[:0]


@pytest.mark.parametrize(
    "function",
    [
        after_a_break,
        through_views,
        new_data,
        shared_results,
        strided_results,
        lambda x: (x.contiguous(), x.detach(), x[1:].T, x.view(torch.int32)[1]),
        lambda x: {"size": x.shape[0] * 2, "none": None, "made": torch.arange(3), "x": [x + 1]},
    ],
)
@pytest.mark.parametrize("dynamic", [False, full(True)])
def test_writes_and_aliases(function, dynamic):
    behaves_as_eager(function, lambda x: [x], lambda x: [x], dynamic=dynamic)


@pytest.mark.full
def test_strides_decide_whether_a_write_reaches_the_input():
    behaves_as_eager(
        lambda x: x.reshape(-1).add_(1),
        *(lambda x: [x[1:]], lambda x: [x[:, ::2]], lambda x: [x[:, :3]], lambda x: [x.T]),
        dynamic=True,
    )


@pytest.mark.parametrize("count", [2, full(6)])
def test_inputs_that_share_memory(count):
    def function(a, b):
        a.mul_(2)
        c = b + 1
        b[0].sub_(3)
        return a + c, b

    calls = (
        lambda x: [x[:2, :3], x[2:, 3:]],
        lambda x: [x[:2, :3], x[1:3, 1:4]],
        lambda x: [x[:2, :3], x[:2, 3:]],
        lambda x: [x[1:3, :3], x.T[:2, 1:]],
        lambda x: [x[:2, :3], torch.from_numpy(x.numpy()[:2, 1:4])],
        lambda x: [x[:2, :3], x[2:, 3:]],
    )
    behaves_as_eager(function, *calls[:count])


@pytest.mark.full
def test_a_write_that_reaches_a_weight():
    module = Holder(gain=nn.Buffer(torch.ones(3)))
    ours = compiled(lambda x: module(x.add_(1))[0])
    assert ours(torch.ones(3)).tolist() == [2, 2, 2]
    assert ours(module.gain[:]).tolist() == [4, 4, 4]
    assert ours(torch.ones(3)).tolist() == [4, 4, 4]


def test_memory_written_as_one_type_and_read_as_another_is_refused():
    x = torch.ones(4)
    with pytest.raises(vulkite.UnsupportedError, match=r"clone\(\)"):
        compiled(lambda a, b: a.add_(1) + b)(x, x.view(torch.int32))
    assert x.tolist() == [1, 1, 1, 1]


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.count, self.total = nn.Buffer(torch.tensor(0)), nn.Buffer(torch.zeros(3))
        self.last, self.gain = nn.Buffer(torch.zeros(3)), nn.Parameter(torch.randn(3))

    def forward(self, x):
        self.count.add_(1)
        torch._dynamo.graph_break()
        self.total[1:].add_(x[1:])
        self.last = self.last * 0.5 + x
        return self.gain * self.total / self.count + self.last


@pytest.mark.parametrize("freezing", [full(False), True])
@pytest.mark.parametrize("mode", [torch.no_grad, full(torch.inference_mode)])
def test_buffers_that_change_in_every_call(models, freezing, mode):
    reference = copy.deepcopy(module := Averaging())
    ours = compiled(module, options={"freezing": freezing})
    with mode():
        for step, x in enumerate(torch.randn(8, 3)):
            if step == 4:
                count = len(models)
            assert_matches(ours(x), reference(x))
            assert_matches(dict(module.state_dict()), dict(reference.state_dict()))
    assert len(models) == count


# Python's numbers.


def test_a_number_in_arithmetic_needs_no_new_model(models):
    def function(x, gain, count):
        y = torch.lerp(x * (1 - gain), x / math.sqrt(count), gain).clamp(-gain, gain)
        y += count
        return y.masked_fill(x > gain, gain), x.long() * count, gain * 2, count + 1

    ours, x = compiled(function), torch.randn(3, 4) * 2
    for step in range(12):
        numbers = 0.1 + step / 7, step + 2
        assert_same_tensors(ours(x, *numbers), function(x, *numbers))
    assert len(models) == 2


@pytest.mark.full
def test_any_other_number_is_compiled_in():
    def function(x, slope, count):
        return F.leaky_relu(x, slope)[:count] * slope, x.half() * slope

    ours, x = compiled(function, dynamic=True), torch.randn(5, 4)
    for numbers in (0.25, 2), (0.5, 2), (0.5, 3), (0.25, 2):
        assert_same_tensors(ours(x, *numbers), function(x, *numbers))


@pytest.mark.full
def test_numpys_floats():
    ours = compiled(lambda x, gain: x * gain)
    results = [ours(torch.ones(1), gain).item() for gain in np.array([2.0, 3.0, 2.0])]
    assert results == [2, 3, 2]


# Settings and threads.


@pytest.mark.parametrize(
    "mode",
    ["reduce-overhead", "max-autotune", *map(full, ["lite", "max-autotune-no-cudagraphs"])],
)
def test_modes(mode):
    behaves_as_eager(lambda x: x.relu() + 1, mode=mode)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"triton.cudagraphs": True}}, r"no option 'triton.cudagraphs'.*'freezing'"),
        ({"options": {"normalize": (0, 1)}}, "no option 'normalize'"),
        ({"options": {"freezing": "no"}}, "True or False"),
        ({"options": {"precision": "fp8"}}, "precision must be"),
        ({"mode": "fast"}, "no mode 'fast'.*'max-autotune'"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(vulkite.UsageError, match=message):
        compiled(lambda x: x + 1, **settings)(torch.ones(2))


@pytest.mark.full
def test_training_mode_is_refused_and_changes_nothing():
    module = block().train()
    with pytest.raises(vulkite.UnsupportedError, match=r"eval\(\)"):
        compiled(module)(torch.randn(2, 3, 6, 6))
    assert module[1].num_batches_tracked == 0 and not module[1].running_mean.any()


@pytest.mark.full
def test_threads_call_and_compile_at_once(models):
    module = block().requires_grad_(False)
    ours, inputs = compiled(module, dynamic=True), [torch.randn(n, 3, 6, 6) for n in (2, 3, 4) * 40]
    ours(inputs[0])  # Threads that all miss Dynamo's cache would each capture a graph.
    with ThreadPoolExecutor(4) as pool:
        assert_matches([*pool.map(ours, inputs)], [*map(module, inputs)])
    assert len(models) == 3


@pytest.mark.full
def test_a_thread_calls_while_another_compiles():
    doubled, x, done = compiled(lambda x: x * 2), torch.randn(3), threading.Event()
    doubled(x)

    def keep_calling():
        while not done.wait(0.001):
            assert_matches(doubled(x), x * 2)

    with ThreadPoolExecutor(1) as pool:
        calling = pool.submit(keep_calling)
        try:
            behaves_as_eager(lambda x: x + 1, lambda x: [x], lambda x: [x[1:]], lambda x: [x[2:]])
        finally:
            done.set()
        calling.result()


# Layers.


class Overflowing(nn.Module):
    """Between its two convolutions, values are beyond fp16."""

    def __init__(self, breaks):
        super().__init__()
        self.pair, self.breaks = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3)), breaks
        self.pair[0].weight.data *= 1e6
        self.pair[1].weight.data /= 1e6
        self.last = nn.Conv2d(4, 4, 1)

    def forward(self, x):
        x = self.pair(x)
        if self.breaks:
            torch._dynamo.graph_break()
        return self.last(x)


class Stack(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.blocks = nn.ModuleList([Overflowing(breaks), Overflowing(breaks)])

    def forward(self, x):
        for each in self.blocks:
            x = each(x)
        return x


def convolutions(*models):
    steps = (step for model in models for step in model.steps if step.op == "conv2d")
    return [(step.nodes[0], step.dtype) for step in steps]


@pytest.mark.parametrize("breaks", [full(False), True])
@pytest.mark.parametrize("prefix", ["", full("0.")])
def test_keep_fp32_sees_the_layers_paths(models, breaks, prefix):
    module, x = Stack(breaks).eval(), torch.randn(1, 4, 10, 10)
    module = nn.Sequential(module) if prefix else module
    options = {"precision": "fp16", "keep_fp32": ["*.pair.*", f"{prefix}blocks.1.last"]}
    with torch.no_grad():
        assert_matches(compiled(module, options=options)(x), module(x), 3e-3)
    assert convolutions(*models) == convolutions(vulkite.compile(module, (x,), **options))


@pytest.mark.parametrize("make", [block, full(partial(Stack, False))])
def test_a_glob_that_matches_nothing_in_a_whole_model_is_refused(make):
    module = make()
    x = torch.randn(1, next(module.parameters()).shape[1], 10, 10)
    with pytest.raises(vulkite.UsageError, match="'haed', which matches no node"):
        compiled(module, options={"precision": "fp16", "keep_fp32": "haed"})(x)


def test_an_index_out_of_range_names_its_layer():
    module = nn.Sequential()
    module.add_module("table", nn.Embedding(4, 3))
    with pytest.raises(vulkite.InputError, match="table"):
        compiled(module)(torch.tensor([1, 4]))


PADDING = {"src_key_padding_mask": torch.tensor([[0, 0, 0, 1, 1], [0, 0, 0, 0, 0]]).bool()}
CAUSAL = {"src_mask": torch.ones(5, 5).triu(1).bool()}


@pytest.mark.parametrize(
    ("settings", "masks"),
    [
        ({}, PADDING),
        full({}, {}),
        full({"norm_first": True, "activation": "gelu"}, CAUSAL),
        full({"layer_norm_eps": 0.1}, PADDING | CAUSAL),
        full({}, {"src_mask": torch.arange(25.0).view(5, 5) % 3}),
    ],
)
def test_the_fast_path_of_an_encoder_layer(settings, masks):
    layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, **settings).eval()
    for weight in layer.parameters():
        nn.init.normal_(weight, std=0.3)
    agree(partial(compiled(layer), **masks), partial(layer, **masks), torch.randn(2, 5, 16))
