"""smg's arguments. Its defaults suit servers with hundreds of slots, and listen on every address."""

from llmhelper.server.address import LOOPBACK


def router_arguments(host: str, port: int, metrics_port: int, slots: int, admin_key: str) -> list[str]:
    """It starts with no worker. The supervisor adds each, with its model's name."""
    settings = {
        "--host": host,
        "--port": port,
        "--policy": "cache_aware",
        # A chat leaves the member that holds its prefix only once that one is this many requests above the mean.
        "--balance-abs-threshold": max(1, slots // 2),
        "--balance-rel-threshold": 1.5,
        "--prometheus-host": LOOPBACK,
        "--prometheus-port": metrics_port,
        # Otherwise any client could add a member of its own, and be sent the others' prompts.
        "--control-plane-api-keys": f"llmhelper:llmhelper:admin:{admin_key}",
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
    return [*(str(word) for pair in settings.items() for word in pair), *switches]
