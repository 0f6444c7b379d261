"""Made-up requests with the proportions of a coding agent's first turn.

At scale 1 that is about 9,950 tokens: 22 tools, a shared system text, a part that differs for each
person, and a short question. At the default scale it is about 2,200.
"""

import json
import random
import re

_WORDS = re.findall(
    r"\w+",
    """read write file folder test build change review commit branch check error output input
    path line search result command project user task plan step small clear first before after when
    always never only each every the a of to in and or with that keep use run open list show""",
)

ROUTES = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}

# As Qwen3.5's: only the answers since the last question keep their thinking, and an answer opens with a tag.
FORGETFUL = """\
{%- set last = namespace(question=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor %}
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' }}
{%- if m.role == 'assistant' and loop.index0 > last.question %}[think]{{ m.reasoning_content }}[/think]{% endif %}
{{- m.content or '' }}{% for call in m.tool_calls or [] %}{{ call.function.name }}{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}[think]{% endif %}"""


def prose(seed, characters):
    rng, text = random.Random(seed), ""
    while len(text) < characters:
        text += " ".join(rng.choices(_WORDS, k=rng.randint(8, 16))).capitalize() + ".\n"
    return text


def chat(person="a", question="What does this repo build?", *, scale=0.1, tools=22, client="agent"):
    parameters = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
    functions = [
        {"name": f"{client}_{n}", "description": prose(f"{client}_{n}", 950 * scale), "parameters": parameters}
        for n in range(tools)
    ]
    system = prose(client, 13500 * scale) + f"\n# Rules of {person}\n" + prose(person, 5950 * scale)
    return {
        "messages": [{"role": "system", "content": system}, {"role": "user", "content": question}],
        "tools": [{"type": "function", "function": function} for function in functions],
        "max_tokens": 1,
        "temperature": 0,
    }


def small_chat(person="a", question="What does this repo build?", **options):
    """About 700 tokens, for tests in which the length does not matter."""
    return chat(person, question, tools=3, **options)


def in_dialect(dialect, body):
    """A body from `chat`, as a client of that dialect would send it."""
    (system, *turns), functions = body["messages"], [tool["function"] for tool in body["tools"]]
    if dialect == "messages":
        return {
            "system": [{"type": "text", "text": system["content"], "cache_control": {"type": "ephemeral"}}],
            "messages": [turn | {"content": _blocks(dialect, turn["content"])} for turn in turns],
            "tools": [
                {"name": each["name"], "description": each["description"], "input_schema": each["parameters"]}
                for each in functions
            ],
            "max_tokens": body["max_tokens"],
        }
    if dialect == "responses":
        return {
            "instructions": system["content"],
            "input": [
                {"type": "message", "role": turn["role"], "content": _blocks(dialect, turn["content"])}
                for turn in turns
            ],
            "tools": [{"type": "function", **each} for each in functions] + [{"type": "web_search"}],
            "max_output_tokens": body["max_tokens"],
        }
    return body


def _blocks(dialect, content):
    blocks = []
    for part in [{"text": content}] if isinstance(content, str) else content:
        if "text" in part:
            blocks.append({"type": "text" if dialect == "messages" else "input_text", "text": part["text"]})
        elif dialect == "messages":
            data = part["image_url"]["url"].partition(",")[2]
            blocks.append({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}})
        else:
            blocks.append({"type": "input_image", "image_url": part["image_url"]["url"]})
    return blocks


def with_tool(body, at, name="find_tools"):
    tools = list(body["tools"])
    tools.insert(at, {"type": "function", "function": tools[0]["function"] | {"name": name}})
    return body | {"tools": tools}


def with_turn(body, answer, question):
    turn = [{"role": "assistant", "content": answer}, {"role": "user", "content": question}]
    return body | {"messages": body["messages"] + turn}


def with_picture(body, url):
    """The same chat, with an image at the start of its last message."""
    *earlier, last = body["messages"]
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": last["content"]}]
    return body | {"messages": [*earlier, last | {"content": content}]}


def agent_turns(dialect, body=None, result="def main(): pass"):
    """A chat that has gone on through a thought, a tool call and its result, as that dialect writes them."""
    body, arguments = in_dialect(dialect, body or small_chat()), '{"path": "caf\u00e9.py"}'
    if dialect == "messages":
        call = {"type": "tool_use", "id": "c1", "name": "agent_0", "input": json.loads(arguments)}
        said = [{"type": "thinking", "thinking": "Look first."}, {"type": "text", "text": "Reading."}, call]
        returned = {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": result}]}
        more = [{"role": "assistant", "content": said}, {"role": "user", "content": [returned]}]
    elif dialect == "responses":
        more = [
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Look first."}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Reading."}]},
            {"type": "function_call", "call_id": "c1", "name": "agent_0", "arguments": arguments},
            {"type": "function_call_output", "call_id": "c1", "output": result},
        ]
    else:
        call = {"id": "c1", "type": "function", "function": {"name": "agent_0", "arguments": arguments}}
        said = {"role": "assistant", "content": "Reading.", "reasoning_content": "Look first.", "tool_calls": [call]}
        more = [said, {"role": "tool", "tool_call_id": "c1", "content": result}]
    key = "input" if dialect == "responses" else "messages"
    return body | {key: body[key] + more}
