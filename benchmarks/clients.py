"""Run real coding agents through the gateway with a named key and `connect`'s settings, in two projects.

uv run python -m benchmarks.clients FOLDER_OF_PROGRAMS --binary LLAMA_SERVER --model GGUF

The agents also call their makers, so run this in a network namespace that has only loopback.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from llmhelper.prompts.cuts import common_length
from tests.support.workspace import Workspace

ASKING = {
    "opencode": ["run"],
    "codex": ["exec", "--skip-git-repo-check"],
    "pi": ["-p"],
    "claude-code": ["-p"],
    "qwen-code": ["-p"],
    "aider": ["--no-git", "--yes-always", "--message"],
}
PROJECTS = {"billing": "What does this repo build?", "storefront": "How do I run the tests?"}
# A model with random weights would never end its answer.
END_SOON = ["--logit-bias", "2+3.5", "--seed", "1"]


def converse(workspace, client, project, programs, key):
    """Returns the longest prompt that the client sent, and what the gateway counted for it."""
    (home := workspace.folder / "user").mkdir(exist_ok=True)
    (elsewhere := Workspace(home)).environment["LLMHELPER_API_KEY"] = key
    settings = elsewhere.json("connect", client, "--url", workspace.json("status")["url"])
    for file in settings["files"]:
        path = home / file["path"].removeprefix("~/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(file["content"])
    (folder := home / project).mkdir(parents=True, exist_ok=True)
    environment = {"HOME": home, "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}", "PWD": folder}
    environment |= settings["environment"] | {settings["key_variable"]: key}
    command, earlier = [*shlex.split(settings["command"]), *ASKING[client], PROJECTS[project]], prompts(workspace)
    done = subprocess.run(
        command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=300
    )
    if done.returncode or not done.stdout.strip():
        sys.exit(f"{client} did not finish its turn:\n{(done.stdout + done.stderr).decode()[-2000:]}")
    text = max((prompts(workspace) - earlier), key=len)
    tokens = workspace.client(key).post("/tokenize", {"content": text, "add_special": True, "parse_special": True})
    served = [each for each in workspace.json("status")["recent_requests"] if each["read_tokens"] is not None]
    length = len(tokens["tokens"])
    return tokens["tokens"], next(each for each in served if each["reused_tokens"] + each["read_tokens"] == length)


def prompts(workspace):
    """As the server itself rendered them. The gateway's own are lists of tokens."""
    texts = (path.read_bytes().decode() for path in (workspace.folder / "prompts").iterdir())
    return {text for text in texts if not text.startswith("[")}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("programs", type=lambda path: Path(path).absolute())
    parser.add_argument("--binary", type=lambda path: Path(path).absolute(), required=True)
    parser.add_argument("--model", type=lambda path: Path(path).absolute(), required=True)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--client", action="append", choices=ASKING)
    options, shares = parser.parse_args(), []
    for client in options.client or ASKING:
        with tempfile.TemporaryDirectory() as folder:
            workspace = Workspace(Path(folder))
            (workspace.folder / "prompts").mkdir()
            key = workspace.json("keys", "add", client)["key"]
            arguments = [*END_SOON, "--log-prompts-dir", "prompts"]
            settings = {"binary": options.binary, "gateway": True, "context": "32k", "args": arguments}
            try:
                workspace.run("start", workspace.profile(options.model, threads=options.threads, **settings))
                first, _ = converse(workspace, client, "billing", options.programs, key)
                workspace.run("restart")
                second, served = converse(workspace, client, "storefront", options.programs, key)
            finally:
                workspace.stop_all()
        shared, reused = common_length(first, second), served["reused_tokens"]
        shares.append(reused / shared)
        print(f"{client:<9} {len(second):,} tokens, {shared:,} shared, {reused:,} reused ({shares[-1]:.1%})")
    return 0 if min(shares) >= 0.95 else 1


if __name__ == "__main__":
    sys.exit(main())
