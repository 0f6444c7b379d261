"""Anthropic's and the Responses API's bodies as chat completions, which alone the server can be asked to render.

These follow llama-server's own conversions (tools/server/server-chat.cpp). A mistake in one can only cause a
miss, since the server compares tokens itself. A malformed body raises one of `MALFORMED`.
"""

import json
import re
from typing import Any

Json = dict[str, Any]

MALFORMED = (KeyError, IndexError, TypeError, AttributeError, ValueError)


def has_media(chat: Json) -> bool:
    contents = (message.get("content") for message in chat["messages"])
    return any(part.get("type") != "text" for parts in contents if isinstance(parts, list) for part in parts)


def text_of(message: Json) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)


def substance(message: Json) -> tuple[object, ...]:
    """What a template shows of a message. Clients move marks such as `cache_control` from turn to turn."""
    return message.get("role"), text_of(message), message.get("tool_calls"), message.get("reasoning_content")


def messages_to_chat(body: Json) -> Json:
    system = body.get("system")
    if isinstance(system, list):
        system = "".join(_without_nonce(block.get("text", "")) for block in system if block.get("type") == "text")
    opening = [] if system is None else [{"role": "system", "content": _without_nonce(system)}]
    chat: Json = {"messages": opening + [message for turn in body["messages"] for message in _messages_of(turn)]}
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


def _without_nonce(text: str) -> str:
    """The server overwrites a stamp that Claude Code changes with each request."""
    return re.sub(r"\A(x-anthropic-billing-header:.*?cch=).{5};", r"\1fffff;", text, count=1, flags=re.DOTALL)


def _messages_of(turn: Json) -> list[Json]:
    """One turn's blocks become a message, and then a message for each tool result."""
    if not isinstance(blocks := turn.get("content"), list):
        return [turn] if "content" in turn or turn.get("role") != "assistant" else []

    def of_type(*types: str) -> list[Json]:
        return [block for block in blocks if block.get("type") in types]

    message = {
        "content": of_type("text", "image"),
        "tool_calls": [
            _call(use.get("id", ""), use.get("name", ""), json.dumps(use.get("input", {}), **_COMPACT))
            for use in of_type("tool_use")
        ],
        "reasoning_content": "".join(block.get("thinking", "") for block in of_type("thinking")),
    }
    said = {key: value for key, value in message.items() if value}
    return [
        *([{"role": turn["role"], "content": ""} | said] if said else []),
        *(_result(block.get("tool_use_id", ""), _result_content(block)) for block in of_type("tool_result")),
    ]


_COMPACT: dict[str, Any] = {"separators": (",", ":"), "ensure_ascii": False}


def _result_content(block: Json) -> Any:
    if not isinstance(content := block.get("content"), list):
        return content if isinstance(content, str) else ""
    if any(part.get("type") == "image" for part in content):
        return content
    return "".join(part.get("text", "") for part in content if part.get("type") == "text")


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _result(call_id: str, content: Any) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def responses_to_chat(body: Json) -> Json:
    messages: list[Json] = []
    if "instructions" in body:
        messages.append({"role": "system", "content": body["instructions"] or ""})
    for item in [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]:
        message = _message_of(item)
        if message["role"] == "assistant" and messages and messages[-1]["role"] == "assistant":
            for key, value in message.items():
                messages[-1][key] = [*messages[-1].get(key, []), *value] if isinstance(value, list) else value
        else:
            messages.append(message)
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


def _message_of(item: Json) -> Json:
    match item.get("type"):
        case "function_call":
            return {"role": "assistant", "tool_calls": [_call(item["call_id"], item["name"], item["arguments"])]}
        case "function_call_output":
            output = item["output"]
            return _result(item["call_id"], output if isinstance(output, str) else _parts(output))
        case "reasoning":
            return {"role": "assistant", "content": [], "reasoning_content": item["content"][0]["text"]}
    return {"role": item["role"], "content": _parts(item["content"])}


def _parts(content: str | list[Json]) -> list[Json]:
    if isinstance(content, str):
        return [{"text": content, "type": "text"}]
    texts = ("text", "input_text", "output_text")
    return [{"text": part.get("text", ""), "type": "text"} if part.get("type") in texts else part for part in content]
