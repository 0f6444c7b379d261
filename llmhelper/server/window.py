"""Make a sliding-window model's slot file reusable.

From b10012, the server saves the cells of one window, and then wants an earlier one before it will reuse them. So one
is added, with zero rows, just before the window. It is never attended to. The layout follows
`llama_kv_cache::state_write`, and the self-test shows whether a build takes the result.
"""

import contextlib
import itertools
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from llmhelper.server.slot_file import (
    Edit,
    UnknownLayoutError,
    read_exactly,
    read_fields,
    read_tokens,
    require_bytes,
    rewrite,
)
from llmhelper.units import MIB

_MOST_TYPES = 256


@dataclass(frozen=True)
class _Layout:
    """What a file does not say of its own caches."""

    heading: str
    """The fields before the rows: whether V is transposed, the layers, and in later builds two sizes of rotations."""
    cell_bytes: int
    """A position, a count of sequences, any positions for M-RoPE, and the sequence."""
    has_values: bool
    """Latent attention keeps no V."""


_LAYOUTS = [_Layout(*each) for each in itertools.product(("II8x", "II"), (12, 20, 24), (True, False))]


@dataclass(frozen=True)
class _Cache:
    count_at: int
    cells: list[tuple[int, bytes]]
    """Each one's position, and the rest of its record."""
    runs: list[tuple[int, int]]
    """Where each run of rows starts, and its bytes for one cell."""


def make_reusable(file: Path, window: int) -> bool:
    """False, with the file untouched, if its layout is not understood."""
    with file.open("rb") as source:
        cache = _window_cache(source)
    if cache is None:
        return False
    first, last = min(cache.cells), max(cache.cells)
    # An older build saves more than a window, and a short prompt has nothing before it.
    if 0 <= (position := last[0] - window) < first[0]:
        cell = struct.pack("=Ii", len(cache.cells) + 1, position) + first[1]
        edits: list[Edit] = [(cache.count_at, cell, 4), *((start, bytes(size), 0) for start, size in cache.runs)]
        rewrite(file, edits)
    return True


def _window_cache(file: BinaryIO) -> _Cache | None:
    """The second cache. Whatever follows it, such as a recurrent state or an appendix, is left as it is."""
    with contextlib.suppress(UnknownLayoutError):
        tokens, start = len(read_tokens(file)), file.tell()
        for layout in _LAYOUTS:
            file.seek(start)
            with contextlib.suppress(UnknownLayoutError):
                _read_cache(file, tokens, layout)  # the layers that see the whole context
                return _read_cache(file, tokens, layout)
    return None


def _read_cache(file: BinaryIO, tokens: int, layout: _Layout) -> _Cache:
    found = []
    for _ in range(*read_fields(file, "I")):
        at, (count,) = file.tell(), read_fields(file, "I")
        if count > tokens:
            raise UnknownLayoutError
        if count:
            records = read_exactly(file, count * layout.cell_bytes)
            cells = list(struct.iter_unpack(f"=i{layout.cell_bytes - 4}s", records))
            if not all(0 <= position < tokens and rest.startswith(b"\1\0\0\0") for position, rest in cells):
                raise UnknownLayoutError
            found.append(_Cache(at, cells, _read_rows(file, count, layout)))
    if len(found) != 1:  # a sequence lies in one stream
        raise UnknownLayoutError
    return found[0]


def _read_rows(file: BinaryIO, count: int, layout: _Layout) -> list[tuple[int, int]]:
    """Each layer's K, then each layer's V: by cell, or without flash attention by element."""
    transposed, layers = read_fields(file, layout.heading)
    found: list[tuple[int, int]] = []
    for is_value in (False, True)[: 1 + layout.has_values]:
        for _ in range(layers):
            kind, size, runs = read_fields(file, "III") if is_value and transposed else (*read_fields(file, "IQ"), 1)
            if kind > _MOST_TYPES or not 0 < size * runs <= MIB:
                raise UnknownLayoutError
            require_bytes(file, runs * count * size)
            found += [(file.tell() + run * count * size, size) for run in range(runs)]
            file.seek(runs * count * size, 1)
    return found
