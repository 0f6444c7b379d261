"""smg's list of workers, kept as the pool's members are. A worker has one model, so a member may be several."""

import contextlib
from collections.abc import Mapping
from typing import Any

import httpx

from llmhelper.pool.names import Named
from llmhelper.server.address import USUAL_MODEL

_Json = dict[str, Any]


def workers_for(names: Mapping[str, list[Named]], has_usual_name: bool) -> dict[str, _Json]:
    """Each worker's model, by its URL. smg wants those to differ, and `/.` changes none's meaning."""
    workers = {}
    for url, models in names.items():
        usual = [USUAL_MODEL] if has_usual_name and all(each.name != USUAL_MODEL for each in models) else []
        for number, model in enumerate(models):
            workers[url + "/." * number] = {"id": model.name, "aliases": model.aliases + ([] if number else usual)}
    return workers


def member_of(worker_url: str) -> str:
    while worker_url.endswith("/."):
        worker_url = worker_url.removesuffix("/.")
    return worker_url


class Workers:
    def __init__(self, router_url: str, admin_key: str) -> None:
        headers = {"Authorization": f"Bearer {admin_key}"}
        self._http = httpx.Client(base_url=router_url, headers=headers, timeout=3, trust_env=False, verify=False)

    def close(self) -> None:
        self._http.close()

    def bring_to(self, wanted: Mapping[str, _Json]) -> list[str] | None:
        """smg makes each change later. Returns the workers that get requests now; None if it does not answer."""
        with contextlib.suppress(httpx.HTTPError, LookupError, ValueError):
            present = {each["url"]: each for each in self._http.get("/workers").raise_for_status().json()["workers"]}
            for url, model in wanted.items():
                spec = {"url": url, "models": [model], "runtime_type": "generic", "connection_mode": "http"}
                if url not in present:
                    self._http.post("/workers", json=spec)
                elif present[url]["status"] != "draining" and _model_of(present[url]) != model:
                    self._http.put(f"/workers/{present[url]['id']}", json=spec)
            for url, worker in present.items():
                if url not in wanted and worker["status"] != "draining":
                    self._http.delete(f"/workers/{worker['id']}")
            return [url for url, worker in present.items() if worker["is_healthy"]]
        return None


def _model_of(worker: _Json) -> _Json:
    model: _Json = next(iter(worker.get("models") or ()), {})
    return {"id": model.get("id"), "aliases": model.get("aliases", [])}
