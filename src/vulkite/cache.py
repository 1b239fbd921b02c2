"""The user's cache folder. Losing or damaging any of it costs only time."""

import contextlib
import hashlib
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import platformdirs

from vulkite.files import replacing

LIMIT_BYTES = 2 << 30


def path_of(kind: str, *identity: object) -> Path:
    root = os.environ.get("VULKITE_CACHE_DIR") or platformdirs.user_cache_dir("vulkite")
    return Path(root, kind, hashlib.sha256(repr(identity).encode()).hexdigest()[:32])


def read(path: Path) -> bytes | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    touch(path)
    return data[4:] if data[:4] == _checksum(data[4:]) else None


def write(path: Path, data: bytes) -> None:
    store(path, lambda file: file.write(_checksum(data) + data))


def touch(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def store(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """Write an entry that checks itself. Each kind keeps its most recently used, to a limit."""
    with contextlib.suppress(OSError):
        path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds weights.
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with replacing(path) as file:
            write(file)
        entries = [
            (entry.stat(), entry)
            for entry in path.parent.iterdir()
            if len(entry.name) == len(path.name)
        ]
        total = 0
        for status, entry in sorted(entries, key=lambda pair: -pair[0].st_mtime):
            total += status.st_size
            if total > LIMIT_BYTES:
                entry.unlink()


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")
