"""A slot file: the tokens in its head, and the means to read and edit the rest."""

import os
import shutil
import struct
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from llmhelper.units import MIB

Tokens = tuple[int, ...]
Edit = tuple[int, bytes, int]
"""At this offset, write these bytes in place of that many."""

_MAGIC = 0x67677371
# Since b11434 at the latest, this mark, a version and a count come before the tokens, and a list of media after them.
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
    """Empty if its layout is not known. Each of an image's tokens is -1."""
    with file.open("rb") as source:
        try:
            return read_tokens(source)
        except UnknownLayoutError:
            return ()


def read_tokens(file: BinaryIO) -> Tokens:
    """Read the head, and leave the file at the model's first memory."""
    magic, _version, count = read_fields(file, "III")
    if magic != _MAGIC or count > 16 * MIB:
        raise UnknownLayoutError
    words = read_fields(file, f"{count}i")
    if words[:1] != (_PACKED,):
        return words
    if count < 4 or not 0 <= words[2] <= count - 4:
        raise UnknownLayoutError
    return words[3 : 3 + words[2]]


def rewrite(file: Path, edits: Iterable[Edit]) -> None:
    """Apply edits that are in the order of their offsets. If that fails, the file is as it was."""
    edited = file.with_name(f"edited-{file.name}")
    try:
        with file.open("rb") as source, edited.open("wb") as target:
            for offset, new, replaced in edits:
                while block := source.read(min(offset - source.tell(), MIB)):
                    target.write(block)
                target.write(new)
                source.seek(replaced, 1)
            shutil.copyfileobj(source, target)
        edited.replace(file)
    finally:
        edited.unlink(missing_ok=True)


def read_fields(file: BinaryIO, layout: str) -> tuple[int, ...]:
    return struct.unpack(f"={layout}", read_exactly(file, struct.calcsize(f"={layout}")))


def read_exactly(file: BinaryIO, size: int) -> bytes:
    require_bytes(file, size)
    return file.read(size)


def require_bytes(file: BinaryIO, size: int) -> None:
    """Check a size that the file itself gave, before any memory is taken for it."""
    if file.tell() + size > os.fstat(file.fileno()).st_size:
        raise UnknownLayoutError
