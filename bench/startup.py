"""From a new process to a first result: compiling, compiling again, and loading. Linux only.

python -m bench.startup resnet50.onnx
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

CHILD = """
import re, sys, time
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
start = time.perf_counter()
import numpy, vulkite
imported = time.perf_counter()
vulkite.runtime.device.open_device()
opened, idle = time.perf_counter(), peak()
model = vulkite.compile(sys.argv[1], precision=sys.argv[2] or None)
model(numpy.zeros(model.inputs[0].shape, "f"))
print(imported - start, opened - imported, time.perf_counter() - opened, (peak() - idle) / 1e6)
model.save(sys.argv[3])
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    source = parser.parse_args().model
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "m.vulkite")
        caches = dict.fromkeys(
            ["VULKITE_CACHE_DIR", "MESA_SHADER_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH"], folder
        )
        print(
            "| | Import, s | Driver, s | Model, s | Total, s | Host memory, MB |\n"
            + "| --- " * 6
            + "|"
        )
        for label, path, precision in (
            ("Compile in fp32, with empty caches", source, "fp32"),
            ("Compile in fp16, with empty caches", source, "fp16"),
            ("Compile in fp16 again", source, "fp16"),
            ("Load the saved fp16 program", saved, ""),
        ):
            if "empty" in label:
                caches = dict.fromkeys(caches, tempfile.mkdtemp(dir=folder))
            command = [sys.executable, "-c", CHILD, path, precision, saved]
            *seconds, megabytes = map(
                float, subprocess.check_output(command, env=os.environ | caches).split()
            )
            print(
                "|",
                " | ".join(
                    [label, *(f"{s:.2f}" for s in (*seconds, sum(seconds))), f"{megabytes:.0f}"]
                ),
                "|",
            )
        print(f"\nThe saved program is {saved.stat().st_size / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
