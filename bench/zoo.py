"""Check every torchvision classifier, and the smallest model of each timm family, in fp32.

python -m bench.zoo [NAME ...]
"""

import argparse
import copy
import multiprocessing
import warnings
from collections import Counter
from functools import partial

import timm
import torch
import torchvision

import vulkite
from bench.models import with_real_statistics
from vulkite import importers, planner, targets


def names():
    """timm's come as families, which `smallest` resolves."""
    classifiers = torchvision.models.list_models(torchvision.models)
    classifiers.sort(
        key=lambda n: -torchvision.models.get_model_weights(n).DEFAULT.meta["num_params"]
    )
    return [f"torchvision/{n}" for n in classifiers] + [f"timm/{n}" for n in timm.list_modules()]


def smallest(family):
    def parameters(name):
        try:
            with torch.device("meta"):
                return sum(p.numel() for p in timm.create_model(name).parameters())
        except (RuntimeError, NotImplementedError):  # Some cannot be built without data.
            return float("inf")

    listed = timm.list_models(module=family, exclude_filters="test_*")
    hints = "atto", "femto", "pico", "nano", "xxs", "tiny", "xs", "small", "mini", "_t", "0", "_s"
    likely = sorted(
        listed, key=lambda n: (next((i for i, h in enumerate(hints) if h in n), 99), len(n))
    )
    return min(likely[:3], key=parameters)


def build(name):
    library, _, name = name.partition("/")
    if library == "timm":
        name = name if timm.is_model(name) else smallest(name)
        module = timm.create_model(name)
        shape = module.default_cfg["input_size"]
    else:
        module = torchvision.models.get_model(name)
        shape = (3, 299, 299) if name == "inception_v3" else (3, 224, 224)
    for parameter in module.parameters():
        if parameter.abs().max() < 1e-3:  # A branch that starts switched off would hide faults.
            parameter.normal_(0, 0.1)
    return f"{library}/{name}", with_real_statistics(module, shape, batch=2), torch.randn(1, *shape)


def error(actual, expected):
    actual, expected = (torch.utils._pytree.tree_leaves(y)[0] for y in (actual, expected))
    return float((actual - expected).norm() / expected.norm())


def check(name, plan_only):
    """The model's name, its verdict, and a detail."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    try:
        name, module, x = build(name)
        program = torch.export.export(module, (x,))
    except Exception as problem:
        return name, "not exported", repr(problem)
    try:
        if plan_only:
            graph = importers.import_model(program, importers.Request()).graph
            return (
                name,
                "planned",
                f"{len(planner.plan(graph, targets.named('baseline')).steps)} steps",
            )
        y = vulkite.compile(program)(x)
    except vulkite.VulkiteError as problem:
        return name, "refused", str(problem)
    except Exception as problem:
        return name, "crashed", repr(problem)
    if (ours := error(y, expected := module(x))) <= 1e-4:
        return name, "right", f"{ours:.0e}"
    exact = copy.deepcopy(module).double()(x.double())
    ours, noise = error(y, exact), error(expected, exact)
    return (
        name,
        "right" if ours <= 3 * noise else "wrong",
        f"{ours:.0e}; PyTorch's own fp32 {noise:.0e}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="such as timm/resnet or torchvision/alexnet")
    parser.add_argument("--plan-only", action="store_true", help="compile, but run nothing")
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    verdicts, work = Counter(), partial(check, plan_only=arguments.plan_only)
    with multiprocessing.get_context("spawn").Pool(arguments.workers) as pool:
        for name, verdict, detail in pool.imap_unordered(work, arguments.names or names()):
            verdicts[verdict] += 1
            print(f"{name}: {verdict}: {' '.join(detail.split())[:300]}", flush=True)
    print(dict(verdicts))


if __name__ == "__main__":
    main()
