"""From a new process to a first result: compiling, compiling again, and loading. Linux only.

python -m bench.startup resnet50.onnx
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from bench.report import table

CHILD = """
import re, sys, time
start = time.perf_counter()
import numpy
with_numpy = time.perf_counter()
import vulkite
imported = time.perf_counter()
if sys.argv[1:]:
    model = vulkite.compile(sys.argv[1], precision=sys.argv[2] or None)
    model(numpy.zeros(model.inputs[0].shape, "f"))
else:
    vulkite.runtime.device.open_device()
done, status = time.perf_counter(), open("/proc/self/status").read()
peak = int(re.search(r"VmHWM:\\s*(\\d+)", status)[1]) * 1024 / 1e6
print(with_numpy - start, imported - with_numpy, done - imported, peak)
if sys.argv[3:]:
    model.save(sys.argv[3])
"""
CACHES = "VULKITE_CACHE_DIR", "MESA_SHADER_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH"


def measure(cache, *arguments, runs=5):
    """Seconds to import NumPy, to import Vulkite and for the rest, and the peak megabytes."""
    command, env = (
        [sys.executable, "-c", CHILD, *arguments],
        os.environ | dict.fromkeys(CACHES, cache),
    )
    outputs = (subprocess.check_output(command, env=env).split() for _ in range(runs))
    return np.median([[*map(float, output)] for output in outputs], axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    source = parser.parse_args().model
    with tempfile.TemporaryDirectory() as folder:
        saved, (first, second) = (
            Path(folder, "m.vulkite"),
            (tempfile.mkdtemp(dir=folder) for _ in "ab"),
        )
        cases = {
            "Compile in fp32, with empty caches": measure(first, source, "fp32", runs=1),
            "Compile in fp16, with empty caches": measure(second, source, "fp16", saved, runs=1),
            "Compile in fp16 again": measure(second, source, "fp16", runs=3),
            "Load the saved fp16 program": measure(second, saved, ""),
        }
        numpy, own, driver, idle = measure(second)
        rows = [
            [label, f"{seconds:.2f}", f"{seconds - driver:.2f}", f"{peak - idle:.0f}"]
            for label, (_, _, seconds, peak) in cases.items()
        ]
        print(
            table(
                ["To the first result", "Seconds", "Beyond the driver's", "Host memory, MB"], rows
            )
        )
        print(f"\nImporting takes {numpy:.2f} s for NumPy and {own:.2f} s for the rest.")
        print(f"Opening an idle device takes {driver:.2f} s.")
        print(f"The saved program is {saved.stat().st_size / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
