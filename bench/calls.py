"""What surrounds the GPU's work, and what tuning gains: python -m bench.calls a.onnx b.onnx"""

import argparse
import os
import tempfile
import time

import numpy as np
import onnxruntime

import vulkite
from bench.report import table
from bench.turns import median_seconds
from vulkite.program.signature import made_up_inputs
from vulkite.runtime.transfers import Mapped

HEADINGS = ["Model", "Python, us", "Copy, us", "GPU, us", "map, us", "Of the slower"]
HEADINGS += ["Tuning, s", "Untuned over tuned", "Errors"]


def measure(path, tune):
    model = vulkite.compile(path, precision="fp16")
    [(name, x)] = made_up_inputs(model.program).items()
    model(x)
    [recording] = model._pool.idle[0].recordings.values()
    median_seconds(lambda: model(x), warm=1)
    copy, gpu = median_seconds(lambda: recording.inputs[0].write(x)), model.time(x).total
    streamed = median_seconds(lambda: sum(1 for _ in model.map([x] * 100))) / 100
    # All that is left of a call without its copies, and with a driver that answers at once.
    inputs, outputs = recording.inputs, recording.outputs
    recording.inputs, recording._ends = [], []
    recording.outputs = [Mapped([np.zeros(1)], 0) for _ in outputs]
    for commands in recording._submits:
        commands.lib = Instant
    python = median_seconds(lambda: model(x))
    recording.inputs, recording.outputs = inputs, outputs
    recording._submits = recording._record()
    row = [f"{1e6 * seconds:.0f}" for seconds in (python, copy, gpu, streamed)]
    row += [f"{max(copy, gpu) / streamed:.0%}", "", ""]
    models = [model]
    if tune:
        start = time.perf_counter()
        models.append(vulkite.compile(path, precision="fp16", tune=True))
        row[-2] = f"{time.perf_counter() - start:.0f}"
        rounds = [[median_seconds(lambda m=m: m(x)) for m in models] for _ in range(3)]
        untuned, tuned = np.min(rounds, axis=0)
        row[-1] = f"{untuned / tuned:.2f}x"
    exact = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(
        None, {name: x}
    )[0]
    errors = (np.linalg.norm(each.run(x)[0] - exact) / np.linalg.norm(exact) for each in models)
    return [os.path.basename(path), *row, ", ".join(f"{error:.0e}" for error in errors)]


class Instant:
    vkQueueSubmit = vkGetFenceStatus = vkResetFences = staticmethod(lambda *_: 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="each with one input")
    parser.add_argument("--tune", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["VULKITE_CACHE_DIR"]:
        for path in arguments.models:  # Tuning takes up to a minute for each.
            print(table(HEADINGS, [measure(path, arguments.tune)]), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
