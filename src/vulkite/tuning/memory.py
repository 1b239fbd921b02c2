"""Winners, kept in the user's cache folder: one small file for each, so processes never clash."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

from vulkite.hardware import DeviceInfo


class Memory:
    def __init__(self, device: DeviceInfo) -> None:
        root = os.environ.get("VULKITE_CACHE_DIR") or platformdirs.user_cache_dir("vulkite")
        identity = hashlib.sha256(f"{device.name}\n{device.driver}".encode()).hexdigest()[:16]
        self.folder = Path(root, "tuning", identity)

    def recall(self, key: str) -> str | None:
        """A damaged entry names no candidate, so the planner ignores it."""
        try:
            return (self.folder / key).read_text("utf-8", "replace")
        except OSError:
            return None

    def keep(self, winners: dict[str, str]) -> None:
        with contextlib.suppress(OSError):  # A read-only cache costs only time.
            self.folder.mkdir(parents=True, exist_ok=True)
            for key, winner in winners.items():
                with tempfile.NamedTemporaryFile("w", dir=self.folder, delete=False) as file:
                    file.write(winner)
                os.replace(file.name, self.folder / key)
