"""Fit the GEMM cost model to timings from `bench.sweep`, and print its weights.

python -m bench.fit results.json [more.json ...] --cores 132
"""

import argparse
import itertools
import json
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from vulkite.kernels.gemm import cost, direct_core, matrix_core, staged_core, thread_core


def config_of(fields):
    kind = {"direct": direct_core, "matrix": matrix_core, "staged": staged_core}.get(
        fields["core"], thread_core
    ).Config
    return kind(**{k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()})


def fit(layers, cores, families):
    """Errors are relative, and weigh most where a configuration is near its layer's best."""
    rows = [
        (number, cost.family(config), cost.counts(extents, config, cores), time, time / min(times))
        for number, (extents, configs, times) in enumerate(layers)
        for config, time in zip(configs, times)
    ]
    counted = ((f, side, both[side]) for _, f, both, *_ in rows for side in (0, 1))
    keys = sorted(
        {(f, side, name) for f, side, counts in counted for name in counts if counts[name]}
    )
    table = np.array(
        [
            [both[side].get(name, 0) * (f == own) for f, side, name in keys]
            for _, own, both, *_ in rows
        ]
    )
    layer, times, excess = (np.array([row[at] for row in rows]) for at in (0, 3, 4))
    is_work, typical = (
        np.array([side for _, side, _ in keys], bool),
        table.sum(0) / (table > 0).sum(0),
    )
    importance = excess**-2.0

    free = np.array([f in families for f, _, _ in keys])
    shares = typical * [cost.WEIGHTS[f][side].get(name, 0) for f, side, name in keys]

    def residuals(logs):
        shares[free] = np.exp(logs[1:])
        terms = table * shares / typical
        predicted = np.exp(logs[0]) + cost.blend(
            terms[:, ~is_work].sum(1), terms[:, is_work].sum(1)
        )
        errors = np.log(predicted / (1e3 * times))
        # An error that a whole layer shares does not change its ranking.
        shared = np.bincount(layer, errors * importance) / np.bincount(layer, importance)
        return (errors - 0.8 * shared[layer]) * importance**0.5

    logs = least_squares(
        residuals, np.log([2000] + [300] * free.sum()), loss="soft_l1", f_scale=0.1, max_nfev=60
    ).x
    residuals(logs)
    weights = {f: ({}, {}) for f in families}
    for (f, side, name), share, scale in itertools.compress(zip(keys, shares, typical), free):
        if share > 5:
            weights[f][side][name] = float(f"{share / scale:.3g}")
    return weights


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--cores", type=int, required=True, help="of the GPU that was timed")
    parser.add_argument("--families", nargs="+", default=list(cost.WEIGHTS), help="to refit")
    arguments = parser.parse_args()
    timed = {}
    for entry in (entry for path in arguments.results for entry in json.loads(path.read_text())):
        if "extents" in entry:
            known = timed.setdefault(cost.Extents(**entry["extents"]), {})
            known.update(zip(map(config_of, entry["configs"]), entry["microseconds"]))
    layers = [(extents, list(known), list(known.values())) for extents, known in timed.items()]
    cost.WEIGHTS.update(fit(layers, arguments.cores, arguments.families))
    regrets = [
        min(
            zip(configs, times),
            key=lambda pair: cost.nanoseconds(extents, pair[0], arguments.cores),
        )[1]
        / min(times)
        for extents, configs, times in layers
    ]
    print({family: cost.WEIGHTS[family] for family in arguments.families})
    print(
        f"Slower than the best by {np.mean(regrets) - 1:.1%}, and {max(regrets) - 1:.0%} at worst."
    )


if __name__ == "__main__":
    main()
