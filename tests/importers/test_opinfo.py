"""PyTorch's OpInfo samples: each must match eager PyTorch, or be refused when compiling.

`VULKITE_TEST_SAMPLES` sets how many samples of each op `--full` takes.
"""

import os
import traceback
from collections import Counter
from functools import cache

import pytest
import torch
from torch.utils import _pytree as pytree

import vulkite
from tests.support import Function
from vulkite.importers.torch import decomposed

SAMPLES = int(os.environ.get("VULKITE_TEST_SAMPLES", 6))
SHARDS = 8
AT_LEAST = 0.4  # The share of each shard that must match, so that refusing everything fails.
# A type, and how many of a sample's tensors are inputs. Constants take other paths.
VARIANTS = {
    "float32": (torch.float32, None),
    "weights": (torch.float32, 1),
    "int64": (torch.int64, None),
    "bool": (torch.bool, None),
}
# Ops that may put equal values in any order, and the axis that their arguments give.
SORTS = {
    **dict.fromkeys(["sort", "argsort"], lambda dim=-1, *_, **__: dim),
    "topk": lambda k, dim=-1, *_, **__: dim,
}
pytestmark = pytest.mark.filterwarnings("ignore")


@cache
def op_infos():
    """Imported late, since it takes seconds."""
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db}


def tensors_in(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if torch.is_tensor(leaf)]


def samples_of(info, dtype, count):
    """Numbered samples: the first scalar, the first that is empty, and an even spread of all."""
    torch.manual_seed(0)
    samples = [(s.input, s.args, s.kwargs) for s in info.sample_inputs("cpu", dtype)]
    scalar = [i for i, s in enumerate(samples) if any(x.ndim == 0 for x in tensors_in(s)[:1])]
    empty = [i for i, s in enumerate(samples) if any(x.numel() == 0 for x in tensors_in(s))]
    chosen = {*scalar[:1], *empty[:1]}
    others = [i for i in range(len(samples)) if i not in chosen]
    spread = torch.linspace(len(others) - 1, 0, min(count - len(chosen), len(others)))
    return {i: samples[i] for i in sorted([*chosen, *(others[at] for at in spread.round().long())])}


def as_function(info, sample):
    """The op as a function of the sample's tensors."""
    leaves, layout = pytree.tree_flatten(sample)

    def call(*tensors):
        given = iter(tensors)
        x, args, kwargs = layout.unflatten(next(given) if torch.is_tensor(x) else x for x in leaves)
        return info.op(x, *args, **kwargs)

    return call


def comparable(info, sample, result):
    """A result as a list of tensors, less what torch leaves unspecified."""
    leaves = [torch.as_tensor(leaf) for leaf in pytree.tree_leaves(result) if leaf is not None]
    if "empty" in info.name:  # Its values are uninitialised.
        return [torch.zeros_like(leaf) for leaf in leaves]
    if info.name in SORTS:
        x, args, kwargs = sample
        leaves[-1] = x.gather(SORTS[info.name](*args, **kwargs), leaves[-1])
    return leaves


def difference(info, sample, *results):
    """What differs between two results, in words, or nothing."""
    actual, expected = (comparable(info, sample, result) for result in results)
    try:
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    except AssertionError as error:
        return " ".join(str(error).split())
    return ""


def verdict(info, sample, input_count=None):
    """A word, and the details. Tensors beyond `input_count` are constants of the model."""
    tensors, function = tensors_in(sample), as_function(info, sample)
    inputs = tuple(tensors[:input_count])
    module = Function(function, *tensors[len(inputs) :]).eval()
    try:
        expected = function(*(x.clone() for x in tensors))
    except Exception as error:
        return "invalid", str(error)
    try:
        model = vulkite.compile(module, inputs)
    except vulkite.ModelError as error:  # A kernel that the driver rejects is no refusal.
        return "refused", str(error)
    with model:
        actual = model(*inputs)
    if not (problem := difference(info, sample, actual, expected)):
        return "right", ""
    theirs = decomposed(torch.export.export(module, inputs)).module()(*inputs)
    word = "wrong" if difference(info, sample, actual, theirs) else "as torch decomposes it"
    return word, problem


def tally(infos, dtype, count, input_count=None):
    """How many samples get each verdict. None may be wrong or crash."""
    verdicts, faults = Counter(), []
    for info in infos:
        for number, sample in samples_of(info, dtype, count).items():
            if input_count and len(tensors_in(sample)) <= input_count:
                continue  # It has no constants, so another variant has run it.
            try:
                word, details = verdict(info, sample, input_count)
            except Exception:
                word, details = "crashed", traceback.format_exc(-4)
            verdicts[word] += 1
            if word in ("wrong", "crashed"):
                faults.append(f"{info.full_name}, sample {number}, {word}: {details}")
    print(dict(verdicts))
    assert not faults, "\n".join(faults)
    return verdicts


def test_a_few_ops():
    infos = [op_infos()[name] for name in ("var", "topk", "roll", "gather")]
    assert tally(infos, torch.float32, 3) == {"right": 12}


@pytest.mark.full
@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_op(variant, shard):
    dtype, input_count = VARIANTS[variant]
    infos = [info for info in op_infos().values() if info.supports_dtype(dtype, "cpu")]
    verdicts = tally(infos[shard::SHARDS], dtype, SAMPLES, input_count)
    assert verdicts["right"] >= AT_LEAST * verdicts.total()
