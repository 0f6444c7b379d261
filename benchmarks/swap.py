"""The time from a request for a model that is not loaded to its first token, beside llama-server's own router mode.

uv run python -m benchmarks.swap --binary LLAMA_SERVER models/hybrid.gguf models/attention.gguf

Only one model is loaded at a time. Each has a chat of about 10,000 tokens, and the two chats take turns.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.client import Client, free_port
from tests.support.workload import ROUTES, chat, prose, with_turn
from tests.support.workspace import Workspace

ROUNDS, CONTEXT, SLOTS = 3, 16384, 2


def waits(client, names):
    """The median seconds of each model's later turns, which ask for one token."""
    chats, seconds = {name: chat(scale=1) | {"model": name} for name in names}, {name: [] for name in names}
    for turn in range(ROUNDS + 1):
        for name in names:
            began = time.perf_counter()
            usage = client.post(ROUTES["chat"], chats[name])["usage"]
            seconds[name].append(time.perf_counter() - began)
            chats[name] = with_turn(chats[name], prose(turn, 100), prose(-turn, 100))
    print(f"  the last chat had {usage['prompt_tokens']:,} tokens")
    return {name: statistics.median(each[1:]) for name, each in seconds.items()}


@contextlib.contextmanager
def router(binary, models, folder):
    sections = (f"[{name}]\nmodel = {path}\nc = {CONTEXT * SLOTS}\nnp = {SLOTS}\n" for name, path in models.items())
    (presets := folder / "presets.ini").write_text("".join(sections))
    port = free_port()
    command = [binary, "--models-preset", presets, "--models-max", "1", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            (client := Client(f"http://127.0.0.1:{port}")).wait_until_healthy(process)
            yield client
        finally:
            process.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--binary", type=lambda path: Path(path).absolute(), required=True)
    parser.add_argument("models", type=lambda path: Path(path).absolute(), nargs=2)
    options = parser.parse_args()
    models = {each.stem: each for each in options.models}
    with tempfile.TemporaryDirectory() as folder:
        workspace = Workspace(Path(folder))
        settings = {"binary": options.binary, "context": CONTEXT, "slots": SLOTS, "max_loaded": 1, "models": models}
        try:
            workspace.run("start", workspace.write("two.yaml", workspace.defaults | settings))
            ours = waits(workspace.client(), models)
        finally:
            workspace.stop_all()
        with router(options.binary, models, workspace.folder) as client:
            theirs = waits(client, models)
    for name in models:
        print(
            f"{name}: {ours[name]:.2f} s, against {theirs[name]:.2f} s: {ours[name] / theirs[name]:.2f} (target: 0.5)"
        )
    return 0 if all(ours[name] <= theirs[name] / 2 for name in models) else 1


if __name__ == "__main__":
    sys.exit(main())
