"""List, show, check and create profiles. None of these needs the network."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmhelper.errors import BadInputError
from llmhelper.files import replacing
from llmhelper.home import Home, checked_name
from llmhelper.models.companions import with_companions
from llmhelper.models.locate import locate_model
from llmhelper.operations.prepare import read_inputs
from llmhelper.profile import values
from llmhelper.profile.catalog import find_profile, named_profiles, shipped_folder
from llmhelper.profile.loader import load_profile
from llmhelper.profile.schema import FORMAT_VERSION, Settings
from llmhelper.profile.values import HubModel
from llmhelper.progress import silent
from llmhelper.supervisor.record import Request

_TEMPLATE = """\
version: {version}
model: {model}

# Request bodies as your clients send them. Two people's show where the shared part ends.
# warmup: [agent.json, colleague.json]

# port: 8080
# context: 32k      # tokens for one chat
# slots: auto       # chats at once: as many as fit, up to 4
# memory: auto      # this server's share of the host: 24GiB, 50%
# args: [--flash-attn, on]
"""


@dataclass(frozen=True)
class Listed:
    name: str
    path: str
    shipped: bool
    model: str | None
    error: str | None


@dataclass(frozen=True)
class Shown:
    name: str
    path: str
    settings: dict[str, Any]


@dataclass(frozen=True)
class CheckedBody:
    name: str
    dialect: str
    turns: int
    tools: int


@dataclass(frozen=True)
class Checked:
    name: str
    path: str
    bodies: list[CheckedBody]


def list_profiles(home: Home) -> list[Listed]:
    return [_listed(path) for _, path in sorted(named_profiles(home).items())]


def profiles_near(home: Home, running: str | None) -> list[Listed]:
    """Those in the running profile's folder, then the user's, then the shipped ones."""
    named = sorted(list_profiles(home), key=lambda each: each.shipped)
    beside = sorted(Path(running).parent.glob("*.y*ml")) if running else []
    others = (_listed(path) for path in beside if path.is_file() and str(path) not in {each.path for each in named})
    return [each for each in others if not each.error] + named


def _listed(path: Path) -> Listed:
    try:
        model, problem = str(load_profile(path).model), None
    except BadInputError as error:
        model, problem = None, error.message
    return Listed(path.stem, str(path), path.parent == shipped_folder(), model, problem)


def show_profile(home: Home, reference: str) -> Shown:
    """The settings as llmhelper understood them, defaults included."""
    profile = load_profile(find_profile(home, reference))
    settings = json.loads(json.dumps({key: getattr(profile, key) for key in Settings.model_fields}, default=str))
    return Shown(profile.name, str(profile.path), {"version": FORMAT_VERSION} | settings)


def check_profile(home: Home, reference: str) -> Checked:
    inputs = read_inputs(home, Request(reference))
    if isinstance(inputs.profile.model, Path):
        model = locate_model(home, inputs.profile, silent)
        local = {key: None for key in ("projector", "draft") if isinstance(getattr(inputs.profile, key), HubModel)}
        with_companions(home, inputs.profile.model_copy(update=local), model, silent)
    bodies = [
        CheckedBody(
            body.name, body.dialect_name, len(body.dialect.turns(body.request)), len(body.request.get("tools") or [])
        )
        for body in inputs.bodies
    ]
    return Checked(inputs.profile.name, str(inputs.profile.path), bodies)


def new_profile(home: Home, name: str, model: str) -> Shown:
    path = home.profiles / f"{checked_name(name, 'profile')}.yaml"
    if (existing := named_profiles(home).get(name)) and existing.parent == home.profiles:
        raise BadInputError(f"{existing} exists already.", "Edit it, or choose another name.")
    try:
        reference = values.model(model, Path.cwd())
    except ValueError as error:
        raise BadInputError(f"--model: {error}") from None
    with replacing(path) as scratch:
        quoted = json.dumps(str(reference), ensure_ascii=False)
        scratch.write_text(_TEMPLATE.format(version=FORMAT_VERSION, model=quoted), encoding="utf-8")
    return show_profile(home, name)
