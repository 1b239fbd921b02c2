"""Fit the GEMM cost model to timings from `bench.sweep`, and write its weights as a module.

python -m bench.fit results.json.gz [more ...] --target gpu.json -o NAME_gemm.py
"""

import argparse
import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from bench import timings
from vulkite import targets
from vulkite.kernels.gemm import cost

_HEADER = '''"""The weights of the GEMM's model of run time, as `python -m bench.fit` wrote them."""

from vulkite.targets.costs import GemmWeights
'''


def fit(gemms, target, families):
    """The target's weights, with those of `families` refitted wherever the timings count them.

    Errors are relative, and weigh most where a configuration is near its layer's best.
    """
    rows = [
        (number, cost.family(c), cost.counts(extents, c, target), time, time / min(times.values()))
        for number, (extents, times) in enumerate(gemms)
        for c, time in times.items()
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
    shares = typical * [target.costs.gemm[f][side].get(name, 0) for f, side, name in keys]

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
    weights = {f: tuple(map(dict, sides)) for f, sides in target.costs.gemm.items()}
    for (f, side, name), share, scale in itertools.compress(zip(keys, shares, typical), free):
        if share > 5:
            weights[f][side][name] = float(f"{share / scale:.3g}")
        else:
            weights[f][side].pop(name, None)
    return weights


def with_weights(target, weights):
    return replace(target, costs=replace(target.costs, gemm=weights))


def write(path, weights):
    lines = [_HEADER, "WEIGHTS: GemmWeights = {"]
    for family, sides in weights.items():
        lines.append(f'    "{family}": (')
        for side in sides:
            entries = [f'            "{name}": {side[name]},' for name in sorted(side)]
            lines += ["        {", *entries, "        },"]
        lines.append("    ),")
    path.write_text("\n".join([*lines, "}\n"]))


def main():
    families = [*targets.Target.costs.gemm]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument(
        "--target", required=True, help="the GPU that was timed, from `vulkite devices --json`"
    )
    parser.add_argument("-o", "--output", type=Path, help="the module to write the weights into")
    parser.add_argument(
        "--families", nargs="+", choices=families, default=families, help="to refit"
    )
    arguments = parser.parse_args()
    gemms, target = timings.read_gemms(*arguments.results), targets.named(arguments.target)
    if not gemms:
        parser.error("the results have no timings of a GEMM")
    weights = fit(gemms, target, arguments.families)
    for label, each in ("Before", target), ("After", with_weights(target, weights)):
        regrets = [gemm.regret(each) for gemm in gemms]
        print(f"{label}: {np.mean(regrets):.1%} slower than the best, {max(regrets):.0%} at worst.")
    if arguments.output:
        write(arguments.output, weights)


if __name__ == "__main__":
    main()
