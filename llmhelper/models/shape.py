"""How a model remembers a sequence, worked out from its header."""

from dataclasses import dataclass
from typing import Any, Literal

from llmhelper.models.header import SkippedArray

Kind = Literal["attention", "sliding", "hybrid", "recurrent"]

# One layer in this many sees the whole context; llama.cpp has these in its code, not in the header.
_SLIDING_PERIODS = {
    "afmoe": 4,
    "cohere2": 4,
    "cohere2moe": 4,
    "exaone-moe": 4,
    "exaone4": 4,
    "gemma2": 2,
    "gemma3": 6,
    "gemma3n": 5,
    "gpt-oss": 2,
    "llama4": 4,
    "lfm2": 0,
    "mellum": 4,
    "olmo2": 4,
    "plamo3": 8,
    "smallthinker": 4,
}
_FULL_LAYER_FIRST = {"cohere2moe", "smallthinker"}
_DEFAULT_WINDOWS = {"gemma2": 4096, "llama4": 8192}
# Their headers may name a window that llama.cpp does not apply.
_WINDOW_IGNORED = {"llama", "phi3", "qwen2", "qwen3"}
_DRAFT_LAYERS_APART = {"qwen35", "qwen35moe", "step35", "hy_v3"}
_ALL_RECURRENT = ("mamba", "rwkv", "arwkv")
_MOST_LAYERS = 1024
_F32 = 4


@dataclass(frozen=True)
class Layer:
    values: int
    """K and V values a token."""
    slides: bool = False
    state_bytes: int = 0
    """The recurrent state of one sequence."""


@dataclass(frozen=True)
class Shape:
    kind: Kind
    trained_context: int
    vocabulary: int
    embedding: int
    feed_forward: int
    """The values that a token takes in a layer's feed-forward part, over all the experts that it uses."""
    heads: int
    layers: tuple[Layer, ...]
    window: int = 0

    @property
    def full_values(self) -> int:
        """Over the layers that see the whole context."""
        return sum(layer.values for layer in self.layers if not layer.slides)

    @property
    def window_values(self) -> int:
        return sum(layer.values for layer in self.layers if layer.slides)

    @property
    def state_bytes(self) -> int:
        return sum(layer.state_bytes for layer in self.layers)


class _Header:
    def __init__(self, metadata: dict[str, Any]) -> None:
        self.metadata = metadata
        self.architecture = str(metadata["general.architecture"])
        self.layers = self.number("block_count")

    def get(self, key: str) -> Any:
        return self.metadata.get(f"{self.architecture}.{key}")

    def number(self, key: str, default: int = 0) -> int:
        value = self.get(key)
        return default if value is None else _count(max(value) if isinstance(value, list) else value)

    def per_layer(self, key: str) -> list[int]:
        value = self.get(key)
        listed = list(map(_count, value)) if isinstance(value, list) else [self.number(key)] * self.layers
        return (listed + [0] * self.layers)[: self.layers]


def _count(value: Any) -> int:
    if (count := int(value)) < 0:
        raise ValueError(value)
    return count


def shape_of(metadata: dict[str, Any]) -> Shape:
    """Raises KeyError, TypeError or ValueError for what is no language model."""
    header = _Header(metadata)
    if not 0 < header.layers <= _MOST_LAYERS:
        raise ValueError(header.layers)
    window = _window(header)
    layers = _layers(header, window)
    attends, recurs = any(each.values for each in layers), any(each.state_bytes for each in layers)
    slides = any(each.slides and each.values for each in layers)
    tokens = metadata.get("tokenizer.ggml.tokens")
    in_experts = header.number("expert_feed_forward_length") * header.number("expert_used_count")
    return Shape(
        kind=("hybrid" if attends else "recurrent") if recurs else "sliding" if slides else "attention",
        trained_context=header.number("context_length"),
        vocabulary=tokens.length if isinstance(tokens, SkippedArray) else 0,
        embedding=header.number("embedding_length"),
        feed_forward=max(header.number("feed_forward_length"), in_experts),
        heads=header.number("attention.head_count"),
        layers=layers,
        window=window if slides else 0,
    )


def _layers(header: _Header, window: int) -> tuple[Layer, ...]:
    """Follows `llama_model::create_memory`."""
    heads = header.per_layer("attention.head_count")
    kv_heads = heads if header.get("attention.head_count_kv") is None else header.per_layer("attention.head_count_kv")
    state = _layer_state_values(header) * _F32
    recurrent = _recurrent_layers(header, kv_heads) if state else [False] * header.layers
    sliding = _sliding_layers(header) if window else [False] * header.layers
    # The last layers may borrow an earlier one's KV, or serve only to draft tokens.
    unused = header.number("attention.shared_kv_layers")
    unused += header.number("nextn_predict_layers") if header.architecture in _DRAFT_LAYERS_APART else 0
    both = header.architecture == "falcon-h1"
    if header.architecture.startswith("nemotron_h"):  # a layer that feeds forward does nothing else
        for layer, size in enumerate(header.per_layer("feed_forward_length")):
            kv_heads[layer], recurrent[layer] = (0, False) if size else (kv_heads[layer], recurrent[layer])
    return tuple(
        Layer(
            values=0 if recurrent[n] and not both else kv_heads[n] * _head_values(header, heads[0], sliding[n]),
            slides=sliding[n],
            state_bytes=state if recurrent[n] or both else 0,
        )
        if n < header.layers - unused
        else Layer(0)
        for n in range(header.layers)
    )


def _head_values(header: _Header, heads: int, slides: bool) -> int:
    usual = header.number("embedding_length") // max(heads or header.number("attention.head_count"), 1)
    key, value = (header.number(f"attention.{part}_length", usual) for part in ("key", "value"))
    if slides:
        key, value = header.number("attention.key_length_swa", key), header.number("attention.value_length_swa", value)
    # Latent attention keeps one compressed row that serves as both K and V.
    if header.number("attention.key_length_mla"):
        return key + (header.number("attention.indexer.key_length") if header.architecture == "deepseek32" else 0)
    return key + value


def _recurrent_layers(header: _Header, kv_heads: list[int]) -> list[bool]:
    if header.get("attention.recurrent_layers") is not None:
        return [bool(each) for each in header.per_layer("attention.recurrent_layers")]
    usual_interval = 4 if header.architecture in ("qwen3next", "qwen35", "qwen35moe") else 0
    if interval := header.number("full_attention_interval", usual_interval):
        return [(layer + 1) % interval != 0 for layer in range(header.layers)]
    return [not count or header.architecture.startswith(_ALL_RECURRENT) for count in kv_heads]


def _window(header: _Header) -> int:
    # Of the two sizes of EXAONE 4, only the larger slides.
    if header.architecture in _WINDOW_IGNORED or (header.architecture == "exaone4" and header.layers < 64):
        return 0
    return header.number("attention.sliding_window", _DEFAULT_WINDOWS.get(header.architecture, 0))


def _sliding_layers(header: _Header) -> list[bool]:
    pattern = header.get("attention.sliding_window_pattern")
    if isinstance(pattern, list):
        return [bool(slides) for slides in header.per_layer("attention.sliding_window_pattern")]
    # With no pattern known, every other layer: fewer sliding layers than any known model has.
    period = int(pattern or _SLIDING_PERIODS.get(header.architecture, 2))
    full_layer = 0 if header.architecture in _FULL_LAYER_FIRST else period - 1
    return [not period or layer % period != full_layer for layer in range(header.layers)]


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
