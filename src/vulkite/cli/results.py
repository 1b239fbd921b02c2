"""Where `run` saves its results, and which of them it can skip."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vulkite.cli.options import refuse_overwriting
from vulkite.files import replacing


class Folder:
    """`photo.jpg` gives `photo.jpg.npy` or `photo.jpg.png`, or a file for each of several outputs.

    `settings` is whatever else a result depends on. The folder keeps a digest of it.
    """

    def __init__(
        self,
        path: Path,
        samples: Sequence[Sequence[Path]],
        outputs: list[str],
        suffix: str,
        settings: object,
    ) -> None:
        parts = [re.sub(r"[^\w-]+", "_", f"{number}-{name}") for number, name in enumerate(outputs)]
        self.path = path
        self.endings = [f".{part}{suffix}" for part in parts] if len(parts) > 1 else [suffix]
        refuse_overwriting(
            [p for s in samples for p in self.files(s)], [p for s in samples for p in s]
        )
        path.mkdir(parents=True, exist_ok=True)
        folders = sorted({p.resolve().parent for sample in samples for p in sample})
        stamp, digest = (
            path / ".vulkite-run",
            hashlib.sha256(repr((settings, folders)).encode()).digest(),
        )
        if not stamp.exists() or stamp.read_bytes() != digest:
            stamp.write_bytes(digest)
        self.since = stamp.stat().st_mtime_ns

    def files(self, sample: Sequence[Path]) -> list[Path]:
        return [self.path / (sample[0].name + ending) for ending in self.endings]

    def has(self, sample: Sequence[Path]) -> bool:
        """Whether its results were written with these settings, and after it last changed."""
        try:
            latest = max(
                self.since, *(max(p.stat().st_mtime_ns, p.stat().st_ctime_ns) for p in sample)
            )
            return all(file.stat().st_mtime_ns > latest for file in self.files(sample))
        except OSError:
            return False

    def save(
        self, sample: Sequence[Path], results: Sequence[NDArray[Any] | Image.Image]
    ) -> list[str]:
        for path, result in zip(self.files(sample), results):
            with replacing(path) as file:
                result.save(file, "PNG") if isinstance(result, Image.Image) else np.save(
                    file, result
                )
        return [str(path) for path in self.files(sample)]
