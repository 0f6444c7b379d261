"""The command line for one server, and what its flags mean for warming."""

from dataclasses import dataclass, replace

from llmhelper.builds.build import FIXED_CHECKPOINT_GAP, Build
from llmhelper.hardware.host import Host
from llmhelper.models.locate import Model
from llmhelper.plan.footprint import Footprint, padded
from llmhelper.plan.memory import DEFAULT_CHECKPOINTS, Demand, Layout, lay_out
from llmhelper.profile.arguments import has_flag, value_of
from llmhelper.profile.schema import Profile
from llmhelper.status import MemoryBudget
from llmhelper.units import parse_count

_DEFAULT_CONTEXT = 32768
_DEFAULT_UBATCH = 512
# The server evicts a checkpoint within this many tokens of an earlier one. At its default of 8,192, a
# person's own checkpoint would fall to the shared one.
CHECKPOINT_MIN_STEP = 4
# At the default of 0.1, a newcomer overwrites the most similar slot and the host cache is never asked.
SLOT_SIMILARITY = 0.95
_OLDER_STEP_FLAG = "--checkpoint-every-n-tokens"
_CONTEXT_EXTENDERS = ("--rope-scaling", "--rope-scale", "--rope-freq-scale", "--override-kv")


@dataclass(frozen=True)
class Flag:
    words: tuple[str, ...]
    reason: str = ""


@dataclass(frozen=True)
class Plan:
    flags: tuple[Flag, ...]
    context: int
    slots: int
    checkpoints: int
    memory: MemoryBudget
    footprint: Footprint
    checkpoint_gap: int
    """Cuts closer than this cannot both keep a checkpoint."""
    split_kv: bool
    copies_idle_slots: bool
    pins_safely: bool
    """A request that names a busy slot just waits for it."""
    warnings: tuple[str, ...]

    @property
    def command(self) -> list[str]:
        return [word for flag in self.flags for word in flag.words]


def make_plan(profile: Profile, host: Host, build: Build, model: Model, slot_folder: str, extra_weights: int) -> Plan:
    """`extra_weights` is the size of the files that `args` names: adapters, a projector, a draft model."""
    context = _context(profile, model)
    footprint = Footprint(
        model.shape,
        profile.kv_type,
        ubatch=parse_count(value_of(profile.args, "-ub", "--ubatch-size") or "") or _DEFAULT_UBATCH,
        swa_full=has_flag(profile.args, "--swa-full"),
        flash_attention=value_of(profile.args, "-fa", "--flash-attn") not in ("off", "0", "false", "disabled"),
    )
    on_gpu = bool(build.gpus) and profile.gpu_layers != "0"
    layout = lay_out(profile, host, Demand(footprint, model.weights_bytes + extra_weights, context, on_gpu))
    split_kv = not has_flag(profile.args, "-kvu", "--kv-unified")
    copies_idle_slots = (
        build.copies_idle_slots
        and split_kv
        and layout.memory.cache_ram_mib > 0
        and not has_flag(profile.args, "--no-cache-idle-slots")
    )
    flags = [
        Flag((str(build.binary),), f"llama-server {build.label}"),
        Flag(("--model", str(model.files[0])), f"{model.shape.kind} model"),
        Flag(("--host", profile.host, "--port", str(profile.port))),
        Flag(("--ctx-size", str(context * layout.slots)), f"{context:,} tokens for each slot"),
        Flag(("--parallel", str(layout.slots)), "from the profile" if profile.slots else "as many as fit, up to 4"),
        *_cache_flags(profile, build, layout, split_kv, copies_idle_slots),
        Flag(("--slot-save-path", slot_folder), "where snapshots pass to and from the store"),
        *_other_flags(profile, host, build, on_gpu),
    ]
    return Plan(
        flags=tuple(flags),
        context=context,
        slots=layout.slots,
        checkpoints=layout.checkpoints,
        memory=layout.memory,
        footprint=footprint,
        checkpoint_gap=_checkpoint_gap(profile, build),
        split_kv=split_kv,
        copies_idle_slots=copies_idle_slots,
        pins_safely=build.pins_bypass_host_cache or not layout.memory.cache_ram_mib,
        warnings=(*layout.warnings, *build.warnings, *_warnings(profile, build)),
    )


def _context(profile: Profile, model: Model) -> int:
    trained = model.shape.trained_context
    if profile.context is None:
        return padded(min(trained, _DEFAULT_CONTEXT))
    if profile.context > trained and not has_flag(profile.args, *_CONTEXT_EXTENDERS):
        raise profile.error(
            "context",
            f"the model was trained on {trained:,} tokens, and the server would cut {profile.context:,} down to that.",
            f"Set it to {trained} or less.",
        )
    return padded(profile.context)


def _min_step(profile: Profile) -> int:
    return CHECKPOINT_MIN_STEP if profile.checkpoint_min_step is None else profile.checkpoint_min_step


def _checkpoint_gap(profile: Profile, build: Build) -> int:
    return _min_step(profile) if build.has("--checkpoint-min-step") else FIXED_CHECKPOINT_GAP


def _cache_flags(profile: Profile, build: Build, layout: Layout, split_kv: bool, copies_idle_slots: bool) -> list[Flag]:
    cache = Flag(("--cache-ram", str(layout.memory.cache_ram_mib)), "the memory left over, in MiB")
    flags = [cache if profile.cache_ram is None else replace(cache, reason="from the profile")]
    if split_kv and build.has("--no-kv-unified"):
        flags.append(Flag(("--no-kv-unified",), "idle slots keep their prefix, and chats cannot starve each other"))
    # Elsewhere, a newcomer sent past the similar slots would find nothing in the host cache.
    cache_is_complete = copies_idle_slots or layout.slots == 1
    if cache_is_complete and not has_flag(profile.args, "-sps", "--slot-prompt-similarity"):
        flags.append(Flag(("--slot-prompt-similarity", str(SLOT_SIMILARITY)), "a newcomer overwrites nobody's prefix"))
    if build.has("--checkpoint-min-step"):
        flags.append(Flag(("--checkpoint-min-step", str(_min_step(profile))), "the checkpoint on each cut survives"))
    elif profile.checkpoint_min_step and build.has(_OLDER_STEP_FLAG):
        flags.append(Flag((_OLDER_STEP_FLAG, str(profile.checkpoint_min_step)), "this build's `checkpoint_min_step`"))
    if layout.checkpoints != DEFAULT_CHECKPOINTS:
        reason = "as many as fit" if profile.checkpoints is None else "from the profile"
        flag = build.spelling("--ctx-checkpoints", "--swa-checkpoints") or "--ctx-checkpoints"
        flags.append(Flag((flag, str(layout.checkpoints)), reason))
    return flags


def _other_flags(profile: Profile, host: Host, build: Build, on_gpu: bool) -> list[Flag]:
    flags = [Flag(("--metrics",), "Prometheus counters at /metrics")]
    if profile.kv_type != "f16":
        flags.append(Flag(("--cache-type-k", profile.kv_type, "--cache-type-v", profile.kv_type), "from the profile"))
    if threads := profile.threads or host.cpu_limit:
        flags.append(Flag(("--threads", str(threads)), "from the profile" if profile.threads else "the CPU quota"))
    if profile.gpu_layers:
        flags.append(Flag(("--gpu-layers", profile.gpu_layers), "from the profile"))
    if (build.lists_other_gpus or not build.target.uses_gpu) and not has_flag(profile.args, "-dev", "--device"):
        devices = ",".join(gpu.name for gpu in build.gpus) or "none"
        flags.append(Flag(("--device", devices), f"the target is {build.target}"))
    if not on_gpu and build.has("--fit") and not has_flag(profile.args, "-fit", "--fit"):
        flags.append(Flag(("--fit", "off"), "there is no GPU to fit to, and fitting slows the start"))
    if profile.api_key_file:
        flags.append(Flag(("--api-key-file", str(profile.api_key_file)), "from the profile"))
    if profile.args:
        flags.append(Flag(profile.args, "the profile's args"))
    return flags


def _warnings(profile: Profile, build: Build) -> list[str]:
    warnings = []
    if profile.checkpoint_min_step and not build.spelling("--checkpoint-min-step", _OLDER_STEP_FLAG):
        warnings.append(f"`checkpoint_min_step` has no effect: {build.label} has no such flag.")
    if has_flag(profile.args, "-v", "--verbose", "--log-verbose", "-lv", "--verbosity", "--log-verbosity"):
        warnings.append("A higher log level writes prompts to the log; a lower one stops the count of reuse.")
    return warnings
