"""From a profile to a llama-server that runs."""

import os
from collections.abc import Mapping

from llmhelper.builds import conda_forge
from llmhelper.builds.build import Build
from llmhelper.builds.probe import probe
from llmhelper.builds.source import Installed, Source
from llmhelper.home import Home
from llmhelper.profile.schema import Profile
from llmhelper.progress import Progress


def _own_binary(home: Home, profile: Profile, progress: Progress) -> Installed | None:
    if profile.binary is None:
        return None
    if not (profile.binary.is_file() and os.access(profile.binary, os.X_OK)):
        raise profile.error(
            "binary",
            f"{profile.binary} is not an executable file.",
            "Point it at llama-server, or remove the key to have one installed.",
        )
    return Installed(profile.binary)


SOURCES: tuple[Source, ...] = (_own_binary, conda_forge.provide)


def resolve_build(home: Home, profile: Profile, environment: Mapping[str, str], progress: Progress) -> Build:
    for source in SOURCES:
        if installed := source(home, profile, progress):
            return probe(installed.binary, environment, installed.label)
    raise profile.error(
        "build" if profile.build == "latest" else "target",
        f"llmhelper cannot install build {profile.build!r} for target {profile.target!r:.60}.",
        "It installs conda-forge's builds, for `cpu` or Apple's `metal`. For any other, set `binary`.",
    )
