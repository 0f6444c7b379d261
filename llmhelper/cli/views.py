"""A server's status as lines of text."""

from rich.text import Text

from llmhelper.cli.output import line
from llmhelper.status import MemoryBudget, PrefixStatus, Reuse, Status
from llmhelper.units import MIB, format_size

_METHODS = {
    "restored": "restored from a snapshot",
    "read": "read and saved",
    "replayed": "replayed",
    "kept": "already in place",
    None: "not placed",
}


def row(label: str, *parts: str | tuple[str, str]) -> Text:
    return line((f"  {label:<8} ", "dim"), *parts)


def status_view(status: Status) -> list[Text]:
    lines = [_headline(status)]
    if status.error:
        lines += [row("error", status.error), row("hint", status.remedy or "")]
    if not status.running:
        return lines + _disk_view(status)
    lines += [
        row("url", (status.url or "", "bold cyan")),
        row("model", f"{status.model} ({status.model_kind})"),
        row("build", f"{status.build}, pid {status.pid or 'to come'}"),
        row("slots", f"{status.slots} of {status.context:,} tokens"),
        *(memory_view(status.memory) if status.memory else []),
        *prefixes_view(status.prefixes),
        row("reuse", _reuse(status.reuse)),
        *_history_view(status),
        *_disk_view(status),
    ]
    if status.activity:
        done = "" if status.activity_fraction is None else f" ({status.activity_fraction:.0%})"
        lines.append(row("now", status.activity + done))
    return lines + warnings_view(status.warnings)


def _history_view(status: Status) -> list[Text]:
    lines = []
    if status.restored_conversations:
        lines.append(row("chats", f"{status.restored_conversations} restored from the last stop"))
    if status.last_failure:
        cause = status.last_failure.splitlines()[0].removesuffix(" Its log ends:")
        lead = "back after " if status.rolled_back_from else f"restarted {status.restarts} time(s); the last: "
        lines.append(row("failure", (lead + cause, "yellow")))
    if status.profile_changed:
        changed = f"{', '.join(status.changed_files)} changed since the start; `llmhelper restart` applies that"
        lines.append(row("profile", (changed, "yellow")))
    return lines


def _disk_view(status: Status) -> list[Text]:
    if (disk := status.disk) is None:
        return []
    sizes = {"models": disk.models_bytes, "builds": disk.builds_bytes, "snapshots": disk.snapshots_bytes}
    return [row("disk", ", ".join(f"{name} {format_size(size)}" for name, size in sizes.items()))]


def started_view(status: Status) -> list[Text]:
    return [*status_view(status), line(), line(("Try it:", "bold")), line(f"  {status.try_command}")]


def memory_view(memory: MemoryBudget) -> list[Text]:
    parts = {
        "weights": memory.weights_mib,
        "KV": memory.kv_mib,
        "checkpoints": memory.checkpoints_mib,
        "buffers": memory.buffers_mib,
        "one entry being saved": memory.saving_mib,
        "llmhelper": memory.llmhelper_mib,
        "headroom": memory.headroom_mib,
    }
    left = memory.budget_mib - sum(parts.values())
    terms = [f"{size:,} {name}" for name, size in parts.items() if size]
    origin = "the memory left over" if left == memory.cache_ram_mib else f"where {left:,} MiB is left over"
    return [
        row("cache", format_size(memory.cache_ram_mib * MIB), f", {origin}:"),
        row("", (" - ".join([f"{memory.budget_mib:,} MiB {memory.budget_source}", *terms[:2]]), "dim")),
        row("", (f"- {' - '.join(terms[2:])} = {left:,}", "dim")),
        *(
            row(
                "gpu", f"{gpu.name}, {gpu.description}: {gpu.layers} layers, {gpu.peak_mib:,} of {gpu.budget_mib:,} MiB"
            )
            for gpu in memory.gpus
        ),
    ]


def prefixes_view(prefixes: list[PrefixStatus]) -> list[Text]:
    lines = []
    for prefix in prefixes:
        label = (f"  {'warm':<8} ", "green") if prefix.warm else (f"  {'not warm':<8} ", "red")
        measured = f": {prefix.reused_tokens:,} of {prefix.prompt_tokens:,} tokens reused ({prefix.reuse:.1%})"
        lines.append(line(label, (prefix.name, "bold"), measured if prefix.prompt_tokens else ""))
        if prefix.reason:
            lines.append(row("", prefix.reason))
        else:
            cuts = ", ".join(f"{cut:,}" for cut in prefix.cuts)
            lines.append(row("", (f"{_METHODS[prefix.method]}; cut at {cuts}", "dim")))
    return lines


def warnings_view(warnings: list[str]) -> list[Text]:
    return [line((f"  {'warning':<8} ", "yellow"), warning) for warning in warnings]


def _headline(status: Status) -> Text:
    state: str = status.state
    colour = {"ready": "green", "failed": "red", "stopped": "dim"}.get(state, "yellow")
    if status.warm:
        state += " and warm"
    elif status.state == "ready":
        state, colour = ("ready, not warm", "yellow") if status.prefixes else ("ready, with nothing to warm", colour)
    subject = status.profile or "llmhelper"
    server = "" if status.name == "default" else f" (server {status.name})"
    return line((subject, "bold"), f"{server} is ", (state, f"bold {colour}"))


def _reuse(reuse: Reuse) -> str:
    if not reuse.requests:
        return "no client has sent a request yet"
    total = reuse.reused_tokens + reuse.read_tokens
    share = f" ({reuse.reused_tokens / total:.1%} reused)" if total else ""
    unknown = f", {reuse.unknown_requests:,} of them unknown" if reuse.unknown_requests else ""
    requests = f"{reuse.requests:,} request{'' if reuse.requests == 1 else 's'}"
    return f"{reuse.reused_tokens:,} tokens reused, {reuse.read_tokens:,} read{share} in {requests}{unknown}"
