"""The head of a slot file: its version and its tokens."""

import os
import struct
from array import array
from pathlib import Path
from typing import BinaryIO

from llmhelper.units import MIB

Tokens = tuple[int, ...]

_MAGIC = 0x67677371
# Those checked against a cold read's log-probabilities.
_VERIFIED_VERSIONS = (2, 4)
# From version 4, the tokens are packed between this mark, a version and a count, and a list of media.
_PACKED = -1
# In every version, the tokens follow a header of a few words.
_LONGEST_HEADER = 256


class UnknownLayoutError(Exception):
    pass


def starts_with(file: Path, words: Tokens) -> bool:
    """It needs no known layout."""
    wanted = array("i", words).tobytes()
    with file.open("rb") as opened:
        return wanted in opened.read(len(wanted) + _LONGEST_HEADER)


def tokens_in(file: Path) -> Tokens:
    """Empty if its layout is not known."""
    with file.open("rb") as source:
        try:
            return read_head(source)[1]
        except UnknownLayoutError:
            return ()


def read_head(file: BinaryIO) -> tuple[int, Tokens]:
    """The version and the tokens."""
    magic, version, count = read_fields(file, "III")
    if magic != _MAGIC or version not in _VERIFIED_VERSIONS or count > 16 * MIB:
        raise UnknownLayoutError
    words = read_fields(file, f"{count}i")
    if version == 2:
        return version, words
    if words[:1] != (_PACKED,) or words[2:3] != (count - 4,) or words[-1]:
        raise UnknownLayoutError
    return version, words[3:-1]


def read_fields(file: BinaryIO, layout: str) -> tuple[int, ...]:
    return struct.unpack(f"={layout}", read_exactly(file, struct.calcsize(f"={layout}")))


def read_exactly(file: BinaryIO, size: int) -> bytes:
    require_bytes(file, size)
    return file.read(size)


def require_bytes(file: BinaryIO, size: int) -> None:
    """Check a size that the file itself gave, before any memory is taken for it."""
    if file.tell() + size > os.fstat(file.fileno()).st_size:
        raise UnknownLayoutError
