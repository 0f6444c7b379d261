"""From a profile's `model` to files on this disk."""

from pathlib import Path

from llmhelper.digests import digest_of
from llmhelper.errors import BadInputError, LlmhelperError
from llmhelper.files import locked, read_json, replacing, write_json
from llmhelper.home import Home
from llmhelper.models import hub
from llmhelper.models.model import Model, read_model
from llmhelper.models.shards import shards_of
from llmhelper.profile.schema import Profile
from llmhelper.profile.values import HubModel
from llmhelper.progress import Progress, silent

DEMO_MODEL = HubModel("HuggingFaceTB/SmolLM2-135M-Instruct", None)


def locate_model(home: Home, profile: Profile, progress: Progress) -> Model:
    path = _fetch(home, profile.model, progress) if isinstance(profile.model, HubModel) else profile.model
    try:
        return read_model(path)
    except BadInputError as error:
        raise profile.error("model", error.message, error.remedy) from None


def model_if_here(home: Home, profile: Profile) -> Model | None:
    """None for one that must be downloaded first."""
    if isinstance(profile.model, HubModel) and not _fetched(_receipt(home, profile.model)):
        return None
    return locate_model(home, profile, silent)


def _receipt(home: Home, model: HubModel) -> Path:
    return home.models / "receipts" / f"{digest_of(str(model))}.json"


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
    return Path(recorded) if recorded and all(file.is_file() for file in shards_of(Path(recorded))) else None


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
