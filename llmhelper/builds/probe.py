"""Ask a llama-server binary what it is, and whether it takes a profile's arguments."""

import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path

from llmhelper.builds.build import Build, parse_gpus, parse_help
from llmhelper.errors import BadInputError, LlmhelperError
from llmhelper.profile.arguments import is_flag, refusal
from llmhelper.profile.schema import Profile
from llmhelper.profile.values import suggestion

# A GPU build may compile its kernels the first time that it runs.
_TIMEOUT_S = 120
# The server parses its arguments in order, so refusing the first of these means that it took all the
# rest. A flag that lacks its values swallows up to two; the third still keeps the server from starting.
_END_MARKS = ("--end-of-check-1", "--end-of-check-2", "--end-of-check-3")
_LIBRARY = re.compile(r"(lib)?(llama|ggml|mtmd).*\.(so|dylib|dll)(\.\d+)*")


def probe(binary: Path, environment: Mapping[str, str], label: str | None = None) -> Build:
    flags = parse_help(_output(binary, "--help", environment))
    if "--cache-ram" not in flags:
        raise BadInputError(
            f"{binary} has no --cache-ram flag, so it is not a llama-server, or is too old.",
            "Point `binary` at llama-server b9222 or later, or remove that key.",
        )
    version = re.findall(r"^(?:version:|built with) .*", _output(binary, "--version", environment), re.MULTILINE)
    return Build(
        binary=binary,
        label=label or _label(" ".join(version)),
        version="\n".join(version),
        code_files=_code_files(binary, environment),
        flags=flags,
        gpus=parse_gpus(_output(binary, "--list-devices", environment)),
    )


def check_arguments(build: Build, profile: Profile, environment: Mapping[str, str]) -> None:
    """Refuse what the server would refuse, while the running one is still untouched."""
    for variable in profile.env:
        for flag in build.flags_set_by(variable):
            if variable.startswith("LLAMA_") and (remedy := refusal(flag)):
                raise profile.error("env", f"{variable} stands for {flag}, which cannot be set here.", remedy)
    if not profile.args:
        return
    result = _run(build.binary, [*profile.args, *_END_MARKS], environment, profile.path.resolve().parent)
    complaint = next(iter(re.findall(r"^error.*", result.stdout, re.MULTILINE)), result.stdout.strip()[-300:])
    if complaint.endswith(f"invalid argument: {_END_MARKS[0]}"):
        return
    if any(mark in complaint for mark in _END_MARKS):
        complaint = f"{profile.args[-1]} lacks its value"
    unknown = [word for word in profile.args if is_flag(word) and word not in build.flags]
    close = suggestion(unknown[0], filter(build.has, build.flags)) if unknown else None
    raise profile.error(
        "args",
        f"llama-server {build.label} refuses them: {complaint.removeprefix('error: ')}",
        f"Did you mean {close}?" if close else f"`{build.binary} --help` lists what this build takes.",
    )


def _run(
    binary: Path, arguments: list[str], environment: Mapping[str, str], folder: Path | None = None
) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            [binary, *arguments],
            env=environment,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            timeout=_TIMEOUT_S,
        )
    except OSError as error:
        raise BadInputError(
            f"{binary} cannot be run: {error.strerror}.", "Check that it is an executable built for this machine."
        ) from None
    except subprocess.TimeoutExpired:
        raise LlmhelperError(
            f"{binary} did not answer in {_TIMEOUT_S} s.", "Check that it is a llama-server."
        ) from None


def _output(binary: Path, flag: str, environment: Mapping[str, str]) -> str:
    result = _run(binary, [flag], environment)
    if result.returncode:
        raise LlmhelperError(
            f"`{binary} {flag}` failed with status {result.returncode}:\n{result.stdout.strip()[-600:]}",
            "Check the profile's `env`, and install any library that is named above.",
        )
    return result.stdout


def _label(version: str) -> str:
    """Builds print `version: 10012 (abc)` or `version: 0.6.0 (build 11434, …)`; unnumbered ones 0 or 1."""
    number = re.search(r"(?:\(build |version: )(\d{3,})\b", version)
    commit = re.search(r"\b[0-9a-f]{7,}\b", version)
    return f"b{number[1]}" if number else f"commit {commit[0]}" if commit else "unnumbered"


def _code_files(binary: Path, environment: Mapping[str, str]) -> tuple[Path, ...]:
    folder = binary.resolve().parent
    search_path = environment.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    folders = [folder, folder.parent / "lib", folder.parent / "lib64", *map(Path, filter(None, search_path))]
    libraries = {
        path.resolve()
        for each in folders
        for path in each.glob("*")
        if _LIBRARY.fullmatch(path.name) and path.is_file()
    }
    return (binary, *sorted(libraries))
