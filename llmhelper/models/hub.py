"""Files from the Hugging Face hub."""

import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from llmhelper.errors import BadInputError, LlmhelperError
from llmhelper.files import private_folder
from llmhelper.home import Home
from llmhelper.models.shards import shard_names
from llmhelper.profile.values import HubModel
from llmhelper.progress import Progress

_USUAL_QUANTIZATION = "Q4_K_M"
_NOT_WEIGHTS = re.compile(r"mmproj|imatrix", re.IGNORECASE)


def download_model(home: Home, model: HubModel, progress: Progress) -> Path:
    """Fetch every shard, all from one commit, and return the first."""
    from huggingface_hub import model_info

    progress(f"Looking up {model}")
    with _explained(model.repo):
        info = model_info(model.repo, timeout=30)
    names = choose_files(model, [file.rfilename for file in info.siblings or []])
    paths = [download(home, model.repo, name, progress, info.sha) for name in names]
    return paths[0]


def choose_files(model: HubModel, names: list[str]) -> list[str]:
    if model.selector and model.selector in names:
        return shard_names(model.selector)
    models = sorted(
        {shard_names(name)[0] for name in names if name.endswith(".gguf") and not _NOT_WEIGHTS.search(name)}
    )
    if not models:
        raise BadInputError(f"hf:{model.repo} holds no GGUF model.", "Name a repository that does; most end in -GGUF.")
    matches = models if len(models) == 1 and not model.selector else _matching(models, model.selector)
    if len(matches) != 1:
        raise BadInputError(
            f"{model} matches {len(matches) or 'none'} of the repository's models.",
            f"Write hf:{model.repo}:FILE, with one of: {', '.join(matches or models)}",
        )
    return shard_names(matches[0])


def _matching(models: list[str], selector: str | None) -> list[str]:
    wanted = selector or _USUAL_QUANTIZATION
    if wanted.endswith(".gguf"):
        return [name for name in models if PurePosixPath(name).name == shard_names(wanted)[0]]
    # Q4_K must not match Q4_K_M, nor F16 match BF16.
    pattern = re.compile(rf"(?:^|[-._/]){re.escape(wanted)}(?:[-./])", re.IGNORECASE)
    matches = [name for name in models if pattern.search(name)]
    plain = [name for name in matches if f"ud-{wanted}".lower() not in name.lower()]
    return plain or matches


def download(home: Home, repo: str, name: str, progress: Progress, revision: str | None = None) -> Path:
    from huggingface_hub import hf_hub_download
    from tqdm import tqdm

    activity = f"Downloading {name}"

    class Reporting(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            options["file"] = io.StringIO()
            super().__init__(*args, **options)

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            progress(activity, self.n / self.total if self.total else None)

    progress(activity)
    cache = home.hub_cache and private_folder(home.hub_cache)
    with _explained(repo):
        return Path(hf_hub_download(repo, name, revision=revision, cache_dir=cache, tqdm_class=Reporting))


@contextlib.contextmanager
def _explained(repo: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise LlmhelperError(f"hf:{repo} is gated.", "Accept its terms on the hub, and set HF_TOKEN.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise BadInputError(
            f"The hub has no repository {repo}.", "Check the profile's `model`. For a private one, set HF_TOKEN."
        ) from None
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise LlmhelperError(
            f"Could not fetch hf:{repo}: {str(error).strip()[:400] or type(error).__name__}",
            "Check the network and the free disk space, or set `model` to a local file.",
        ) from None
