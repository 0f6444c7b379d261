"""Make a sliding-window model's slot file reusable.

From b10012, the server saves one window of cells, and then wants one more before it will reuse them. So one is added,
with zero rows, just before the first. It lies outside the window, and is never attended to. The
layout follows `llama_kv_cache::state_write`.
"""

import shutil
import struct
from pathlib import Path
from typing import BinaryIO

from llmhelper.server.slot_file import UnknownLayoutError, read_exactly, read_fields, read_head, require_bytes
from llmhelper.units import MIB

_CELL = struct.Struct("=iIi")  # position, number of sequences, sequence

Edit = tuple[int, bytes, int]
"""At this offset, write these bytes in place of that many."""


def make_reusable(file: Path, window: int) -> bool:
    """False, with the file untouched, if its layout is not one that was verified."""
    with file.open("rb") as source:
        try:
            edits = _edits(source, window)
        except (UnknownLayoutError, struct.error, OverflowError):
            return False
        if not edits:
            return True
        repaired = file.with_name(f"repaired-{file.name}")
        try:
            with repaired.open("wb") as target:
                _copy_with(edits, source, target)
            source.close()
            repaired.replace(file)
        finally:
            repaired.unlink(missing_ok=True)
    return True


def _copy_with(edits: list[Edit], source: BinaryIO, target: BinaryIO) -> None:
    source.seek(0)
    for offset, new, replaced in edits:
        while (left := offset - source.tell()) > 0:
            target.write(source.read(min(left, MIB)))
        target.write(new)
        source.seek(replaced, 1)
    shutil.copyfileobj(source, target)


def _edits(file: BinaryIO, window: int) -> list[Edit]:
    version, words = read_head(file)
    tokens = len(words)
    _cache(file, tokens, version)  # the layers that see the whole context
    cells, edits = _cache(file, tokens, version)
    if file.tell() != file.seek(0, 2) or cells < min(window, tokens):
        raise UnknownLayoutError
    # An older build saves more than a window, and a short prompt has nothing before it.
    return edits if cells == window < tokens else []


def _cache(file: BinaryIO, tokens: int, version: int) -> tuple[int, list[Edit]]:
    """Pass over one cache. Returns its number of cells, and the edits that would put another first."""
    found = []
    for _ in range(*read_fields(file, "I")):
        at, (count,) = file.tell(), read_fields(file, "I")
        if count > tokens:
            raise UnknownLayoutError
        if count:
            cells = list(_CELL.iter_unpack(read_exactly(file, count * _CELL.size)))
            if sorted(position for position, _, _ in cells) != list(range(tokens - count, tokens)):
                raise UnknownLayoutError
            first = struct.pack("=I", count + 1) + _CELL.pack(tokens - count - 1, 1, cells[0][2])
            found.append((count, [(at, first, 4), *_rows(file, count, version)]))
    if len(found) != 1:  # a sequence lies in one stream
        raise UnknownLayoutError
    return found[0]


def _rows(file: BinaryIO, count: int, version: int) -> list[Edit]:
    """Each layer's K, then each layer's V: by cell, or without flash attention by element."""
    transposed, layers = read_fields(file, "II" if version == 2 else "II8x")  # then the sizes of K's and V's rotations
    edits: list[Edit] = []
    for is_value in (False, True):
        for _ in range(layers):
            _, size, runs = read_fields(file, "iII") if is_value and transposed else (*read_fields(file, "iQ"), 1)
            if not 0 < size * runs <= MIB:
                raise UnknownLayoutError
            require_bytes(file, runs * count * size)
            start, zeros = file.tell(), bytes(size)
            edits += [(start + run * count * size, zeros, 0) for run in range(runs)]
            file.seek(runs * count * size, 1)
    return edits
