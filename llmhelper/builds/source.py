"""What a source of builds must offer."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from llmhelper.home import Home
from llmhelper.profile.schema import Profile
from llmhelper.progress import Progress


@dataclass(frozen=True)
class Installed:
    binary: Path
    label: str | None = None
    """None leaves the naming to the binary's own `--version`."""


Source = Callable[[Home, Profile, Progress], Installed | None]
"""Finds or installs the profile's target and build; None if it does not carry them."""
