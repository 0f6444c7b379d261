"""How a model remembers a sequence, worked out from its header."""

from dataclasses import dataclass
from typing import Any, Literal

from llmhelper.models.header import SkippedArray

Kind = Literal["attention", "sliding", "hybrid", "recurrent"]

# One layer in this many sees the whole context; llama.cpp has these in its code, not in the header.
_SLIDING_PERIODS = {
    "afmoe": 4,
    "cohere2": 4,
    "exaone4": 4,
    "gemma2": 2,
    "gemma3": 6,
    "gemma3n": 5,
    "gpt-oss": 2,
    "llama4": 4,
    "olmo2": 4,
}
_DEFAULT_WINDOWS = {"gemma2": 4096, "llama4": 8192}
# Their headers may name a window that llama.cpp does not apply.
_WINDOW_IGNORED = {"llama", "phi3", "qwen2", "qwen3"}
_F32 = 4


@dataclass(frozen=True)
class Shape:
    kind: Kind
    trained_context: int
    vocabulary: int
    embedding: int
    feed_forward: int
    heads: int
    full_values: int
    """K and V values a token, over the layers that see the whole context."""
    window: int = 0
    window_values: int = 0
    """K and V values a token, over the sliding-window layers."""
    state_bytes: int = 0
    """The recurrent state of one sequence."""


class _Header:
    def __init__(self, metadata: dict[str, Any]) -> None:
        self.metadata = metadata
        self.architecture = str(metadata["general.architecture"])
        self.layers = self.number("block_count")

    def get(self, key: str) -> Any:
        return self.metadata.get(f"{self.architecture}.{key}")

    def number(self, key: str, default: int = 0) -> int:
        value = self.get(key)
        return default if value is None else int(max(value) if isinstance(value, list) else value)

    def per_layer(self, key: str, default: int = 0) -> list[int]:
        value = self.get(key)
        return [int(each) for each in value] if isinstance(value, list) else [self.number(key, default)] * self.layers


def shape_of(metadata: dict[str, Any]) -> Shape:
    header = _Header(metadata)
    heads, state = header.number("attention.head_count"), _layer_state_values(header)
    kv_heads = header.per_layer("attention.head_count_kv", heads)
    if state and (interval := header.number("full_attention_interval", _default_interval(header))):
        kv_heads = [count if (layer + 1) % interval == 0 else 0 for layer, count in enumerate(kv_heads)]
    head_size = header.number("embedding_length") // max(heads, 1)
    per_head = header.number("attention.key_length", head_size) + header.number("attention.value_length", head_size)
    window = _window(header)
    sliding = _sliding_layers(header) if window else []
    window_heads = sum(count for count, slides in zip(kv_heads, sliding, strict=False) if slides)
    # Where every layer has attention too, as in Falcon-H1, every layer has a state.
    recurrent_layers = kv_heads.count(0) or header.layers
    tokens = metadata.get("tokenizer.ggml.tokens")
    return Shape(
        kind=("hybrid" if any(kv_heads) else "recurrent") if state else "sliding" if window else "attention",
        trained_context=header.number("context_length"),
        vocabulary=tokens.length if isinstance(tokens, SkippedArray) else 0,
        embedding=header.number("embedding_length"),
        feed_forward=header.number("feed_forward_length"),
        heads=heads,
        full_values=(sum(kv_heads) - window_heads) * per_head,
        window=window,
        window_values=window_heads * per_head,
        state_bytes=state * recurrent_layers * _F32,
    )


def _default_interval(header: _Header) -> int:
    return 4 if header.architecture in ("qwen3next", "qwen35", "qwen35moe") else 0


def _window(header: _Header) -> int:
    if header.architecture in _WINDOW_IGNORED:
        return 0
    return header.number("attention.sliding_window", _DEFAULT_WINDOWS.get(header.architecture, 0))


def _sliding_layers(header: _Header) -> list[bool]:
    pattern = header.get("attention.sliding_window_pattern")
    if isinstance(pattern, list):
        return [bool(slides) for slides in pattern]
    # With no pattern known, every other layer: fewer sliding layers than any known model has.
    period = int(pattern or _SLIDING_PERIODS.get(header.architecture, 2))
    return [layer % period < period - 1 for layer in range(header.layers)]


def _layer_state_values(header: _Header) -> int:
    """Follows `llama_hparams::n_embd_r` and `n_embd_s`."""
    embedding, history = header.number("embedding_length"), max(header.number("ssm.conv_kernel") - 1, 0)
    if head_size := header.number("wkv.head_size"):
        return embedding * (header.number("token_shift_count", 2) + head_size)
    if length := header.number("shortconv.l_cache"):
        return embedding * (length - 1)
    if head_size := header.number("kda.head_dim"):
        return header.number("attention.head_count") * head_size * (3 * (history or 3) + head_size)
    inner, state = header.number("ssm.inner_size"), header.number("ssm.state_size")
    return history * (inner + 2 * header.number("ssm.group_count") * state) + state * inner
