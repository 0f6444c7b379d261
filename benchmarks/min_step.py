"""What --checkpoint-min-step costs a bare llama-server in memory, and in tokens read again when history is rewritten.

uv run python -m benchmarks.min_step --model HYBRID_GGUF LLAMA_SERVER [LLAMA_SERVER ...]
"""

import argparse
import re
import statistics
import tempfile
from pathlib import Path

from tests.support.client import bare_server
from tests.support.workload import chat, prose, with_turn

STEPS = [4, 256, 1024, 4096, 8192]
TURNS, REWRITTEN = 24, [22, 18, 14, 10, 6, 2]
# One slot and no host cache, so that nothing but a checkpoint can spare a token.
FLAGS = ["--parallel", "1", "--ctx-size", "16384", "--cache-ram", "0", "--ctx-checkpoints", "32", "--verbose"]
CREATED = re.compile(r"created context checkpoint (\d+) of \d+ .*size = ([\d.]+) MiB")


def history(turns):
    body = chat(scale=0.15)
    for turn in range(turns):
        body = with_turn(body, prose(f"answer {turn}", 400), prose(f"question {turn}", 1600))
    return body


def measure(binary, model, step, log):
    with bare_server(binary, model, *FLAGS, "--checkpoint-min-step", str(step), "--log-file", log) as client:
        for turns in range(TURNS + 1):
            length = client.ask(history(turns)).prompt
        held, read_again = history(TURNS), []
        created = CREATED.findall(log.read_text(errors="replace"))
        # The latest first, so that each rewrite finds the checkpoints before it as the chat left them.
        for turns in REWRITTEN:
            rewritten = with_turn(history(turns), "That was cleared.", "Go on.")
            read_again.append(client.shared(held, rewritten) - client.ask(rewritten).reused)
            held = rewritten
    count, size = int(created[-1][0]), float(created[-1][1])
    return (
        f"{count} checkpoints, {count * size:.1f} MiB for {length:,} tokens; "
        f"read again: mean {statistics.fmean(read_again):,.0f}, each {read_again}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binaries", nargs="+", type=lambda path: Path(path).absolute())
    parser.add_argument("--model", type=lambda path: Path(path).absolute(), required=True)
    options = parser.parse_args()
    for binary in options.binaries:
        print(binary)
        for step in STEPS:
            with tempfile.TemporaryDirectory() as folder:
                print(f"  {step:>5}: {measure(binary, options.model, step, Path(folder, 'log'))}", flush=True)


if __name__ == "__main__":
    main()
