"""llama-server's HTTP API, as far as llmhelper uses it."""

import contextlib
import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import httpx

from llmhelper.errors import LlmhelperError
from llmhelper.server.own import OwnRequest, OwnUse
from llmhelper.server.usage import Usage

Json = dict[str, Any]

# Tags llmhelper's own requests, so that /slots shows whether a client has used a slot since. Every
# dialect passes top_k on, and one beyond any vocabulary does nothing.
_OWN_TAG = {"top_k": 7_777_777}

_log = logging.getLogger(__name__)


class RefusedError(LlmhelperError):
    """The server answered, with an error."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class BrokenOffError(LlmhelperError):
    """The server took the request, and closed the connection before it had answered."""


@dataclass(frozen=True)
class SlotState:
    id: int
    busy: bool
    task: int | None
    """The last that it ran. Numbers only rise."""
    last_used_by_us: bool
    tokens: int | None = None
    """b9222 does not say."""
    generated: int = 0

    @property
    def used(self) -> bool:
        return self.task is not None


class ServerApi:
    def __init__(self, url: str, key: str | None, own: OwnUse | None = None) -> None:
        self._own = own or OwnUse()
        self._http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            limits=httpx.Limits(max_keepalive_connections=0),
            trust_env=False,  # prompts must not go to a proxy
            verify=url.lower().startswith("https:"),  # loading certificates slows every start
        )

    def is_healthy(self) -> bool:
        try:
            return self._http.get("/health", timeout=5).is_success
        except httpx.TransportError:
            return False

    def get(self, path: str, timeout_s: float | None = None) -> Any:
        with self._request("GET", path, timeout_s=timeout_s) as response:
            return json.loads(response.read())

    def post(self, path: str, body: Json, key: str | None = None) -> Any:
        """`key` is a client's, in place of llmhelper's own."""
        with self._request("POST", path, body, key=key) as response:
            return json.loads(response.read())

    def render(self, chat: Json, key: str | None = None) -> str:
        return str(self.post("/apply-template", chat, key)["prompt"])

    def check_key(self, key: str) -> None:
        self.post("/tokenize", {"content": ""}, key)

    def tokenize(self, text: str, *, whole_prompt: bool = True) -> tuple[int, ...]:
        return tuple(
            self.post("/tokenize", {"content": text, "add_special": whole_prompt, "parse_special": True})["tokens"]
        )

    def ask(self, route: str, body: Json) -> Usage:
        """Send a request as a client would."""
        with self._own.sending(OwnRequest()) as own:
            own.usage = _usage_in(self.post(route, body | _OWN_TAG))
            return own.usage

    def prefill(
        self,
        tokens: Sequence[int],
        slot: int | None = None,
        on_progress: Callable[[float], None] | None = None,
        *,
        reuse: bool = True,
    ) -> tuple[int, Usage]:
        """Leave a slot holding exactly these tokens. Returns the slot, which the server picks if none is given."""
        body = {
            "prompt": list(tokens),
            "n_predict": 0,
            "id_slot": -1 if slot is None else slot,
            "temperature": 0,
            "logit_bias": [["a", 100]],  # one token is sampled regardless, and half a character is an error
            "cache_prompt": reuse,
            "n_cache_reuse": 0,  # shifted KV only approximates the real thing
            "stream": True,
            "return_progress": True,
        } | _OWN_TAG
        own = OwnRequest(len(tokens), slot)
        with self._own.sending(own), self._request("POST", "/completion", body) as response:
            for event in _events(response):
                if "error" in event:
                    raise _refusal(500, event)
                if event.get("stop"):
                    own.usage = _usage_in(event)
                    return int(event["id_slot"]), own.usage
                if on_progress and (progress := event.get("prompt_progress")):
                    on_progress(progress["processed"] / progress["total"])
        raise BrokenOffError("llama-server broke off its answer.", "See `llmhelper logs`.")

    def slots(self, timeout_s: float | None = None) -> list[SlotState]:
        return [
            SlotState(
                id=slot["id"],
                busy=slot["is_processing"],
                task=slot.get("id_task"),
                last_used_by_us=_OWN_TAG.items() <= slot.get("params", {}).items(),
                tokens=slot.get("n_prompt_tokens"),
                generated=sum(each.get("n_decoded", 0) for each in _listed(slot.get("next_token", []))),
            )
            for slot in self.get("/slots", timeout_s)
        ]

    def is_busy(self) -> bool:
        return any(state.busy for state in self.slots())

    def metric(self, name: str, timeout_s: float | None = None) -> int | None:
        with self._request("GET", "/metrics", timeout_s=timeout_s) as response:
            found = re.search(rf"^llamacpp:{name} ([\d.e+]+)", response.read().decode(errors="replace"), re.MULTILINE)
        return int(float(found[1])) if found else None

    def stream_chat(self, chat: Json) -> Iterator[Json]:
        """As a client, so it counts as one's. The first event comes with the first token."""
        with self._request("POST", "/v1/chat/completions", chat | {"stream": True}) as response:
            for event in _events(response):
                if "error" in event:
                    raise _refusal(500, event)
                yield event

    def save_slot(self, slot: int, filename: str) -> tuple[int, int]:
        """Returns the number of tokens, and of bytes, that the server says it wrote."""
        reply = self.post(f"/slots/{slot}?action=save", {"filename": filename})
        return int(reply["n_saved"]), int(reply["n_written"])

    def restore_slot(self, slot: int, filename: str) -> int:
        """Returns the number of tokens restored."""
        self._own.slot_filled(slot, 0)  # as a refusal leaves it
        restored = int(self.post(f"/slots/{slot}?action=restore", {"filename": filename})["n_restored"])
        self._own.slot_filled(slot, restored)
        return restored

    def erase_slot(self, slot: int) -> None:
        self.post(f"/slots/{slot}?action=erase", {})
        self._own.slot_filled(slot, 0)

    @contextlib.contextmanager
    def _request(
        self, method: str, path: str, body: Json | None = None, timeout_s: float | None = None, key: str | None = None
    ) -> Iterator[httpx.Response]:
        content = None if body is None else json.dumps(body)
        # A long prefix takes as long as it takes; a server that dies, or is killed as hung, closes the connection.
        timeout, headers = httpx.Timeout(timeout_s, connect=timeout_s or 10), {"Content-Type": "application/json"}
        if key is not None:
            headers["Authorization"] = f"Bearer {key if key.isascii() and key.isprintable() and key.strip() else '-'}"
        try:
            with self._http.stream(method, path, content=content, headers=headers, timeout=timeout) as response:
                _log.debug("llama-server answers %s %s with %d.", method, path, response.status_code)
                if response.is_error:
                    raise _refusal(response.status_code, _json_or_nothing(response.read()))
                yield response
        except httpx.TransportError as error:
            is_closed = not isinstance(error, httpx.ConnectError | httpx.TimeoutException)
            failure = BrokenOffError if is_closed else LlmhelperError
            raise failure(f"llama-server stopped answering: {error}", "See `llmhelper logs`.") from None


def _usage_in(reply: Json) -> Usage:
    try:
        return Usage.from_reply(reply)
    except KeyError:
        raise RefusedError(200, "its reply does not say how many tokens it reused") from None


def _listed(value: Any) -> list[Json]:
    return value if isinstance(value, list) else [value]


def _events(response: httpx.Response) -> Iterator[Json]:
    # Not iter_lines(): it also splits at U+2028 and the like, which a prompt may hold.
    pending = b""
    for chunk in response.iter_bytes():
        *lines, pending = (pending + chunk).split(b"\n")
        yield from (_json_or_nothing(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: "))


def _json_or_nothing(data: bytes) -> Json:
    try:
        document = json.loads(data.decode(errors="replace"))
    except ValueError:
        return {}
    return document if isinstance(document, dict) else {}


def _refusal(status: int, reply: Json) -> RefusedError:
    error = reply.get("error")
    message = str(error.get("message", "") if isinstance(error, dict) else "").strip() or f"HTTP {status}"
    # A template's own complaint comes last, after a quotation of its source. Others may end by
    # quoting the request.
    complaint = message.rpartition("Exception: ")[2].splitlines()[0]
    return RefusedError(status, complaint.partition("; tools = ")[0].partition(": {")[0][:200])
