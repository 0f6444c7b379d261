"""What a model needs in memory, estimated from its header."""

from dataclasses import dataclass

from llmhelper.models.shape import Shape
from llmhelper.units import MIB

# Bytes for a block of 32 values.
_KV_BLOCK_BYTES = {
    "f32": 128,
    "f16": 64,
    "bf16": 64,
    "q8_0": 34,
    "q5_1": 24,
    "q5_0": 22,
    "q4_1": 20,
    "q4_0": 18,
    "iq4_nl": 18,
}
_CELL_PADDING = 256
_F32 = 4
_SERVER_RUNTIME = 128 * MIB


def padded(tokens: int) -> int:
    """The server allots a slot's context in whole blocks of cells."""
    return -(-tokens // _CELL_PADDING) * _CELL_PADDING


@dataclass(frozen=True)
class Footprint:
    shape: Shape
    kv_type: str
    ubatch: int
    swa_full: bool = False
    flash_attention: bool = True

    def _kv_bytes(self, values: int) -> int:
        return values * _KV_BLOCK_BYTES[self.kv_type] // 32

    def slot_bytes(self, context: int) -> int:
        """The KV and recurrent state of one slot: also the most that a cache entry holds of them."""
        shape = self.shape
        window_cells = context if self.swa_full else min(context, padded(shape.window + self.ubatch))
        return self._kv_bytes(shape.full_values * context + shape.window_values * window_cells) + shape.state_bytes

    def checkpoint_bytes(self, context: int) -> int:
        """The part of a slot that cannot be cut back."""
        if self.swa_full:
            return self.shape.state_bytes
        return self.slot_bytes(context) - self._kv_bytes(self.shape.full_values * context)

    def entry_bytes(self, tokens: int, checkpoints: int) -> int:
        return self.slot_bytes(tokens) + checkpoints * self.checkpoint_bytes(tokens)

    def buffer_bytes(self, context: int) -> int:
        """Logits, activations and the attention mask for one batch, and the server's own code and heap."""
        shape = self.shape
        scores = 0 if self.flash_attention else shape.heads * context
        values = shape.vocabulary + 8 * shape.embedding + 3 * shape.feed_forward + context + scores
        return values * self.ubatch * _F32 + _SERVER_RUNTIME
