"""Which files a command's arguments stand for."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from vulkite.cli.inputs import ARRAYS
from vulkite.cli.results import RECEIPTS
from vulkite.errors import UsageError

_MOST_NAMED = 10  # For each reason. A data set may have a text file beside every image.


class Samples(NamedTuple):
    files: list[list[Path]]  # For each call of the model.
    left_out: dict[str, str]  # What else the folders hold, with the reason.

    def notes(self) -> list[str]:
        return _notes(self.left_out)


def samples_in(paths: Sequence[Path], input_count: int) -> Samples:
    """A folder stands for the images and arrays in it."""
    files, left_out = [], dict[str, str]()
    for path in paths:
        if not path.is_dir():
            files.append(path)
            continue
        reasons = {p: _reason_to_skip(p) for p in sorted(path.iterdir()) if p.name != RECEIPTS}
        skipped = {str(p): reason for p, reason in reasons.items() if reason}
        if len(skipped) == len(reasons):
            raise UsageError(" ".join([f"{path} holds no images or arrays.", *_notes(skipped)]))
        files += [p for p, reason in reasons.items() if not reason]
        left_out |= skipped
    each = 1 if all(path.suffix.lower() == ".npz" for path in files) else max(input_count, 1)
    if len(files) % each:
        problem = f"The model has {each} inputs: give a file for each, or one .npz with all."
        raise UsageError(" ".join([problem, *_notes(left_out)]))
    return Samples([files[at : at + each] for at in range(0, len(files), each)], left_out)


def _reason_to_skip(path: Path) -> str | None:
    suffix = path.suffix.lower()
    if path.name.startswith("."):
        return "hidden"
    if path.is_dir():
        return "folders are not searched"
    if suffix == ".pdf" or not (suffix in ARRAYS or suffix in Image.registered_extensions()):
        return f"{suffix} is not a supported image or array" if suffix else "no extension"
    # A broken link stays, to be reported as missing.
    return "not a regular file" if path.exists() and not path.is_file() else None


def _notes(left_out: dict[str, str]) -> list[str]:
    names = defaultdict(list)
    for name, reason in left_out.items():
        names[reason].append(name)
    notes = []
    for reason, some in names.items():
        more = f" and {len(some) - _MOST_NAMED} more" if len(some) > _MOST_NAMED else ""
        notes.append(f"Skipped {', '.join(some[:_MOST_NAMED])}{more}: {reason}.")
    return notes
