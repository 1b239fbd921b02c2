"""Time each layer's candidate configurations, as data for the default rules.

    python -m bench.sweep results.json.gz a.onnx:fp32:1 a.onnx:fp16:32 a.int8.onnx:fp16:1

`python -m bench.fit` then fits the GEMM cost model to them.
"""

import argparse
import random
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from bench import timings
from bench.turns import in_turns, median_seconds
from vulkite import importers, planner, sizes, targets
from vulkite.kernels import gemm
from vulkite.program import Block
from vulkite.runtime.device import open_device
from vulkite.runtime.probe import probed
from vulkite.runtime.slots import SlotPool

REPEATS = 2  # A model meets some steps with their code in the cache, and some without.


def layers(sources, target):
    """Each distinct layer once: a description, its planner and its group."""
    seen = set()
    for source in sources:
        path, precision, batch = source.rsplit(":", 2)
        first = importers.import_model(path, importers.Request()).graph.inputs[0]
        request = importers.Request(shapes={first.name: [int(batch), *first.shape[1:]]})
        graph = importers.import_model(path, request).graph
        plan = planner.prepare(graph, target, precision == "fp16")
        for group in plan.groups:
            draft = plan.draft(group)
            job, kernel = draft.job, draft.kernel
            layer = {"op": kernel.name(job), "dtype": job.dtype, "shape": str(job.node.shape)}
            layer["kernel"] = kernel.__name__
            layer["inputs"] = str([x.shape for x in job.node.inputs])
            if job.producer:
                layer["inputs"] += str(job.producer.node.inputs[0].shape)
            if kernel is gemm:
                layer["extents"] = gemm.cost.extents_of(gemm.problem_of(job))._asdict()
            if str(layer) not in seen:
                seen.add(str(layer))
                yield {**layer, "source": Path(source).name}, plan, group


def load(plan, group, best, others):
    """One program that runs each chosen candidate several times, on scratch memory."""
    offered = plan.draft(group).candidates()
    configs = []
    for core in dict.fromkeys(getattr(config, "core", "") for config in offered):
        alike = [config for config in offered if getattr(config, "core", "") == core]
        rest, share = alike[best : 20 * best], 6 if configs else 1
        configs += alike[: best // share] + random.sample(rest, min(others // share, len(rest)))
    steps = [plan.draft(group).trace(config) for config in configs]
    steps.insert(0, steps[-1])  # The first stretch of a run is slower, so it is dropped.
    scratch = {}
    for block in (block for step in steps for block in step.bindings):
        key = block if block.role != "weights" else "weights"
        nbytes = max(sizes.evaluate(block.nbytes), scratch[key].nbytes if key in scratch else 0)
        scratch[key] = Block(block.name, "activation", nbytes)
    steps = [
        replace(
            step,
            bindings=tuple(scratch.get(block) or scratch["weights"] for block in step.bindings),
        )
        for step in steps
        for _ in range(REPEATS)
    ]
    pool = SlotPool(replace(plan.program(steps), inputs=(), outputs=()), open_device())
    return pool.use(lambda slot: slot.recording((), dict))  # Nothing else uses this pool.


def prepare(source, arguments):
    target = targets.for_device(probed(open_device()))
    wanted = [item for item in layers([source], target) if arguments.kernel in item[0]["kernel"]]
    deadline, loaded = time.monotonic() + arguments.seconds, []
    for layer, plan, group in random.sample(wanted, len(wanted)):
        if time.monotonic() < deadline:
            loaded.append((layer, load(plan, group, arguments.best, arguments.others)))

    def timed(layer, recording):
        marks = range(len(recording.dispatches.steps) + 1)
        runs = np.median(recording.gpu_seconds(marks, runs=9), axis=0)
        seconds = runs.reshape(-1, REPEATS).mean(1)[1:]
        configs = [step.config for step in recording.dispatches.steps[REPEATS::REPEATS]]
        return {**layer, "configs": configs, "microseconds": (seconds * 1e6).round(2).tolist()}

    def measure():
        median_seconds(lambda: loaded[0][1].run([]), window=0)
        return [timed(*item) for item in loaded]

    return measure


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("sources", nargs="+", help="MODEL:PRECISION:BATCH")
    parser.add_argument("--kernel", default="", help="only this module of kernels, such as gemm")
    parser.add_argument("--best", type=int, default=12, help="how many of the rules' favourites")
    parser.add_argument("--others", type=int, default=12, help="how many more, at random")
    parser.add_argument("--seconds", type=float, default=60, help="compile for this long at most")
    arguments = parser.parse_args()
    results = []
    for outcome in in_turns(prepare, [(source, arguments) for source in arguments.sources]):
        if isinstance(outcome, Exception):
            print(outcome)
        else:
            results += outcome
    timings.write(arguments.results, results)
    print(f"{len(results)} layers, {sum(len(r['configs']) for r in results)} candidates")


if __name__ == "__main__":
    main()
