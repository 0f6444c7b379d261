"""Made-up requests with the proportions of a coding agent's first turn.

At scale 1 that is about 9,950 tokens: 22 tools, a shared system text, a part that differs for each
person, and a short question. At the default scale it is about 2,200.
"""

import random
import re

_WORDS = re.findall(
    r"\w+",
    """read write file folder test build change review commit branch check error output input
    path line search result command project user task plan step small clear first before after when
    always never only each every the a of to in and or with that keep use run open list show""",
)

ROUTES = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}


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
            "messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns],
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
                {"type": "message", "role": turn["role"], "content": [{"type": "input_text", "text": turn["content"]}]}
                for turn in turns
            ],
            "tools": [{"type": "function", **each} for each in functions] + [{"type": "web_search"}],
            "max_output_tokens": body["max_tokens"],
        }
    return body
