"""One llama-server, and what it can do."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from llmhelper.builds.offer import TESTED_BUILD
from llmhelper.profile.target import AUTO, Target
from llmhelper.units import MIB

# Builds without --checkpoint-min-step take no checkpoint this close to the last one.
FIXED_CHECKPOINT_GAP = 64


@dataclass(frozen=True)
class Gpu:
    """A device as a build lists it."""

    name: str
    description: str
    total_memory: int
    free_memory: int


@dataclass(frozen=True)
class Build:
    binary: Path
    label: str
    version: str
    """What `--version` prints."""
    code_files: tuple[Path, ...]
    """The binary, and llama.cpp's libraries around it."""
    flags: dict[str, str]
    """Every spelling of every flag, with its help text."""
    target: Target = AUTO
    gpus: tuple[Gpu, ...] = ()
    """Those of the target."""
    lists_other_gpus: bool = False
    number: int = 0
    """0 if it is not known."""
    environment: dict[str, str] = field(default_factory=dict, repr=False)
    """What it must be run in."""
    warnings: tuple[str, ...] = ()

    def has(self, flag: str) -> bool:
        return flag in self.flags and "has been removed" not in self.flags[flag]

    def spelling(self, *flags: str) -> str | None:
        """The first of a setting's names that this build takes."""
        return next(filter(self.has, flags), None)

    @property
    def copies_idle_slots(self) -> bool:
        """With split KV, each new request copies the idle slots to the host cache. b9222 does not."""
        return self.has("--cache-idle-slots") and "requires unified KV" not in self.flags["--cache-idle-slots"]

    @property
    def pins_bypass_host_cache(self) -> bool:
        """True of b9222, and assumed of no build after the checkpoint flag changed its name."""
        return self.has("--checkpoint-every-n-tokens")

    @property
    def is_frugal(self) -> bool:
        """It evicts before it saves a cache entry, and saves no more of a sliding layer than its window.

        Known of the tested build and later ones. An unnumbered build is planned for as an old one.
        """
        return self.number >= TESTED_BUILD

    def flags_set_by(self, variable: str) -> list[str]:
        """The flags that an environment variable stands for."""
        return [flag for flag, text in self.flags.items() if f"(env: {variable})" in text]


def parse_help(text: str) -> dict[str, str]:
    """An entry starts at the margin with its spellings; its description runs on, indented."""
    flags = {}
    for spellings, rest in re.findall(r"^((?:--?\w[\w.-]*, +)*--?\w[\w.-]*)(.*(?:\n .*)*)", text, re.MULTILINE):
        for flag in spellings.split(","):
            flags[flag.strip()] = " ".join(rest.split())
    return flags


def parse_gpus(device_list: str) -> tuple[Gpu, ...]:
    rows = re.findall(r"^ +(\S+): (.*) \((\d+) MiB, (\d+) MiB free\)", device_list, re.MULTILINE)
    return tuple(
        Gpu(name, text, int(total) * MIB, int(free) * MIB) for name, text, total, free in rows if name != "BLAS"
    )
