"""From a YAML file to a `Profile`."""

from collections.abc import Mapping
from pathlib import Path

import yaml
from pydantic import ValidationError

from llmhelper.documents import NULL_TAG, line_of, parse_yaml, read_text
from llmhelper.errors import BadInputError
from llmhelper.profile.schema import FORMAT_VERSION, Profile, Settings
from llmhelper.profile.values import Written, suggestion
from llmhelper.units import KIB, parse_count

SIZE_LIMIT = 256 * KIB

_KEYS = ("version", *Settings.model_fields)
# llama-server's own names are too far from ours for a spelling match.
_OTHER_NAMES = {
    "ctx": "context",
    "ctx_size": "context",
    "n_ctx": "context",
    "parallel": "slots",
    "ngl": "gpu_layers",
    "cache_type_k": "kv_type",
    "cache_type_v": "kv_type",
    "mmproj": "projector",
    "model_draft": "draft",
    "draft_model": "draft",
    "mtp": "draft",
    "api_key": "api_key_file",
    "arguments": "args",
    "flags": "args",
    "environment": "env",
}


def load_profile(path: Path) -> Profile:
    entries = _entries(path)
    lines = {key.value: line_of(key) for key, _ in entries}
    written = {key.value: _as_written(value) for key, value in entries if value.tag != NULL_TAG}
    _check_version(path, lines, written.pop("version", str(FORMAT_VERSION)))
    _check_keys(path, lines)
    if "model" not in written:
        raise BadInputError(f"{path}: there is no model.", "Add `model: path/to.gguf` or `model: hf:OWNER/REPO`.")
    profile = _validated(written, path, lines)
    if profile.cache_sharing == "per_key" and not profile.gateway:
        raise profile.error("cache_sharing", "only the gateway can keep keys apart.", "Add `gateway: true`.")
    return profile


def profile_of(model: str, options: Mapping[str, str]) -> Profile:
    """For a command that is given a model, with some of a profile's keys as options."""
    return _validated({"model": model, **options}, Path(Path(model).name or "model"), {})


def _validated(written: Mapping[str, Written], path: Path, lines: dict[str, int]) -> Profile:
    origin = {"name": path.stem, "path": path, "lines": lines}
    try:
        return Profile.model_validate({**written, **origin}, context={"folder": path.resolve().parent})
    except ValidationError as error:
        problems = [
            (f"{path}:{lines[key]}: " if lines else "") + f"{key}: {problem['msg'].removeprefix('Value error, ')}"
            for problem in error.errors()
            for key in map(str, problem["loc"][:1])
        ]
        raise BadInputError("\n".join(problems)) from None


def _entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    documents = parse_yaml(path, read_text(path, "profile", SIZE_LIMIT), SIZE_LIMIT)
    if len(documents) > 1:
        raise BadInputError(
            f"{path}:{line_of(documents[1])}: a second YAML document starts here.", "Keep one profile to a file."
        )
    if documents and not isinstance(documents[0], yaml.MappingNode):
        raise BadInputError(
            f"{path}:{line_of(documents[0])}: this is not a list of settings.",
            "Write `key: value`, one to a line, with a space after the colon.",
        )
    return list(documents[0].value) if documents else []


def _as_written(node: yaml.Node) -> Written:
    """Scalars stay text, so that `on` and `0.10` reach the server as they were typed."""
    if isinstance(node, yaml.MappingNode):
        return {key.value: _as_written(value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_as_written(item) for item in node.value]
    return str(node.value)


def _check_version(path: Path, lines: dict[str, int], version: Written) -> None:
    if not isinstance(version, str) or parse_count(version) != FORMAT_VERSION:
        raise BadInputError(
            f"{path}:{lines['version']}: version: this llmhelper reads version {FORMAT_VERSION} profiles, "
            f"not {version!r:.40}.",
            f"Upgrade llmhelper, or write `version: {FORMAT_VERSION}`.",
        )


def _check_keys(path: Path, lines: dict[str, int]) -> None:
    for key, line in lines.items():
        if key in _KEYS:
            continue
        close = _OTHER_NAMES.get(key.lower().replace("-", "_")) or suggestion(key, _KEYS)
        raise BadInputError(
            f"{path}:{line}: {key!r:.60} is not a profile key.",
            f"Did you mean `{close}`?"
            if close
            else f"The keys are {', '.join(_KEYS)}. Other llama-server flags go in `args`.",
        )
