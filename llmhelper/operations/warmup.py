"""Warm a running server on demand, and judge the result."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from llmhelper.cache.bodies import load_bodies
from llmhelper.errors import BadInputError, LlmhelperError
from llmhelper.operations.prepare import warmup_bodies
from llmhelper.profile.loader import load_profile
from llmhelper.progress import Progress
from llmhelper.status import PrefixStatus, Status
from llmhelper.supervisor.client import ManagedServer


@dataclass(frozen=True)
class WarmupReport:
    passed: bool
    warm: bool
    min_reuse: float | None
    prefixes: list[PrefixStatus]
    warnings: list[str]


def run_warmup(
    server: ManagedServer, files: Sequence[Path], min_reuse: float | None, progress: Progress
) -> WarmupReport:
    """Judges `files` if there are any, and otherwise the profile's own."""
    paths = [Path(os.path.abspath(os.path.expanduser(file))) for file in files]  # noqa: PTH100, PTH111
    given = load_bodies(paths)
    if not server.status().running:
        raise LlmhelperError("No server is running.", "Run `llmhelper start PROFILE` first.")
    profile = load_profile(Path(server.wait_until_ready(progress).profile_path or ""))
    # The profile's bodies always take part: a new prefix needs a checkpoint where it leaves theirs.
    bodies = [body for body in warmup_bodies(profile) if Path(body.file) not in paths] + given
    if not bodies:
        raise BadInputError(f"{profile.path} names no warm-up file.", "Add `warmup:` to it, or name a file here.")
    status = Status.from_json(server.ask({"do": "warm", "bodies": [asdict(body) for body in bodies]}, progress))
    judged = [prefix for prefix in status.prefixes if not paths or set(map(Path, prefix.files)) & set(paths)]
    warm = bool(judged) and all(prefix.warm for prefix in judged)
    passed = warm if min_reuse is None else bool(judged) and all(prefix.reuse >= min_reuse for prefix in judged)
    return WarmupReport(passed, warm, min_reuse, judged, status.warnings)
