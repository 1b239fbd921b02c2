"""Winners, remembered for one device and driver. Each has a file, so processes never clash."""

import secrets
from pathlib import Path

from vulkite import cache
from vulkite.hardware import DeviceInfo


class TuningCache:
    def __init__(self, device: DeviceInfo) -> None:
        self.device = device

    def recall(self, key: str) -> str | None:
        winner = cache.read(self._path(key))
        return None if winner is None else winner.decode()

    def keep(self, winners: dict[str, str]) -> None:
        for key, winner in {**winners, "revision": secrets.token_hex()}.items():
            cache.write(self._path(key), winner.encode())

    def revision(self) -> str | None:
        """Changes whenever a winner does."""
        return self.recall("revision")

    def _path(self, key: str) -> Path:
        return cache.path_of("tuning", self.device.name, self.device.driver, key)
