"""What a model's sequences and batches take in memory, worked out from its header."""

from dataclasses import dataclass

from llmhelper.models.quantization import BY_NAME
from llmhelper.models.shape import Layer, Shape
from llmhelper.profile.arguments import has_flag, value_of
from llmhelper.profile.schema import Profile
from llmhelper.units import parse_count

_CELL_PADDING = 256
_DEFAULT_UBATCH, _DEFAULT_BATCH = 512, 2048
UBATCH_FLAGS, BATCH_FLAGS = ("--ubatch-size", "-ub"), ("--batch-size", "-b")
_F32 = 4


def padded(tokens: int) -> int:
    """The server allots a slot's context in whole blocks of cells."""
    return -(-tokens // _CELL_PADDING) * _CELL_PADDING


@dataclass(frozen=True)
class Footprint:
    shape: Shape
    kv_type: str = "f16"
    ubatch: int = _DEFAULT_UBATCH
    swa_full: bool = False
    flash_attention: bool = True
    saves_one_window: bool = False
    scale: float = 1
    """What llama.cpp reports of KV and state, over what the header suggests."""

    def kv_bytes(self, values: int) -> int:
        return int(BY_NAME[self.kv_type].size_of(values) * self.scale)

    def _window_cells(self, context: int) -> int:
        return context if self.swa_full else min(context, padded(self.shape.window + self.ubatch))

    def layer_bytes(self, layer: Layer, context: int) -> int:
        """One layer's part of one slot."""
        cells = self._window_cells(context) if layer.slides else context
        return self.kv_bytes(layer.values * cells) + int(layer.state_bytes * self.scale)

    def slot_bytes(self, context: int) -> int:
        return sum(self.layer_bytes(layer, context) for layer in self.shape.layers)

    def _saved_window_bytes(self, tokens: int) -> int:
        cells = min(tokens, self.shape.window) if self.saves_one_window else self._window_cells(tokens)
        return self.kv_bytes(self.shape.window_values * cells)

    def checkpoint_bytes(self, tokens: int) -> int:
        """A copy of the part of a sequence that cannot be cut back."""
        state = int(self.shape.state_bytes * self.scale)
        return state + (0 if self.swa_full and not state else self._saved_window_bytes(tokens))

    def entry_bytes(self, tokens: int, checkpoints: int) -> int:
        """One chat in the host cache."""
        sequence = self.kv_bytes(self.shape.full_values * tokens) + self._saved_window_bytes(tokens)
        return sequence + int(self.shape.state_bytes * self.scale) + checkpoints * self.checkpoint_bytes(tokens)

    def activation_bytes(self, context: int) -> int:
        """One batch on its way through a layer, with its attention mask."""
        shape = self.shape
        scores = 0 if self.flash_attention else shape.heads * context
        return (8 * shape.embedding + 3 * shape.feed_forward + 2 * context + scores) * self.ubatch * _F32

    @property
    def widened_matrix_bytes(self) -> int:
        """A BLAS build turns each weight matrix into floats before it multiplies."""
        return self.shape.embedding * self.shape.feed_forward * _F32

    @property
    def logit_bytes(self) -> int:
        """Reserved for a whole batch, though a server computes them for one token a slot."""
        return self.shape.vocabulary * self.ubatch * _F32


def batch_of(profile: Profile) -> int:
    return parse_count(value_of(profile.all_args, *BATCH_FLAGS) or "") or _DEFAULT_BATCH


def footprint_of(profile: Profile, shape: Shape, saves_one_window: bool) -> Footprint:
    ubatch = parse_count(value_of(profile.all_args, *UBATCH_FLAGS) or "") or _DEFAULT_UBATCH
    return Footprint(
        shape,
        profile.kv_type,
        ubatch=min(ubatch, batch_of(profile)),
        swa_full=has_flag(profile.all_args, "--swa-full") or "LLAMA_ARG_SWA_FULL" in profile.env,
        flash_attention=value_of(profile.all_args, "-fa", "--flash-attn") not in ("off", "0", "false", "disabled"),
        saves_one_window=saves_one_window,
    )
