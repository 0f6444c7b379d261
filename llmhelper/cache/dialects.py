"""The three request dialects. Only chat completions can be rendered, so the others are converted.

The conversions follow llama-server's own (tools/server/server-chat.cpp). A mistake in one can only
cause a miss, since the server compares tokens itself, and the proof is asked in the client's dialect.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

_TEXT_BLOCKS = ("text", "input_text", "output_text")
_SPEAKERS = ("system", "developer", "user", "assistant")
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "image")
# These shape the reply and where it is computed, never the prompt.
_DELIVERY_KEYS = frozenset(
    "stream stream_options n n_cmpl id_slot n_predict max_tokens max_completion_tokens max_output_tokens".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Dialect:
    name: str
    route: str
    count_route: str | None
    turns_key: str
    limit_key: str
    to_chat: Callable[[Json], Json]

    def turns(self, body: Json) -> list[Json]:
        turns = body[self.turns_key]
        return [_user(turns)] if isinstance(turns, str) else list(turns)

    def text_only(self, body: Json) -> Json:
        """The request up to the first thing that cannot be rendered here, ending in a user's turn."""
        kept = []
        for turn in self.turns(body):
            if self._is_text(turn):
                kept.append(turn)
                continue
            if turn.get("role") == "user" and (leading := _leading_text(turn.get("content"))):
                kept.append(turn | {"content": leading})
            break
        if not kept or kept[-1].get("role") != "user":
            kept.append(_user("Hello"))
        settings = {key: value for key, value in body.items() if key not in _DELIVERY_KEYS}
        return settings | {self.turns_key: kept, self.limit_key: 1}

    def asking(self, body: Json, question: str) -> Json:
        """The same client opening a new chat with another question."""
        turns = self.turns(body)
        first = next(n for n, turn in enumerate(turns) if turn.get("role") == "user")
        return body | {self.turns_key: [*turns[:first], turns[first] | {"content": question}]}

    def _is_text(self, turn: Json) -> bool:
        content = turn.get("content")
        all_text = isinstance(content, str) or (isinstance(content, list) and _leading_text(content) == content)
        if self.name == "chat":
            return all_text or content is None
        return all_text and turn.get("role") in _SPEAKERS


def _user(content: str) -> Json:
    return {"role": "user", "content": content}


def _leading_text(content: Any) -> list[Json]:
    blocks = []
    for block in content if isinstance(content, list) else []:
        if block.get("type") not in _TEXT_BLOCKS:
            break
        blocks.append(block)
    return blocks


def _without_billing_nonce(text: str) -> str:
    """The server overwrites a stamp that Claude Code changes with each request."""
    return re.sub(r"\A(x-anthropic-billing-header:.*?cch=).{5};", r"\1fffff;", text, count=1, flags=re.DOTALL)


def _messages_to_chat(body: Json) -> Json:
    system = body.get("system")
    if isinstance(system, list):
        system = "".join(
            _without_billing_nonce(block.get("text", "")) for block in system if block.get("type") == "text"
        )
    opening = [] if system is None else [{"role": "system", "content": _without_billing_nonce(system)}]
    chat: Json = {"messages": opening + [turn for turn in body["messages"] if turn["content"] != []]}
    if body.get("tools"):
        chat["tools"] = [
            {
                "type": "function",
                "function": {
                    "name": tool.get("name") or "",
                    "description": tool.get("description") or "",
                    "parameters": tool.get("input_schema", {}),
                },
            }
            for tool in body["tools"]
        ]
    choice = body.get("tool_choice")
    if isinstance(choice, dict) and choice.get("type") in ("any", "tool"):
        chat["tool_choice"] = "required"
    if "chat_template_kwargs" in body:
        chat["chat_template_kwargs"] = body["chat_template_kwargs"]
    return chat


def _responses_to_chat(body: Json) -> Json:
    messages: list[Json] = []
    if "instructions" in body:
        messages.append({"role": "system", "content": body["instructions"] or ""})
    for turn in body["input"]:
        content = turn["content"]
        texts = [content] if isinstance(content, str) else [block.get("text", "") for block in content]
        blocks = [{"text": text, "type": "text"} for text in texts]
        if turn["role"] == "assistant" and messages and messages[-1]["role"] == "assistant":
            messages[-1]["content"] += blocks
        else:
            messages.append({"role": turn["role"], "content": blocks})
    chat = {key: value for key, value in body.items() if key not in ("input", "instructions", "tools")}
    # The server drops every other kind of tool.
    functions = [
        {key: value for key, value in tool.items() if key != "type"} | {"strict": tool.get("strict", True)}
        for tool in body.get("tools") or []
        if tool.get("type") == "function"
    ]
    if functions:
        chat["tools"] = [{"type": "function", "function": function} for function in functions]
    return chat | {"messages": messages}


CHAT = Dialect("chat", "/v1/chat/completions", None, "messages", "max_tokens", dict)
MESSAGES = Dialect("messages", "/v1/messages", "/v1/messages/count_tokens", "messages", "max_tokens", _messages_to_chat)
RESPONSES = Dialect(
    "responses", "/v1/responses", "/v1/responses/input_tokens", "input", "max_output_tokens", _responses_to_chat
)
DIALECTS = {dialect.name: dialect for dialect in (CHAT, MESSAGES, RESPONSES)}


def dialect_of(body: Json) -> Dialect:
    """A body with none of Anthropic's marks renders the same as chat completions."""
    if "messages" not in body:
        return RESPONSES
    blocks = [block for turn in body["messages"] if isinstance(turn.get("content"), list) for block in turn["content"]]
    anthropic = (
        "system" in body
        or any("input_schema" in tool for tool in body.get("tools") or [])
        or any(block.get("type") in _ANTHROPIC_BLOCKS for block in blocks)
    )
    return MESSAGES if anthropic else CHAT
