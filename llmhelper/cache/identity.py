"""Everything besides its tokens that shapes a snapshot. The server checks almost none of it."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from llmhelper.builds.build import Build
from llmhelper.digests import Stamp, digest_of, remembered_checksum, stamp
from llmhelper.models.model import Model
from llmhelper.models.shards import shards_of
from llmhelper.plan.plan import Plan
from llmhelper.profile.schema import Profile
from llmhelper.progress import Progress

# Inherited variables that reach the arithmetic. The profile's own `env` counts whole.
_SHAPING_VARIABLES = ("GGML_", "LLAMA_", "CUDA_", "HIP_", "HSA_", "ROCR_", "ONEAPI_", "LD_PRELOAD")
_WRITTEN_BY_SERVER = ("--log-file", "-lcd", "--lookup-cache-dynamic")


@dataclass(frozen=True)
class Identity:
    digest: str
    stamps: dict[Path, Stamp]

    def still_holds(self) -> bool:
        """False once a file has changed, since the server may then hold either version."""
        try:
            return all(stamp(path) == recorded for path, recorded in self.stamps.items())
        except OSError:
            return False


def files_named_by(profile: Profile) -> list[Path]:
    """Adapters, control vectors, projectors, draft models: any file that `args` or `env` mentions."""
    arguments = [
        word
        for before, word in zip(("", *profile.args), profile.args, strict=False)
        if before not in _WRITTEN_BY_SERVER
    ]
    found: list[Path] = []
    for name in _possible_names([*arguments, *profile.env.values()]):
        with contextlib.suppress(OSError):  # most words are no file name, and some are too long for one
            path = profile.path.resolve().parent / name
            found += [shard for shard in shards_of(path) if shard.is_file()]
    return list(dict.fromkeys(found))


def _possible_names(words: Iterable[str]) -> list[str]:
    """The server takes lists of files as `A,B`, and scaled ones as `A:0.5,B:1`."""
    items = [item.strip('"') for word in words for item in (word, *word.split(","))]
    return [name for item in items for name in (item, item.rpartition(":")[0]) if name]


def identify(
    profile: Profile, build: Build, model: Model, plan: Plan, memos: Path, progress: Progress
) -> Identity | None:
    """None if something that shapes the state cannot be pinned down."""
    if profile.has_unseen_weights:
        return None
    files = [*model.files, *build.code_files, *files_named_by(profile)]
    stamps = {path: stamp(path) for path in files}
    inherited = {
        name: value
        for name, value in build.environment.items()
        if name.startswith(_SHAPING_VARIABLES) and name != "LLAMA_API_KEY"
    }
    shaping = {
        "files": [remembered_checksum(path, memos, progress) for path in files],
        "build": build.version,
        "devices": [[(gpu.name, gpu.description) for gpu in build.gpus], profile.gpu_layers],
        "kv": [profile.kv_type, plan.context, plan.slots],
        "args": profile.args,
        "env": inherited | profile.env,
    }
    return Identity(digest_of(shaping), stamps)
