"""Slot files kept in memory. Conversations change with each turn, and would wear a disk out."""

import mmap
import sys
import threading
from pathlib import Path


class MemoryTier:
    """The memory tier. Each file is an anonymous mapping, which takes no descriptor and is freed whole."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._files: dict[str, tuple[mmap.mmap, int]] = {}
        self._lock = threading.Lock()

    @property
    def used(self) -> int:
        return sum(size for _, size in list(self._files.values()))

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def check_in(self, key: str, source: Path) -> bool:
        """Copy a file into memory. Returns False if there is no room."""
        with self._lock, source.open("rb") as original:
            if self.used + (size := source.stat().st_size) > self.limit:
                return False
            copy = mmap.mmap(-1, size)
            original.readinto(copy)
            self._files[key] = _unmapped(copy), size
        return True

    def check_out(self, key: str, target: Path) -> bool:
        with self._lock:
            if key not in self._files:
                return False
            copy, _ = self._files[key]
            try:
                target.write_bytes(copy)
            finally:
                _unmapped(copy)
        return True

    def take_from(self, other: "MemoryTier", key: str) -> bool:
        """Share a file of another tier's. Returns False if that has no such file, or there is no room."""
        with self._lock:
            if (found := other._files.get(key)) is None or self.used + found[1] > self.limit:
                return False
            self._files[key] = found
        return True

    def discard(self, key: str) -> None:
        with self._lock:
            self._files.pop(key, None)

    def clear(self) -> None:
        with self._lock:
            self._files = {}


def _unmapped(copy: mmap.mmap) -> mmap.mmap:
    """The mapping, taken out of the supervisor's resident size on Linux. Being shared, it keeps its content."""
    if sys.platform == "linux":
        copy.madvise(mmap.MADV_DONTNEED)
    return copy
