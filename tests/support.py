"""Building small models, and comparing Vulkite with PyTorch and ONNX Runtime."""

import io
import math
from dataclasses import replace
from functools import partial
from random import Random

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from torch.utils import _pytree as pytree

import vulkite
from tests.checked import checked_model
from vulkite import importers, planner, targets
from vulkite.runtime.device import open_device
from vulkite.runtime.probe import probed
from vulkite.targets import chips

# Relative L2 error. One rounding to fp16 is at most 4.9e-4, and a small layer makes about three.
TOLERANCE = {None: 1e-5, "fp16": 1.5e-3}


class Function(torch.nn.Module):
    """`function(*inputs, *parts)`, where parts are layers or constant tensors."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, parts
        self.layers = torch.nn.ModuleList(p for p in parts if isinstance(p, torch.nn.Module))

    def forward(self, *inputs):
        layers = iter(self.layers)
        parts = (next(layers) if isinstance(p, torch.nn.Module) else p for p in self.parts)
        return self.function(*inputs, *parts)


def error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)


def assert_matches(actual, expected, tolerance=TOLERANCE[None]):
    for ours, theirs in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert ours.dtype == theirs.dtype
        if theirs.dtype.kind == "f":
            assert error(ours, theirs) <= tolerance
        else:
            np.testing.assert_array_equal(ours, theirs, strict=True)


def tensors(*inputs):
    """A tuple stands for a random tensor of that shape."""
    return tuple(torch.randn(x) if isinstance(x, tuple) else x for x in inputs)


def check(module, *inputs, precision=None, **options):
    """Compile a module or a function, and compare one call with PyTorch."""
    module = (module if isinstance(module, torch.nn.Module) else Function(module)).eval()
    inputs = tensors(*inputs)
    model = vulkite.compile(module, inputs, precision=precision, **options)
    with torch.no_grad():
        assert_matches(model(*inputs), module(*inputs), TOLERANCE[precision])
    return model


def ops(model):
    return [step.op for step in model.steps]


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def integers(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(
        limits.min, limits.max, shape, dtype, True
    )


def node(op, inputs, outputs="y", **attributes):
    """Names are separated by spaces, and "_" skips an optional input."""
    domain, _, op = op.rpartition(".")
    inputs = ["" if name == "_" else name for name in inputs.split()]
    return helper.make_node(op, inputs, outputs.split(), domain=domain, **attributes)


def onnx_model(nodes, inputs, constants=None, outputs="y", opset=21):
    """An input is an example array, or the shape of a float tensor."""

    def declare(name, x):
        dtype, shape = (x.dtype, x.shape) if hasattr(x, "dtype") else (np.dtype("float32"), x)
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)

    graph = helper.make_graph(
        nodes if isinstance(nodes, list) else [nodes],
        "test",
        [declare(*item) for item in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs.split()],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in (constants or {}).items()],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def run_onnxruntime(model, feeds, optimize=True):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # Else AVX2 saturates.
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    data = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    results = onnxruntime.InferenceSession(data, options).run(None, feeds)
    return results[0] if len(results) == 1 else tuple(results)


def run_onnx(nodes, inputs, constants=None, outputs="y", opset=21, **options):
    return vulkite.compile(onnx_model(nodes, inputs, constants, outputs, opset), **options)(
        **inputs
    )


def check_onnx(nodes, inputs, constants=None, outputs="y", opset=21, precision=None, **options):
    proto = onnx_model(nodes, inputs, constants, outputs, opset)
    model = vulkite.compile(proto, precision=precision, **options)
    assert_matches(model(**inputs), run_onnxruntime(proto, inputs), TOLERANCE[precision])
    return model


def export_onnx(module, *inputs, **options):
    file = io.BytesIO()
    torch.backends.mha.set_fastpath_enabled(False)
    torch.onnx.export(module, inputs, file, dynamo=False, **{"input_names": ["x"], **options})
    return onnx.load_from_string(file.getvalue())


def graph_of(source, *inputs, **request):
    return importers.import_model(source, importers.Request(inputs or None, **request)).graph


def roomy_target():
    """This device, with rules that exclude no candidate."""
    return replace(
        targets.for_device(probed(open_device())),
        registers=256,
        thread_bytes=16,
        prefetches_epilogue=True,
        unrolls_loops=True,
        uses_staged_core=True,
        chip=None,
    )


def target_with_bindings_of(nbytes, target=None):
    target = target or targets.named("baseline")
    return replace(target, device=replace(target.device, max_binding_bytes=nbytes))


def planned_for(target, source, *inputs, half=True, winner=None, **request):
    """The model for a profile or a target. `winner` takes each decision that offers it."""
    target = targets.named(target) if isinstance(target, str) else target
    graph = graph_of(source, *inputs, **request)
    program = planner.prepare(graph, target, half, winners=lambda key: winner).plan()
    if unmet := program.unmet_by(probed(open_device())):
        pytest.skip(f"{open_device().info.name} lacks {unmet[0]}")
    return vulkite.Model(program)


def arithmetics(model):
    """Those of its steps that have a choice."""
    return [step.config["arithmetic"] for step in model.steps if step.config.get("arithmetic")]


def _steps_of(graph, op, precision):
    """A planner, and its groups that end in `op`. Layers are paired only if `op` needs that."""
    pairs_layers = op in ("pair", "pooled_product", "normed_matmul")
    chip = chips.AMD if op == "block" else None
    target = replace(roomy_target(), pairs_layers=pairs_layers, cores=8, chip=chip)
    plan = planner.prepare(graph, target, precision == "fp16", winners=lambda key: "fused")

    def kind(group):
        anchor = group.anchor or group.root
        return [anchor.op.name(), "pair", "block"][len(group.parts) - 1]

    return plan, [group for group in plan.groups if kind(group) == op]


def with_config(graph, op, config, precision=None):
    """The model in checked mode, with `config` forced on its steps of kind `op`."""
    plan, chosen = _steps_of(graph, op, precision)
    assert chosen
    configs = [config if g in chosen else plan.draft(g).candidates()[0] for g in plan.groups]
    run = checked_model(plan, configs)
    return lambda *args, **named: plan.program([]).arranged(run(*args, **named))


def candidates_of(graph, op, precision=None):
    plan, chosen = _steps_of(graph, op, precision)
    return plan.draft(chosen[0]).candidates()


def _choices(config, ignored):
    """A pair's own GEMM is arranged to fit its patch, so only that GEMM's core is a choice."""
    fields = vars(config).items()
    return {(key, getattr(value, "core", value)) for key, value in fields if key not in ignored}


def _bulk(config):
    """Roughly, how much code a GEMM unrolls."""
    if getattr(config, "core", "") == "direct":
        return (math.prod(config.tile) * getattr(config, "ahead", 1)) ** 2
    if not hasattr(config, "slab"):
        return 1
    return (
        math.prod(config.tile) * config.slab / config.split + sum(config.block) * config.slab / 16
    )


def sampled(configs, request, extra=2, every=1, ignored=()):
    """With --full, `every` nth. Otherwise each value of each field once, and a seeded few more."""
    if request.config.getoption("--full"):
        return configs[::every]
    if open_device().info.kind == "software":  # It takes seconds to compile each of these.
        configs = [c for c in configs if not hasattr(c, "ahead") or _bulk(c) <= 64]
    shuffled, chosen, seen = Random(request.node.name).sample(configs, len(configs)), [], set()
    choices = partial(_choices, ignored=ignored)
    while shuffled:
        # A software driver is slow to compile a large kernel, so small ones come first.
        best = max(shuffled, key=lambda config: len(choices(config) - seen) / _bulk(config) ** 0.5)
        if seen >= choices(best):
            break
        seen |= choices(best)
        chosen.append(best)
        shuffled.remove(best)
    return chosen + sorted(shuffled[: 4 * extra], key=_bulk)[:extra]


def needs(configs, feature):
    if not configs:
        pytest.skip(f"{open_device().info.name} has no {feature}")
    return configs
