"""The server's routes that take a slot."""

import re

from llmhelper.prompts.dialects import DIALECTS, Dialect

_DIALECTS = {route: each for each in DIALECTS.values() for route in (each.route, each.route.removeprefix("/v1"))}
del _DIALECTS["/messages"]
HANDOVER_ROUTE = "/llmhelper/handover"
COMPLETIONS = ("/completion", "/completions", "/v1/completions")
BATCHES = re.compile(r"(/v1)?/(embeddings?|rerank(ing)?)")
UPLOADS = re.compile(r"(/v1)?/audio/transcriptions")
_OTHERS = re.compile(r"(/v1)?/(infill|systemone)")


def dialect_at(route: str) -> Dialect | None:
    return _DIALECTS.get(route)


def takes_slot(route: str) -> bool:
    return route in _DIALECTS or route in COMPLETIONS or any(it.fullmatch(route) for it in (BATCHES, UPLOADS, _OTHERS))
