"""All that a supervisor needs, checked and settled by the command that starts it."""

import base64
import contextlib
import os
import pickle
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from llmhelper.cache.bodies import Body
from llmhelper.cache.setup import CacheSetup
from llmhelper.digests import digest_of, stamp
from llmhelper.errors import LlmhelperError
from llmhelper.plan.flags import PRIVATE_HOST
from llmhelper.plan.plan import Plan
from llmhelper.profile.arguments import value_of
from llmhelper.profile.schema import Profile
from llmhelper.server.address import free_port, url_of
from llmhelper.server.environment import api_key
from llmhelper.supervisor.patience import Patience
from llmhelper.supervisor.record import Record


@dataclass(frozen=True)
class Launch:
    """Passed over a pipe or the control channel, and never stored: it holds prompts and the key."""

    record: Record
    folder: Path
    url: str
    """llama-server's own, which behind a gateway is not the clients'."""
    cache: CacheSetup
    patience: Patience
    profile: Profile = field(repr=False)
    bodies: list[Body] = field(repr=False)
    environment: dict[str, str] = field(repr=False)
    api_key: str | None = field(repr=False)

    @property
    def working_folder(self) -> Path:
        return self.profile.path.resolve().parent

    @property
    def api_prefix(self) -> str:
        return value_of(self.profile.args, "--api-prefix") or ""

    @property
    def speed_key(self) -> str:
        """The same for two launches that should read tokens equally fast."""
        profile, status = self.profile, self.record.status
        layers = [gpu.layers for gpu in self.cache.plan.memory.gpus]
        return digest_of([status.model, status.command[0], layers, profile.kv_type, profile.threads, profile.args])[:16]

    def current_key(self) -> str | None:
        """A server that is restarted reads its key file again."""
        with contextlib.suppress(LlmhelperError):
            if self.profile.api_key_file:
                return api_key(self.profile)
        return self.api_key

    def adopt_time_zone(self) -> None:
        """A template's date is the server's, so this process must see midnight when the server does."""
        if hasattr(time, "tzset") and self.environment.get("TZ") != os.environ.get("TZ"):
            os.environ.pop("TZ", None)
            os.environ.update({name: value for name, value in self.environment.items() if name == "TZ"})
            time.tzset()

    def warned(self, warning: str) -> "Launch":
        status = self.record.status
        status = replace(status, warnings=list(dict.fromkeys([*status.warnings, warning])))
        return replace(self, record=replace(self.record, status=status))

    def with_own_port(self) -> "Launch":
        """Behind a gateway. It is picked at the last moment, since nothing reserves it."""
        if not self.profile.gateway:
            return self
        port = free_port()
        return replace(
            self.with_plan(self.cache.plan.at_private_port(port)), url=url_of(PRIVATE_HOST, port, self.api_prefix)
        )

    def with_less_cache(self) -> "Launch":
        """After an out-of-memory kill. A size that the operator gave is obeyed."""
        if self.profile.cache_ram is not None or not self.cache.plan.memory.cache_ram_mib:
            return self
        return self.with_plan(self.cache.plan.with_half_the_cache())

    def with_plan(self, plan: Plan) -> "Launch":
        status = replace(self.record.status, command=plan.command, memory=plan.memory)
        return replace(self, cache=replace(self.cache, plan=plan), record=replace(self.record, status=status))


def packed(launch: Launch) -> str:
    return base64.b64encode(pickle.dumps(launch)).decode()


def unpacked(text: str) -> Launch:
    """Only for what came with the control channel's token."""
    launch = pickle.loads(base64.b64decode(text))
    assert isinstance(launch, Launch)
    return launch


def code_fingerprint() -> str:
    """A launch can be handed only to a supervisor that runs this very code."""
    return digest_of([sys.executable, [stamp(path) for path in sorted(Path(__file__).parents[1].rglob("*.py"))]])
