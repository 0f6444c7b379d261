"""Say where two requests part on the running server, and what that costs."""

from collections.abc import Sequence
from pathlib import Path

from llmhelper.diagnose.explaining import Excerpt, Explanation
from llmhelper.progress import Progress
from llmhelper.prompts.bodies import load_chat
from llmhelper.supervisor.client import ManagedServer


def explain(server: ManagedServer, files: Sequence[Path], progress: Progress) -> Explanation:
    chats = [load_chat(file.expanduser()) for file in files]
    found = server.ask_for("explanation", {"do": "explain", "chats": chats}, progress)
    found["texts"] = Excerpt(**found["texts"])
    return Explanation(**found)
