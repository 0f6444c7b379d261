"""Ask the server, as a client would, how much of a prefix it reuses."""

import itertools

from llmhelper.cache.cuts import Prefix, Rendered
from llmhelper.server.api import RefusedError, ServerApi
from llmhelper.server.usage import Usage

# A client's own chat leaves its checkpoint just before the template's user tag, not just after.
_SLACK = 8
_OPENERS = ("Why", "Who", "When", "Where", "Which", "Is", "Are", "Can", "Does", "Will", "Should")
_asked = itertools.count()


def prove(api: ServerApi, prefix: Prefix, *, leaves_checkpoints: bool) -> Usage:
    """Send an unpinned request that shares the prefix and nothing after it."""
    # Never the same twice: b9222 aborts on a hybrid when a prompt equals what its slot holds.
    number = next(_asked)
    question = f"{_OPENERS[number % len(_OPENERS)]} {number // len(_OPENERS) or ''}".strip()
    source = prefix.sources[0]
    dialect = source.body.dialect
    if len(prefix.tokens) <= source.user_cut:
        # A start waits for each token read. But a checkpoint is taken four from the end, and must lie past the cut.
        brief = {} if leaves_checkpoints else {"add_generation_prompt": False}
        return api.ask(dialect.route, dialect.asking(source.body.request, question) | brief)
    # The prefix ends inside a message, where only tokens can follow it.
    _check_conversion(api, source)
    return api.prefill(prefix.tokens + api.tokenize(f"{question}?", whole_prompt=False))[1]


def is_hit(prefix: Prefix, usage: Usage) -> bool:
    return usage.reused >= max(1, len(prefix.tokens) - _SLACK)


def _check_conversion(api: ServerApi, source: Rendered) -> None:
    dialect = source.body.dialect
    if dialect.count_route is None:
        return
    try:
        counted = api.post(dialect.count_route, source.body.request)["input_tokens"]
    except RefusedError as refusal:
        if refusal.status == 404:  # b9222 cannot count a /v1/responses body
            return
        raise
    converted = len(api.tokenize(api.render(dialect.to_chat(source.body.request))))
    if counted != converted:
        raise RefusedError(
            200, f"it counts {counted:,} tokens in this {dialect.route} body, and llmhelper {converted:,}"
        )
