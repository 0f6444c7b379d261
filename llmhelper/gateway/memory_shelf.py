"""Slot files kept in memory. Conversations change with each turn, and would wear a disk out."""

import io
import os
import shutil
import sys
import threading
from pathlib import Path
from typing import BinaryIO

from llmhelper.units import MIB


class MemoryShelf:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._files: dict[str, tuple[BinaryIO, int]] = {}
        self._lock = threading.Lock()

    @property
    def used(self) -> int:
        return sum(size for _, size in list(self._files.values()))

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def check_in(self, key: str, source: Path) -> bool:
        """False if there is no room."""
        with self._lock, source.open("rb") as original:
            if self.used + (size := source.stat().st_size) > self.limit:
                return False
            # Outside the heap, freed memory goes back to the system at once.
            copy: BinaryIO = open(os.memfd_create("slot"), "r+b") if sys.platform == "linux" else io.BytesIO()  # noqa: PTH123, SIM115
            shutil.copyfileobj(original, copy, MIB)
            self._files[key] = copy, size
        return True

    def check_out(self, key: str, target: Path) -> bool:
        with self._lock:
            if key not in self._files:
                return False
            copy, _ = self._files[key]
            copy.seek(0)
            with target.open("wb") as file:
                shutil.copyfileobj(copy, file, MIB)
        return True

    def discard(self, key: str) -> None:
        with self._lock:
            if found := self._files.pop(key, None):
                found[0].close()
