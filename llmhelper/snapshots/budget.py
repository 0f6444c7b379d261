"""The bytes that the gateways of one home have added today: to their own store, or to the shared one."""

import contextlib
from datetime import date
from pathlib import Path

from llmhelper.files import locked, read_json, write_json

_VERSION = 1


class WriteBudget:
    def __init__(self, folder: Path, name: str = "written") -> None:
        self._file = folder / f"{name}.json"

    def used(self) -> int:
        record = read_json(self._file) or {}
        used = record.get("bytes") if record.get("day") == date.today().isoformat() else 0
        return used if isinstance(used, int) else 0

    def spend(self, size: int) -> None:
        with contextlib.suppress(OSError), locked(self._file.with_suffix(".lock")):
            record = {"version": _VERSION, "day": date.today().isoformat(), "bytes": self.used() + size}
            write_json(self._file, record, durable=False)
