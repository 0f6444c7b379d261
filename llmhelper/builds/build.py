"""One llama-server, and what it can do."""

import re
from dataclasses import dataclass
from pathlib import Path

# Builds without --checkpoint-min-step take no checkpoint this close to the last one.
FIXED_CHECKPOINT_GAP = 64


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
    gpus: tuple[str, ...] = ()

    def has(self, flag: str) -> bool:
        return flag in self.flags and "has been removed" not in self.flags[flag]

    @property
    def copies_idle_slots(self) -> bool:
        """With split KV, each new request copies the idle slots to the host cache. b9222 does not."""
        return self.has("--cache-idle-slots") and "requires unified KV" not in self.flags["--cache-idle-slots"]

    @property
    def pins_bypass_host_cache(self) -> bool:
        """True of b9222, and assumed of no build after the checkpoint flag changed its name."""
        return self.has("--checkpoint-every-n-tokens")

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


def parse_gpus(device_list: str) -> tuple[str, ...]:
    """BLAS is listed as a device too, with no memory."""
    return tuple(re.findall(r"^ +(\S+: .*) \([1-9]\d* MiB, \d+ MiB free\)", device_list, re.MULTILINE))
