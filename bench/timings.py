"""A sweep's file: gzipped JSON, with each layer's configurations and their microseconds."""

import gzip
import json
from typing import NamedTuple

from vulkite.kernels.gemm import cost, register_fma, register_mma, shared_fma, shared_mma

_CORES = {"direct": register_mma, "matrix": shared_mma, "staged": shared_fma}


class Gemm(NamedTuple):
    extents: cost.Extents
    microseconds: dict[cost.Config, float]

    def regret(self, target):
        """How much slower the cost model's choice is than the best that was timed."""
        times = self.microseconds
        choice = min(times, key=lambda config: cost.nanoseconds(self.extents, config, target))
        return times[choice] / min(times.values()) - 1


def write(path, layers):
    path.write_bytes(gzip.compress(json.dumps(layers).encode(), mtime=0))


def read_gemms(*paths):
    """Each distinct GEMM in these files, with all of its timings."""
    timed = {}
    for path in paths:
        for layer in json.loads(gzip.decompress(path.read_bytes())):
            if "extents" in layer:
                known = timed.setdefault(cost.Extents(**layer["extents"]), {})
                known.update(zip(map(_config, layer["configs"]), layer["microseconds"]))
    return [Gemm(*item) for item in timed.items()]


def _config(fields):
    kind = _CORES.get(fields["core"], register_fma).Config
    return kind(**{k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()})
