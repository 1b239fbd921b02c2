"""The file that `verify --record` writes, and `--against` reads."""

import zipfile
import zlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vulkite.cli.rankings import Ranking
from vulkite.cli.references import Answer, Arrays
from vulkite.errors import UsageError
from vulkite.files import replacing


class Recorded(NamedTuple):
    feeds: Arrays
    answer: Answer


def write(path: Path, samples: Sequence[Recorded]) -> None:
    """Keys are `input:NAME`, `arr_N` and `ranking:FIELD:N`, with `N/` before a later sample's."""
    arrays: dict[str, Any] = {}
    for number, (feeds, (outputs, rankings)) in enumerate(samples):
        own: dict[str, Any] = {f"input:{name}": x for name, x in feeds.items()}
        own |= {f"arr_{n}": y for n, y in enumerate(outputs)}
        for n, ranking in enumerate(rankings.values()):
            own |= {f"ranking:{field}:{n}": x for field, x in ranking._asdict().items()}
        arrays |= {f"{number}/{key}" if number else key: x for key, x in own.items()}
    with replacing(path) as destination:
        np.savez(destination, **arrays)


def read(path: Path) -> list[Recorded]:
    samples = defaultdict[int, dict[str, Any]](dict, {0: {}})
    try:
        with np.load(path) as saved:
            for key in saved:
                number, own = key.split("/", 1) if key[:1].isdigit() else (0, key)
                samples[int(number)][own] = saved[key]
        return [_sample(samples[number]) for number in sorted(samples)]
    except (EOFError, LookupError, TypeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"{path} is not a file from --record.") from error


def _sample(arrays: dict[str, Any]) -> Recorded:
    def under(prefix: str) -> dict[str, Any]:
        return {key.removeprefix(prefix): x for key, x in arrays.items() if key.startswith(prefix)}

    rankings = {}
    for n in under("ranking:scores:"):
        scores, indices, axis, ordered = (arrays[f"ranking:{f}:{n}"] for f in Ranking._fields)
        rankings[n] = Ranking.along(scores, indices, int(axis), True, bool(ordered))
    outputs = [arrays[f"arr_{n}"] for n in range(max(len(under("arr_")), 1))]
    return Recorded(under("input:"), Answer(outputs, rankings))
