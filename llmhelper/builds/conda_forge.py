"""llama.cpp from conda-forge, installed with py-rattler: no conda is needed."""

import platform
import shutil
import sys
from pathlib import Path

from llmhelper.builds.source import Installed
from llmhelper.errors import LlmhelperError
from llmhelper.files import locked, read_json, write_json
from llmhelper.home import Home
from llmhelper.profile.schema import Profile
from llmhelper.progress import Progress

_PACKAGE = "llama.cpp"
# A conda environment holds its own path, so it cannot be built aside and moved in. This file is
# written last instead: a folder without it is an interrupted install.
_RECEIPT = "llmhelper.json"
_SERVER = "Library/bin/llama-server.exe" if sys.platform == "win32" else "bin/llama-server"
_APPLE_SILICON = sys.platform == "darwin" and platform.machine() == "arm64"
# The packages named "cpu" are all those without CUDA: on Apple silicon they carry Metal.
_VARIANT = "cpu"
_TARGETS = ("auto", "cpu", "metal") if _APPLE_SILICON else ("auto", "cpu")


def provide(home: Home, profile: Profile, progress: Progress) -> Installed | None:
    if profile.target not in _TARGETS or profile.build == "latest":
        return None
    number = "*" if profile.build == "auto" else profile.build.removeprefix("b")
    if found := _newest_installed(home, number):
        return found
    with locked(home.builds / "conda-forge.lock", progress):
        if not _newest_installed(home, number):
            _install(home, number, progress)
    return _newest_installed(home, number)


def _prefix(home: Home, number: str) -> Path:
    return home.builds / f"conda-forge-b{number}-{_VARIANT}"


def _newest_installed(home: Home, number: str) -> Installed | None:
    complete = {
        int(receipt["number"]): prefix
        for prefix in home.builds.glob(_prefix(home, number).name)
        if (receipt := read_json(prefix / _RECEIPT)) and (prefix / _SERVER).is_file()
    }
    if not complete:
        return None
    newest = max(complete)
    return Installed(complete[newest] / _SERVER, f"b{newest} (conda-forge)")


def _install(home: Home, number: str, progress: Progress) -> None:
    import asyncio

    downloads = home.builds / "conda-forge-downloads"
    try:
        asyncio.run(_solve_and_install(home, number, downloads, progress))
    except Exception as error:  # rattler's errors share no base class
        raise LlmhelperError(
            f"Could not install {_PACKAGE} from conda-forge: {str(error).strip()[:600]}",
            "Check the network, the free disk space and the profile's `build`, or set `binary` to a llama-server.",
        ) from None
    shutil.rmtree(downloads, ignore_errors=True)


async def _solve_and_install(home: Home, number: str, downloads: Path, progress: Progress) -> None:
    import rattler

    progress("Finding llama.cpp on conda-forge")
    records = await rattler.solve(
        ["conda-forge"],
        [f"{_PACKAGE} {number} {_VARIANT}*"],
        gateway=rattler.Gateway(cache_dir=downloads / "repodata"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    found = next(str(record.version) for record in records if record.name.normalized == _PACKAGE)
    prefix = _prefix(home, found)
    shutil.rmtree(prefix, ignore_errors=True)
    activity = f"Installing llama.cpp b{found} from conda-forge"
    linked = 0

    class Reporter(rattler.InstallerReporter):
        def on_link_complete(self, index: int) -> None:
            nonlocal linked
            linked += 1
            progress(activity, linked / len(records))

    progress(activity, 0)
    reporter = Reporter()  # type: ignore[abstract]  # the other callbacks default to nothing
    await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=False, reporter=reporter)
    write_json(prefix / _RECEIPT, {"version": 1, "source": "conda-forge", "number": int(found)})
