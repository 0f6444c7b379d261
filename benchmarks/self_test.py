"""What the self-test adds to the demo's start: starts without its kept verdict, beside starts with it.

uv run python -m benchmarks.self_test [--binary LLAMA_SERVER]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from llmhelper.profile.catalog import shipped_folder
from llmhelper.profile.loader import load_profile
from tests.support.workspace import Workspace

ROUNDS = 3


def timed_start(workspace, profile):
    began = time.perf_counter()
    workspace.run("start", profile)
    seconds = time.perf_counter() - began
    workspace.run("stop")
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--binary", type=lambda path: Path(path).absolute(), help="default: the build that `auto` picks"
    )
    options, demo = parser.parse_args(), load_profile(shipped_folder() / "demo.yaml")
    with tempfile.TemporaryDirectory() as folder:
        workspace, added = Workspace(Path(folder)), []
        # With nothing to warm, which takes as long either way.
        profile = workspace.profile(str(demo.model), context=demo.context, binary=options.binary)
        try:
            timed_start(workspace, profile)
            for _ in range(ROUNDS):
                usual = timed_start(workspace, profile)
                for verdict in workspace.home.glob("memos/self-test-*.json"):
                    verdict.unlink()
                added.append(timed_start(workspace, profile) - usual)
        finally:
            workspace.stop_all()
    print(f"It adds {statistics.median(added):.1f} s to a start of {usual:.1f} s.")


if __name__ == "__main__":
    main()
