"""A prompt's tokens, packed as bytes: they take a ninth of a tuple's memory, and compare at the speed of memcmp."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

Tokens = tuple[int, ...]

_WIDTH = array("i").itemsize


@dataclass(frozen=True)
class TokenSequence:
    packed: bytes = b""

    @classmethod
    def of(cls, tokens: Sequence[int]) -> Self:
        return cls(array("i", tokens).tobytes())

    def __len__(self) -> int:
        return len(self.packed) // _WIDTH

    def __repr__(self) -> str:
        return f"<{len(self)} tokens>"

    @property
    def tokens(self) -> Tokens:
        return tuple(array("i", self.packed))

    def first(self, count: int) -> "TokenSequence":
        return TokenSequence(self.packed[: count * _WIDTH])

    def extends(self, other: "TokenSequence") -> bool:
        return self.packed.startswith(other.packed)

    def common(self, other: "TokenSequence") -> int:
        """The length of the prefix that both have."""
        view, low, high = memoryview(other.packed), 0, min(len(self), len(other))
        while low < high:
            middle = (low + high + 1) // 2
            if self.packed.startswith(view[low * _WIDTH : middle * _WIDTH], low * _WIDTH):
                low = middle
            else:
                high = middle - 1
        return low
