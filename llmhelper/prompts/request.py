"""A client's request, understood as far as scheduling and caching need."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any

from llmhelper.prompts.conversion import MALFORMED, Json, has_other_media, images_in, substance, text_of
from llmhelper.prompts.dialects import CHAT, MESSAGES
from llmhelper.prompts.images import Image, lift_images
from llmhelper.prompts.outline import Outline
from llmhelper.prompts.prompt import opening_length, settings_of
from llmhelper.prompts.routes import BATCHES, COMPLETIONS, dialect_at
from llmhelper.units import MIB

# Some 500,000 tokens of text. Parsing takes several times a body's size, and a larger one is mostly images.
_LARGEST_PARSED = 2 * MIB
# A session of 2,000 messages has about half as many JSON values. Parsed, each takes up to this many bytes.
_MOST_PARSED_VALUES, _VALUE_BYTES = 50_000, 100
_OPENING_CHARACTERS = 256
# With any other value, a slot's state is not simply its prompt's.
_PLAIN: dict[str, tuple[Any, ...]] = {"cache_prompt": (True,), "n_cache_reuse": (0,), "lora": ([],)}
OPTIONS = (*_PLAIN, "n", "n_cmpl", "stream", "return_progress", "sse_ping_interval")
"""The keys of a body that are read even if it is too large to parse."""


@dataclass(frozen=True)
class ClientRequest:
    """It keeps the body as bytes, and parses it anew when asked, so that a waiting request takes little memory."""

    route: str
    body: bytes = field(repr=False)
    json_values: int = 0
    outline: Outline | None = None
    is_cacheable: bool = False
    can_name_slot: bool = False
    choices: int | None = 1
    """The slots that it takes at once; None for a batch of texts."""
    images: tuple[Image, ...] = ()
    without_images: bytes = field(default=b"", repr=False)
    """The body with their digests in their place, if it has any."""
    lineage: str = ""
    """The same for each turn of one chat, with the same options."""

    @property
    def is_parsed(self) -> bool:
        return len(self.without_images or self.body) <= _LARGEST_PARSED and self.json_values <= _MOST_PARSED_VALUES

    @property
    def parsed_bytes(self) -> int:
        return len(self.without_images or self.body) + self.json_values * _VALUE_BYTES

    def parse(self) -> Json:
        """The body; a chat as chat completions, with a digest for each image."""
        dialect, document = dialect_at(self.route), json.loads((self.without_images or self.body).decode())
        return dialect.to_chat(document) if dialect else dict(document.items())

    def naming_slot(self, slot: int) -> bytes:
        """The client's own bytes with one key more. Of two keys of one name the server takes the last."""
        head = self.body.rstrip()[:-1]
        return head + b'%s"id_slot":%d}' % (b"" if head.rstrip().endswith(b"{") else b",", slot)


def understand(route: str, body: bytes, json_values: int, options: Mapping[str, Any]) -> ClientRequest:
    """`options` are the body's values for `OPTIONS`."""
    dialect, request = dialect_at(route), ClientRequest(route, body, json_values)
    if BATCHES.fullmatch(route):
        return replace(request, choices=1 if _is_one_text(request) else None)
    if not (dialect or route in (*COMPLETIONS, "/infill")) or not body[-64:].rstrip().endswith(b"}"):
        return request
    if dialect is MESSAGES:  # the server drops `id_slot` and all of the options from such a body
        options = {}
    choices = options.get("n_cmpl") or options.get("n")
    is_plain = all(options.get(key) is None or options[key] in plain for key, plain in _PLAIN.items())
    request = replace(
        request,
        can_name_slot=dialect is not MESSAGES,
        choices=max(1, int(choices)) if isinstance(choices, int | float) else 1,
    )
    with contextlib.suppress(*MALFORMED, RecursionError):
        request = _with_images_lifted(request) if dialect else request
        if not request.is_parsed:
            # The server can render a chat completion's body by itself.
            return replace(request, is_cacheable=is_plain and dialect is CHAT)
        document = request.parse()
        request = replace(request, lineage=_lineage_of(route, document))
        if is_plain and dialect and document["messages"][0] and not has_other_media(document):
            is_whole = len(images_in(document)) == len(request.images)  # what an address shows may change
            return replace(request, is_cacheable=True, outline=_outline_of(document)) if is_whole else request
        if is_plain and route in COMPLETIONS:
            prompt = document["prompt"]
            is_tokens = isinstance(prompt, list) and all(type(each) is int and 0 <= each < 2**31 for each in prompt)
            return replace(request, is_cacheable=isinstance(prompt, str) or is_tokens)
    return request


def _with_images_lifted(request: ClientRequest) -> ClientRequest:
    """Base64 that proves to be no image, such as a tool's argument, is put back."""
    lifted = _lifted(request, None)
    if not (lifted.images and lifted.is_parsed):
        return request
    shown = images_in(lifted.parse())
    lifted = lifted if len(shown) == len(lifted.images) else _lifted(request, set(shown))
    by_digest = {each.digest: each for each in lifted.images}
    # A dialect may put a tool's images after the question's.
    return replace(lifted, images=tuple(by_digest[each] for each in shown if each in by_digest))


def _lifted(request: ClientRequest, only: set[str] | None) -> ClientRequest:
    body, images = lift_images(request.body, only)
    return replace(request, images=images, without_images=body if images else b"")


def _lineage_of(route: str, document: Json) -> str:
    if "messages" in document:
        opening = hash(tuple(map(text_of, document["messages"][: opening_length(document["messages"])])))
    else:
        opening = hash(str(document.get("prompt"))[:_OPENING_CHARACTERS])
    return str(hash(repr([route, opening, [document.get(key) for key in _PLAIN]])))


def _outline_of(chat: Json) -> Outline:
    # A template may put the date in.
    settings = hash(json.dumps([chat.get("tools"), settings_of(chat), date.today().isoformat()]))
    texts = [repr(substance(message)) for message in chat["messages"]]
    roles = tuple(str(message.get("role"))[:16] for message in chat["messages"])
    size = sum(len(text.encode()) for text in texts)
    return Outline(settings, roles, tuple(map(hash, texts)), size, bool(chat.get("tools")), bool(images_in(chat)))


def _is_one_text(request: ClientRequest) -> bool:
    with contextlib.suppress(*MALFORMED, RecursionError):
        document = request.parse() if request.is_parsed else {}
        texts = document.get("input") or document.get("content") or document.get("documents") or document["texts"]
        return isinstance(texts, str) or len(texts) == 1 or isinstance(texts[0], int)
    return False
