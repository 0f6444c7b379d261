"""From a profile's `model` to files on this disk."""

from dataclasses import dataclass
from pathlib import Path

from llmhelper.digests import digest_of
from llmhelper.errors import BadInputError, LlmhelperError
from llmhelper.files import locked, read_json, replacing, write_json
from llmhelper.home import Home
from llmhelper.models import hub
from llmhelper.models.header import read_header
from llmhelper.models.shape import Shape, shape_of
from llmhelper.models.shards import shard_names
from llmhelper.profile.schema import Profile
from llmhelper.profile.values import HubModel
from llmhelper.progress import Progress, silent

DEMO_MODEL = HubModel("HuggingFaceTB/SmolLM2-135M-Instruct", None)


@dataclass(frozen=True)
class Model:
    files: tuple[Path, ...]
    weights_bytes: int
    shape: Shape
    architecture: str = ""


def locate_model(home: Home, profile: Profile, progress: Progress) -> Model:
    path = _fetch(home, profile.model, progress) if isinstance(profile.model, HubModel) else profile.model
    files = _shards(path)
    for file in files:
        if not file.is_file():
            raise profile.error(
                "model",
                f"{file} is not a file." if file == path else f"the shard {file} is missing.",
                "Give the path of a .gguf file, with any shards beside it, or hf:OWNER/REPO.",
            )
    metadata, *_ = [read_header(file) for file in files]
    try:
        shape = shape_of(metadata)
    except (KeyError, TypeError, ValueError):
        shape = None
    if shape is None or not shape.trained_context:
        raise BadInputError(
            f"{files[0]} does not describe a language model.",
            "Point `model` at the model itself. A projector or an adapter goes in `args`.",
        )
    return Model(files, sum(file.stat().st_size for file in files), shape, str(metadata["general.architecture"]))


def model_if_here(home: Home, profile: Profile) -> Model | None:
    """None for one that must be downloaded first."""
    if isinstance(profile.model, HubModel) and not _fetched(_receipt(home, profile.model)):
        return None
    return locate_model(home, profile, silent)


def _receipt(home: Home, model: HubModel) -> Path:
    return home.models / "receipts" / f"{digest_of(str(model))}.json"


def _shards(path: Path) -> tuple[Path, ...]:
    return tuple(path.parent / name for name in shard_names(path.name))


def _fetch(home: Home, model: HubModel, progress: Progress) -> Path:
    """A model that is here already needs no network, and does not change under its operator."""
    receipt = _receipt(home, model)
    if found := _fetched(receipt):
        return found
    with locked(receipt.with_suffix(".lock"), progress):
        if found := _fetched(receipt):
            return found
        path = _convert_demo(home, progress) if model == DEMO_MODEL else hub.download_model(home, model, progress)
        write_json(receipt, {"version": 1, "model": str(model), "path": str(path)})
        return path


def _fetched(receipt: Path) -> Path | None:
    recorded = (read_json(receipt) or {}).get("path")
    return Path(recorded) if recorded and all(file.is_file() for file in _shards(Path(recorded))) else None


def _convert_demo(home: Home, progress: Progress) -> Path:
    from llmhelper.models import smollm2

    target = home.models / "SmolLM2-135M-Instruct-Q8_0.gguf"
    names = ("config.json", "tokenizer.json", "model.safetensors")
    sources = [hub.download(home, DEMO_MODEL.repo, name, progress) for name in names]
    progress(f"Writing {target.name}")
    try:
        with replacing(target) as scratch:
            smollm2.write_gguf(scratch, *sources)
    except (KeyError, ValueError) as error:
        raise LlmhelperError(
            f"The download of {DEMO_MODEL} is not as expected: {error}.", f"Delete {sources[0].parent} and try again."
        ) from None
    return target
