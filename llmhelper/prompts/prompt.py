"""A chat as the server would read it."""

from dataclasses import dataclass
from typing import Protocol, Self

from llmhelper.prompts.conversion import Json
from llmhelper.prompts.sequence import Tokens

# The keys that a template can see, besides the messages and the tools.
SETTINGS = (
    *("chat_template_kwargs", "reasoning_effort", "reasoning", "reasoning_format", "tool_choice"),
    *("parallel_tool_calls", "response_format", "json_schema", "add_generation_prompt", "continue_final_message"),
)


class Tokenizer(Protocol):
    def render(self, chat: Json) -> str: ...

    def tokenize(self, text: str, *, whole_prompt: bool = True) -> Tokens: ...


@dataclass(frozen=True)
class Prompt:
    chat: Json
    text: str
    tokens: Tokens

    @classmethod
    def of(cls, api: Tokenizer, chat: Json) -> Self:
        text = api.render(chat)
        return cls(chat, text, api.tokenize(text))


def settings_of(chat: Json) -> Json:
    return {key: chat[key] for key in SETTINGS if key in chat}


def opening_length(messages: list[Json]) -> int:
    """The number of messages before the first answer."""
    return next((n for n, message in enumerate(messages) if message.get("role") == "assistant"), len(messages))
