"""smg's arguments. Its defaults suit servers with hundreds of slots, and listen on every address."""

import secrets
from collections.abc import Sequence

from llmhelper.server.address import LOOPBACK, USUAL_MODEL

# smg routes by a request's `model`, and llama-server names its model by a path. This name matches every member.
ANY_MODEL = "unknown"


def router_arguments(
    urls: Sequence[str], host: str, port: int, metrics_port: int, slots: int, common_model: str | None
) -> list[str]:
    settings = {
        "--host": host,
        "--port": port,
        "--policy": "cache_aware",
        # A chat leaves the member that holds its prefix only once that one is this many requests above the mean.
        "--balance-abs-threshold": max(1, slots // 2),
        "--balance-rel-threshold": 1.5,
        "--prometheus-host": LOOPBACK,
        "--prometheus-port": metrics_port,
        # Otherwise any client could add a member of its own, and be sent the others' prompts. Nobody has this key.
        "--control-plane-api-keys": f"llmhelper:llmhelper:admin:{secrets.token_hex(32)}",
        # It would keep every /v1/responses conversation in memory.
        "--history-backend": "none",
        "--health-check-interval-secs": 2,
        "--health-failure-threshold": 1,
        "--health-success-threshold": 1,
        "--worker-startup-check-interval": 1,
        # A member that has gone is tried until its next health check, so the retries must outlast that.
        "--retry-max-retries": 12,
        "--retry-max-backoff-ms": 1000,
        "--cb-failure-threshold": 2,
        "--cb-success-threshold": 1,
        "--cb-timeout-duration-secs": 5,
        "--log-level": "warn",
    }
    # llama-server reports no load to smg, and polling would keep a sleeping one awake.
    switches = ["--disable-load-monitoring", "--disable-worker-overload-protection", "--disable-tokenizer-autoload"]
    aliases = {"--model-alias": f"{USUAL_MODEL}={common_model}"} if common_model not in (None, USUAL_MODEL) else {}
    return [*(str(word) for pair in (settings | aliases).items() for word in pair), *switches, "--worker-urls", *urls]
