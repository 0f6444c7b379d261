"""Two real servers behind smg."""

import shutil
from itertools import cycle

import psutil
import pytest

from tests.support.client import Client, free_port
from tests.support.workload import ROUTES, in_dialect, small_chat
from tests.support.workspace import Workspace

pytest.importorskip("smg", reason="run `uv sync --all-extras`")


def chats_of(team):
    """Three chats over each of eight prefixes, in an order that shows each to both members of a round-robin."""
    prefixes = [f"{team}{number}" for number in range(8)]
    order = [prefix for shift in range(3) for prefix in prefixes[shift:] + prefixes[:shift]]
    return [
        small_chat(question=f"Why {n}?", client=prefix, scale=0.03) | {"max_tokens": 2}
        for n, prefix in enumerate(order)
    ]


@pytest.mark.by_build(in_ci="b10012")
@pytest.mark.parametrize("paths", ["differ", pytest.param("agree", marks=pytest.mark.thorough)])
def test_a_pool_keeps_prefixes_together_and_outlasts_a_member(workspace, model, paths):
    path = shutil.copy(model("attention"), workspace.folder / "copy.gguf") if paths == "differ" else model("attention")
    (keys := workspace.folder / "keys").write_text("sesame\n")
    settings = {"gateway": True, "memory": "1200MiB", "context": 1024, "api_key_file": keys}
    ports, metrics, port = [workspace.port, free_port()], free_port(), free_port()
    workspace.run("start", workspace.profile(model("attention"), **settings))
    # The second stands for another machine: it has a home of its own, and is known by its URL and its metrics.
    elsewhere = Workspace(workspace.folder / "elsewhere")
    elsewhere.defaults = workspace.defaults | {"port": ports[1], "metrics_port": metrics}
    members = [Client(f"http://127.0.0.1:{each}", "sesame") for each in ports]
    try:
        second = elsewhere.json("start", elsewhere.profile(path, **settings))
        started = workspace.json("pool", "start", "default", second["url"], "--port", port, "--metrics-port", metrics)
        pool, asked = Client(started["url"], "sesame"), {"model": started["model"]}
        assert (started["model"] == "llmhelper") == (paths == "agree")

        def read_in_all():
            return sum(member.tokens_read() for member in members)

        for body in chats_of("pooled"):
            pool.ask(body | asked)
        pooled, status = read_in_all(), workspace.json("pool", "status")
        for body, member in zip(chats_of("turned"), cycle(members)):
            member.ask(body)

        assert pooled <= 0.6 * (read_in_all() - pooled)
        assert (status["reuse"]["read_tokens"], status["reuse"]["unknown_members"]) == (pooled, 0)
        assert all(member["reused_tokens"] > 0 for member in status["members"])
        body = chats_of("pooled")[0]
        for dialect in ROUTES:
            # The router parses each body. If it reordered a tool's keys, no warm-up file would match.
            assert (
                pool.ask_as_is(in_dialect(dialect, body) | asked, dialect).prompt
                == members[0].ask(body, dialect).prompt
            )
        assert Client(started["url"], "wrong").http.post(ROUTES["chat"], json=body | asked).status_code == 401
        assert pool.http.post("/workers", json={"url": second["url"]}).status_code in (401, 403)
        router = psutil.Process(started["pid"])
        assert {each.laddr.ip for each in router.net_connections() if each.status == "LISTEN"} == {"127.0.0.1"}
    finally:
        elsewhere.stop_all()

    for body in chats_of("pooled")[:8]:
        pool.ask(body | asked)
    assert "down" in workspace.run("pool", "status").stdout
    workspace.run("pool", "stop")
    workspace.run("pool", "status", expect=3)
    assert workspace.json("status")["state"] == "ready"


@pytest.mark.parametrize(
    ("ended_by", "status"),
    [("its death", 1), *(pytest.param(each, 0, marks=pytest.mark.thorough) for each in ("a signal", "pool stop"))],
)
def test_a_pool_in_the_foreground_fails_only_if_its_router_dies(workspace, model, ended_by, status):
    workspace.run("start", workspace.profile(model("attention")))

    with workspace.spawn("pool", "start", "default", "--port", free_port(), "--foreground") as attached:
        try:
            assert "serves at" in attached.stdout.readline()
            router = psutil.Process(workspace.json("pool", "status")["pid"])
            {"its death": router.kill, "a signal": attached.terminate}.get(
                ended_by, lambda: workspace.run("pool", "stop")
            )()
            assert attached.wait(60) == status
        finally:
            attached.terminate()
    workspace.run("pool", "status", expect=3)


def test_a_pool_needs_a_member_that_answers(offline_workspace):
    assert "neither a URL" in offline_workspace.run("pool", "start", "studio", expect=2).stderr
    nowhere = f"http://127.0.0.1:{free_port()}"
    assert "No member" in offline_workspace.run("pool", "start", nowhere, "--port", free_port(), expect=1).stderr
