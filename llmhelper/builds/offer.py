"""A build that could be had, and where from."""

from dataclasses import dataclass
from typing import Literal

from llmhelper.errors import LlmhelperError
from llmhelper.profile.target import Target

Source = Literal["release", "conda-forge", "source"]

TESTED_BUILD = 10012
# Older builds lack too much of the cache to be picked unasked.
OLDEST_AUTO_BUILD = 9000


class UnreachableError(LlmhelperError):
    """A source does not answer, so the next may be asked."""


@dataclass(frozen=True)
class Asset:
    name: str
    url: str
    size: int | None = None
    sha256: str | None = None
    uploaded: bool = True


@dataclass(frozen=True)
class Offer:
    source: Source
    number: int
    """0 for a local tree that does not say."""
    target: Target
    assets: tuple[Asset, ...] = ()

    @property
    def tag(self) -> str:
        return f"b{self.number}" if self.number else "local"

    @property
    def name(self) -> str:
        """Of its folder, once installed."""
        return f"{self.tag}-{self.target}" + ("" if self.source == "release" else f"-{self.source}")


def remoteness(number: int) -> tuple[int, int]:
    """Sorts builds from the tested one outwards, the newer of a tie first."""
    return abs(number - TESTED_BUILD), -number
