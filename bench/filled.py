"""Time the small GPUs' plans beside ncnn on a large GPU, with a picture enlarged until it is full.

python -m bench.filled

At batch 1 a large GPU is mostly idle, so times show overhead. These show the kernels themselves.
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from bench import report
from bench.compare import write_files
from bench.engines import ENGINES
from bench.turns import in_turns, median_seconds

PROFILES = "amd-rdna2", "adreno-740", "apple-m1", "intel-xe", "mali-g610"


def planned(files, profile):
    """In fp16, with this device's largest binding so that nothing is cut into bands."""
    import vulkite
    from vulkite import importers, planner, targets

    limit = vulkite.devices()[0].max_binding_bytes
    target = targets.for_device(replace(targets.PROFILES[profile], max_binding_bytes=limit))
    graph = importers.import_model(files.with_suffix(".onnx"), importers.Request()).graph
    return vulkite.Model(planner.plan(graph, target, half=True))


def prepare(files, engine, precision):
    x, expected = np.load(files.with_suffix(".npz")).values()
    call = planned(files, engine) if engine in PROFILES else ENGINES[engine](files, x, precision)
    error = np.linalg.norm(call(x).reshape(expected.shape) - expected) / np.linalg.norm(expected)
    return lambda: {"ms": 1e3 * median_seconds(lambda: call(x)), "error": float(error)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=["mobilenet_v2", "resnet18"])
    parser.add_argument("--scale", type=int, default=8, help="of the picture's sides")
    arguments = parser.parse_args()
    runs = [
        ("ncnn", "fp32"),
        ("ncnn", "fp16"),
        *((name, "fp16") for name in ("vulkite", *PROFILES)),
    ]
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for model in arguments.models:
            files = Path(folder, name := f"{model}@{arguments.scale}")
            outcomes = in_turns(write_files, [(files, name, 1, ["ncnn"])])
            outcomes += in_turns(prepare, [(files, *run) for run in runs])
            for failure in (each for each in outcomes if isinstance(each, Exception)):
                print(failure, file=sys.stderr)
            timed = [None if isinstance(each, Exception) else each for each in outcomes[1:]]
            peer = timed[0] and timed[0]["ms"]
            rows.append([model, *map(report.cell, timed)])
            rows.append(["  over ncnn's fp32", *(report.ratio(peer, each) for each in timed)])
    print("Milliseconds, with each relative L2 error in brackets.\n")
    print(report.table(["Model", *(" ".join(run) for run in runs)], rows))


if __name__ == "__main__":
    main()
