"""Time and memory at ten times the pixels, the batch and the nodes: python -m bench.growth"""

import resource
import time
from multiprocessing import get_context

import torch
from torch import nn

import vulkite
from bench import models
from bench.report import table
from bench.turns import median_seconds

HEADINGS = ["Ten times the", "Compiling", "Its host memory", "A call", "GPU memory", "Error"]


def build(growing, factor):
    if growing == "nodes":
        layers = (m for _ in range(60 * factor) for m in (nn.Conv2d(16, 16, 3, 1, 1), nn.Tanh()))
        return nn.Sequential(*layers).requires_grad_(False), torch.randn(1, 16, 28, 28)
    side = round(224 * factor**0.5) if growing == "pixels" else 224
    return models.build("mobilenet_v2", factor if growing == "batch" else 1, (3, side, side))


def measure(growing, factor):
    module, x = build(growing, factor)
    start = time.perf_counter()
    model = vulkite.compile(module, x)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    error = float((model(x) - (y := module(x))).norm() / y.norm())
    return seconds, peak, median_seconds(lambda: model(x), 1), sum(model.memory.values()), error


def main():
    rows = []
    with get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for growing in "pixels", "batch", "nodes":
            usual, large = (pool.apply(measure, (growing, factor)) for factor in (1, 10))
            ratios = (f"{b / a:.1f}x" for a, b in zip(usual[:-1], large))
            rows.append([growing, *ratios, f"{large[-1]:.0e}"])
    print(table(HEADINGS, rows))


if __name__ == "__main__":
    main()
