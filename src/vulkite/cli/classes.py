"""`run --top`: a classifier's likeliest classes, and their names."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vulkite.errors import UsageError
from vulkite.program import Program


def _read_labels(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    if not text.strip():
        raise UsageError(f"{path} is empty.")
    return [line.strip() for line in text.rstrip().split("\n")]


class Classifier:
    """Reads a program's first output. What its scores mean is decided once, from the program."""

    def __init__(self, program: Program, count: int, labels: Path | None) -> None:
        self.count, self.names = count, _read_labels(labels) if labels else None
        port = program.outputs[0]
        if port.dtype == np.int64:
            raise UsageError(
                f"--top needs scores, but {port.name!r} holds indices, as from an argmax. "
                "Name the scores with --cut-at."
            )
        self.scores = port.scores
        # Quantized logits have lost their scale, and a saved file may not say what it gives.
        self.gives_probabilities = port.scores is not None and (
            port.dtype.kind == "f" or port.scores.kind == "probabilities"
        )
        # A vector as long as the batch has one score for each item.
        self.squeezed = any(len(x.shape) > 1 and x.shape[:1] == port.shape for x in program.inputs)

    def likeliest(self, result: NDArray[Any]) -> list[list[dict[str, Any]]]:
        """For each item of the batch. Unless it `gives_probabilities`, scores are as they came."""
        if result.ndim < 2:
            result = result.reshape((-1, 1) if self.squeezed else (1, -1))
        classes, names = max(result.shape[1:]), self.names
        if not result.size or result.size != classes * len(result):
            raise UsageError(
                f"--top needs one score for each class, but the output is {list(result.shape)}."
            )
        rows = result.reshape(-1, classes)
        with np.errstate(all="ignore"):
            rows = self._probabilities(rows) if self.gives_probabilities else rows
        if classes == 1 and names and len(names) == 2 and self.gives_probabilities:
            rows, classes = np.hstack([1 - rows, rows]), 2
        if names and len(names) != classes:
            raise UsageError(f"The model has {classes} classes, but there are {len(names)} labels.")
        return [
            [
                {"class": i, "label": names[i] if names else f"class {i}", "score": row[i].item()}
                for i in np.argsort(-row.astype(float), kind="stable")[: self.count].tolist()
            ]
            for row in rows
        ]

    def _probabilities(self, rows: NDArray[Any]) -> NDArray[Any]:
        x: NDArray[np.float64] = rows.astype(np.float64)
        assert self.scores is not None
        kind, never, surely = self.scores
        if kind == "probabilities":
            return (x - never) / (surely - never)
        if kind == "log probabilities":
            return np.exp(x)
        if x.shape[1] == 1:
            return np.asarray(1 / (1 + np.exp(-x)))
        highest = x.max(1, keepdims=True)
        powers = np.exp(np.where(x == highest, 0, x - highest))  # Even if infinite.
        return np.asarray(powers / powers.sum(1, keepdims=True))
