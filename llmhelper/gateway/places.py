"""Where to cut a prompt that is being read for the first time."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from llmhelper.cache.causes import DATE
from llmhelper.cache.conversion import Json, text_of
from llmhelper.cache.prompts import opening_length
from llmhelper.gateway.costs import LEAST_GAIN, Costs
from llmhelper.gateway.entries import Kind
from llmhelper.gateway.trail import Trail
from llmhelper.server.api import RefusedError, ServerApi

# Shares of the prefix, the most useful first. People's and projects' texts come last, so the grid is finest there.
_GRID = (0.96, 0.92, 0.84, 0.64, 0.40, 0.88, 0.76, 0.52, 0.80, 0.25, 0.70, 0.12)
# The share of a first read's time that may go on the grid's saves.
_GUESSING_SHARE = 0.2
_USES_OF_A_PREFIX = 8
_FOLDER = re.compile(r"(?:working directory|cwd|workspace root)\W{1,12}(?:/|[A-Z]:\\|~)", re.IGNORECASE)
_ANOTHER_TOOL = {
    "type": "function",
    "function": {"name": "zq", "description": "", "parameters": {"type": "object", "properties": {}}},
}


@dataclass(frozen=True)
class Place:
    at: int
    kind: Kind


def question_starts(api: ServerApi, chat: Json, trail: Trail) -> list[int]:
    """Of the first user message, and of the last before any answer: some clients send their own notes first."""
    opening = chat["messages"][: opening_length(chat["messages"])]
    users = [n for n, message in enumerate(opening) if message.get("role") == "user"]
    return [start for at in sorted({*users[:1], *users[-1:]}) for start in _start_of(api, chat, at, trail)]


def last_question(api: ServerApi, chat: Json, trail: Trail) -> list[Place]:
    """Some clients, such as Aider, open every chat with the same made-up turns."""
    users = [n for n, message in enumerate(chat["messages"]) if message.get("role") == "user"]
    return [Place(start, "guess") for at in users[-1:] for start in _start_of(api, chat, at, trail)]


def likely_partings(api: ServerApi, chat: Json, text: str, trail: Trail) -> Iterator[Place]:
    """Just before a date or a working folder, and at the end of the tools."""
    opening = chat["messages"][: opening_length(chat["messages"])]
    end = text.find(text_of(opening[-1])[-40:]) if opening else 0
    for pattern in (_FOLDER, DATE):
        if found := pattern.search(text, 0, end + 40):
            yield Place(trail.common(Trail.of(api.tokenize(text[: found.start()]))), "guess")
    if chat.get("tools"):
        variant = chat | {"messages": opening, "tools": [*chat["tools"], _ANOTHER_TOOL]}
        yield from (Place(at, "guess") for at in _parting(api, variant, trail))


def grid(prefix: int, opening: int) -> list[Place]:
    """Through the prefix, and on through a first message that is long enough to hold shared notes."""
    ends = [prefix, opening] if opening > 1.1 * prefix else [prefix]
    return [Place(int(share * end), "guess") for share in _GRID for end in ends]


def worth_cutting(places: Sequence[Place], start: int, end: int, costs: Costs, spare_s: float = 0) -> list[Place]:
    """Of places in order of use, those to save at, ascending. `spare_s` is what the grid has not yet used."""
    chosen: list[Place] = []
    spare_s += guessing_time(end - start, costs)
    for place in (each for each in places if start < each.at < end):
        taken = [start, *(cut.at for cut in chosen)]
        gain = place.at - max(each for each in taken if each <= place.at)
        if place.kind == "guess":
            save_s = costs.transfer_s("save", costs.size_of(place.at))
            if save_s <= spare_s and min(abs(place.at - each) for each in taken) >= LEAST_GAIN:
                spare_s -= save_s
                chosen.append(place)
        elif (gain and place.kind == "warm") or costs.is_worth_saving(place.at, gain, _USES_OF_A_PREFIX):
            chosen.append(place)
    return sorted(chosen, key=lambda place: place.at)


def guessing_time(tokens: int, costs: Costs) -> float:
    return _GUESSING_SHARE * costs.read_s(tokens)


def _start_of(api: ServerApi, chat: Json, at: int, trail: Trail) -> list[int]:
    """Where the text of that message begins."""
    *before, message = chat["messages"][: at + 1]
    other = "(7)" if text_of(message)[:1].isalpha() else "Alpha"
    return _parting(api, chat | {"messages": [*before, message | {"content": other}]}, trail)


def _parting(api: ServerApi, variant: Json, trail: Trail) -> list[int]:
    with contextlib.suppress(RefusedError):
        return [trail.common(Trail.of(api.tokenize(api.render(variant))))]
    return []
