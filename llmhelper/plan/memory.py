"""Share out the host's memory: the cache gets what the model and the headroom leave."""

from dataclasses import dataclass, replace

from llmhelper.errors import LlmhelperError
from llmhelper.hardware.host import Host
from llmhelper.plan.footprint import Footprint
from llmhelper.profile.schema import Profile
from llmhelper.status import MemoryBudget
from llmhelper.units import MIB, ceil_mib, format_size

DEFAULT_CHECKPOINTS = 32
_FEWER_CHECKPOINTS = (16, 8)
_AUTO_SLOTS = (4, 3, 2, 1)
_LLMHELPER_MIB = 100
_HEADROOM_FRACTION, _LEAST_HEADROOM_MIB, _MOST_HEADROOM_MIB = 0.1, 256, 16 * 1024


@dataclass(frozen=True)
class Layout:
    slots: int
    checkpoints: int
    memory: MemoryBudget
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Demand:
    footprint: Footprint
    weights_bytes: int
    context: int
    on_gpu: bool


def lay_out(profile: Profile, host: Host, demand: Demand) -> Layout:
    budget_mib, source, warnings = _budget(profile, host)
    checkpoint_counts = (
        (DEFAULT_CHECKPOINTS, *_FEWER_CHECKPOINTS) if profile.checkpoints is None else (profile.checkpoints,)
    )
    options = [
        Layout(slots, checkpoints, _divide(budget_mib, source, demand, slots, checkpoints))
        for slots in ((profile.slots,) if profile.slots else _AUTO_SLOTS)
        for checkpoints in checkpoint_counts
    ]
    # Unless the cache's size is given, a layout is roomy when the cache can hold one full chat.
    roomy = (
        option
        for option in options
        if option.memory.cache_ram_mib >= (option.memory.saving_mib if profile.cache_ram is None else profile.cache_ram)
    )
    layout = next(roomy, options[-1])
    if not demand.footprint.checkpoint_bytes(demand.context):
        layout = replace(layout, checkpoints=checkpoint_counts[0])
    if (layout.slots, layout.checkpoints) != (options[0].slots, options[0].checkpoints):
        warnings.append(
            f"Memory is tight: planned for {layout.slots} slot(s) with {layout.checkpoints} checkpoints each."
        )
    memory = _with_cache(profile, layout.memory, demand, warnings)
    return replace(layout, memory=memory, warnings=tuple(warnings))


def _budget(profile: Profile, host: Host) -> tuple[int, str, list[str]]:
    free = "free in this cgroup" if host.memory_limited_by_cgroup else "free on this host"
    if profile.memory is None:
        return host.free_memory // MIB, free, []
    share = profile.memory.size or int(host.total_memory * (profile.memory.fraction or 0))
    if share <= host.free_memory:
        return share // MIB, "in the profile's share", []
    warning = f"`memory` allows {format_size(share)}, but only {format_size(host.free_memory)} is {free}."
    return host.free_memory // MIB, free, [warning]


def _divide(budget_mib: int, source: str, demand: Demand, slots: int, checkpoints: int) -> MemoryBudget:
    """The sum for one layout; `cache_ram_mib` is negative if it does not fit."""
    footprint, context = demand.footprint, demand.context
    parts = {
        "weights_mib": ceil_mib(demand.weights_bytes),
        "kv_mib": ceil_mib(slots * footprint.slot_bytes(context)),
        # Live checkpoints lie outside --cache-ram, and older builds save an entry before they evict one.
        "checkpoints_mib": ceil_mib(slots * checkpoints * footprint.checkpoint_bytes(context)),
        "saving_mib": ceil_mib(footprint.entry_bytes(context, checkpoints)),
        "buffers_mib": ceil_mib(footprint.buffer_bytes(context)),
        "llmhelper_mib": _LLMHELPER_MIB,
    }
    headroom = min(max(int(budget_mib * _HEADROOM_FRACTION), _LEAST_HEADROOM_MIB), _MOST_HEADROOM_MIB)
    return MemoryBudget(
        budget_mib=budget_mib,
        budget_source=source,
        headroom_mib=headroom,
        cache_ram_mib=budget_mib - headroom - sum(parts.values()),
        peak_host_mib=budget_mib - headroom,
        **parts,
    )


def _with_cache(profile: Profile, memory: MemoryBudget, demand: Demand, warnings: list[str]) -> MemoryBudget:
    left = memory.cache_ram_mib
    cache = max(left, 0) if profile.cache_ram is None else profile.cache_ram
    # With the cache off, no entry is ever saved.
    saving = memory.saving_mib if cache else 0
    room = left + memory.saving_mib - saving
    if left + memory.saving_mib < 0:
        _refuse_unless_on_gpu(profile, memory, demand, warnings)
    elif cache > room:
        warnings.append(
            f"`cache_ram` is {cache:,} MiB, but only {max(left, 0):,} MiB is left: the host may run out of memory."
        )
    elif profile.cache_ram is None and cache < memory.saving_mib:
        warnings.append(f"Only {cache:,} MiB is left for the cache; a chat that fills the context will not fit in it.")
    return replace(memory, cache_ram_mib=cache, saving_mib=saving, peak_host_mib=memory.peak_host_mib - room + cache)


def _refuse_unless_on_gpu(profile: Profile, memory: MemoryBudget, demand: Demand, warnings: list[str]) -> None:
    needed = memory.budget_mib - memory.cache_ram_mib - memory.saving_mib
    shortfall = (
        f"needs about {needed:,} MiB (weights {memory.weights_mib:,}, KV {memory.kv_mib:,}, checkpoints "
        f"{memory.checkpoints_mib:,}, headroom {memory.headroom_mib:,}), and {memory.budget_mib:,} MiB is "
        f"{memory.budget_source}"
    )
    if not demand.on_gpu:
        raise LlmhelperError(
            f"{profile.path}: this profile {shortfall}.",
            "Lower `context` or `slots`, set `kv_type: q8_0`, choose a smaller quantization, or free some memory.",
        )
    warnings.append(f"This profile {shortfall}. The plan does not count GPU memory: set `slots` and `cache_ram`.")
