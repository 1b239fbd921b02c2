"""Where `run` saves its results, and which of them it can skip."""

import hashlib
import io
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vulkite.api.model import Model
from vulkite.cli.options import refuse_overwriting
from vulkite.files import replacing
from vulkite.program import Program, file

RECEIPTS = ".vulkite-run"

Fingerprints = list[tuple[bytes, int]] | None


class Folder:
    """`photo.jpg` gives `photo.jpg.npy` or `photo.jpg.png`, or a file for each of several outputs.

    Each finished sample leaves a receipt: one digest of the compiled program, the `settings`, and
    the contents of its inputs and results. Times alone prove nothing: moving keeps them.
    """

    def __init__(
        self,
        path: Path,
        samples: Sequence[Sequence[Path]],
        model: Model,
        picture: bool,
        settings: object,
    ) -> None:
        parts = [re.sub(r"[^\w-]+", "_", f"{n}-{y.name}") for n, y in enumerate(model.outputs)]
        arrays = [f".{part}.npy" for part in parts] if len(parts) > 1 else [".npy"]
        self.path, self.endings = path, [".png"] if picture else arrays
        refuse_overwriting(
            [p for s in samples for p in self.files(s)], [p for s in samples for p in s]
        )
        path.mkdir(parents=True, exist_ok=True)
        self.recipe = (
            _program_digest(model.program),
            model.device.name,
            version("vulkite"),
            settings,
        )
        receipts = path / RECEIPTS
        self.receipts = set(receipts.read_bytes().split() if receipts.exists() else ())

    def files(self, sample: Sequence[Path]) -> list[Path]:
        return [self.path / (sample[0].name + ending) for ending in self.endings]

    def has(self, sample: Sequence[Path], inputs: Fingerprints) -> bool:
        """Whether the files here are what this run would make of the sample."""
        results = [digest for digest, _ in fingerprints(self.files(sample)) or ()]
        return self._receipt(inputs, results) in self.receipts

    def save(
        self,
        sample: Sequence[Path],
        inputs: Fingerprints,
        results: Sequence[NDArray[Any] | Image.Image],
    ) -> list[str]:
        """`inputs` are the sample's fingerprints from before it was read."""
        written = []
        for path, result in zip(self.files(sample), results):
            content = io.BytesIO()
            if isinstance(result, Image.Image):
                result.save(content, "PNG")
            else:
                np.save(content, result)
            with replacing(path) as destination:
                destination.write(content.getbuffer())
            written.append(hashlib.sha256(content.getbuffer()).digest())
        receipt = self._receipt(inputs, written)
        if inputs and inputs == fingerprints(sample) and receipt not in self.receipts:
            with (self.path / RECEIPTS).open("ab") as receipts:
                receipts.write(b"\n" + receipt)  # A line that was cut short spoils no other.
        return [str(path) for path in self.files(sample)]

    def _receipt(self, inputs: Fingerprints, results: list[bytes]) -> bytes:
        return hashlib.sha256(repr((self.recipe, inputs, results)).encode()).hexdigest().encode()


def fingerprints(paths: Sequence[Path]) -> Fingerprints:
    """Each file's digest and time. None unless all can be read again, which a pipe cannot."""

    def fingerprint(path: Path) -> tuple[bytes, int]:
        with path.open("rb") as content:
            return hashlib.file_digest(content, "sha256").digest(), path.stat().st_mtime_ns

    try:
        return [*map(fingerprint, paths)] if all(path.is_file() for path in paths) else None
    except OSError:
        return None


def _program_digest(program: Program) -> bytes:
    """It covers the model's side files, and every option of the compiler."""
    digest = hashlib.sha256()

    class Sink(io.RawIOBase):
        def write(self, data: Any) -> int:
            digest.update(data)
            return len(data)

    file.write(program, cast(IO[bytes], Sink()))
    return digest.digest()
