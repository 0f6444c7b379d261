"""Run stock llama-server so that no chat pays twice for the same prompt prefix."""
