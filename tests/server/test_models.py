"""Finding a model: on disk, or on a hub."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from llmhelper.errors import BadInputError
from llmhelper.models.header import read_header
from llmhelper.models.hub import choose_files
from llmhelper.profile.values import HubModel
from tests.support.models import write_model
from tests.support.workload import small_chat

SPLIT = [f"Q8_0/M-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
REPOSITORY = [
    *(f"M-{quant}.gguf" for quant in ("Q4_K", "Q4_K_M", "UD-Q4_K_M", "UD-Q4_K_XL", "BF16", "F16")),
    *SPLIT,
    "mmproj-F16.gguf",
    "README.md",
]


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        (None, ["M-Q4_K_M.gguf"]),
        ("q4_k", ["M-Q4_K.gguf"]),
        ("F16", ["M-F16.gguf"]),
        ("UD-Q4_K_M", ["M-UD-Q4_K_M.gguf"]),
        ("Q4_K_XL", ["M-UD-Q4_K_XL.gguf"]),
        ("Q8_0", SPLIT),
        (SPLIT[1], SPLIT),
        ("M-Q8_0-00001-of-00002.gguf", SPLIT),
    ],
)
def test_choosing_files(selector, expected):
    assert choose_files(HubModel("o/r", selector), REPOSITORY) == expected


def test_an_unknown_quantization_lists_the_choices():
    with pytest.raises(BadInputError) as caught:
        choose_files(HubModel("o/r", "Q9"), REPOSITORY)

    assert "M-Q4_K_M.gguf" in caught.value.remedy


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is truncated"),
        (b"PK\3\4", "not a GGUF"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"GGUF\3\0\0\0" + b"\xff" * 64, "truncated or damaged"),
    ],
)
def test_files_that_are_no_model(tmp_path, content, words):
    (tmp_path / "m.gguf").write_bytes(content)

    with pytest.raises(BadInputError, match=words):
        read_header(tmp_path / "m.gguf")


@pytest.fixture
def hub(tmp_path, tokenizer):
    """No public repository holds a split model small enough, so this stands in for the hub."""
    folder = tmp_path / "published"
    folder.mkdir()
    write_model(folder / "tiny-F16.gguf", "attention", tokenizer, split_max_tensors=40)
    commit = "c" * 40

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            if path == "/api/models/team/tiny":
                files = [{"rfilename": file.name} for file in folder.iterdir()]
                self.answer(200, json.dumps({"id": "team/tiny", "sha": commit, "siblings": files}).encode())
            elif path.startswith(f"/team/tiny/resolve/{commit}/"):
                self.answer(200, (folder / path.rpartition("/")[2]).read_bytes())
            else:
                self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})

        def do_HEAD(self):
            self.do_GET()

        def answer(self, status, content, headers=()):
            self.send_response(status)
            usual = {
                "Content-Length": len(content),
                "ETag": hashlib.sha256(content).hexdigest(),
                "X-Repo-Commit": commit,
            }
            for name, value in (usual | dict(headers)).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_split_model_is_downloaded_once_and_served(workspace, hub):
    workspace.environment |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    }
    assert "no repository" in workspace.run("start", workspace.profile("hf:team/tinny"), expect=2).stderr

    started = workspace.run("start", workspace.profile("hf:team/tiny:f16", [small_chat()]))

    assert "Downloading tiny-F16-00002-of-00002.gguf" in started.stderr
    hub.shutdown()
    hub.server_close()
    assert workspace.json("restart")["prefixes"][0]["method"] == "restored"

    first, second = sorted(workspace.folder.glob("published/*"))
    second.unlink()
    assert f"{second.name} is missing" in workspace.run("switch", workspace.profile(first), expect=2).stderr
