"""The command line for one server, and what its flags mean for warming."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from llmhelper.builds.abilities import FIXED_CHECKPOINT_GAP, Abilities
from llmhelper.builds.build import Build
from llmhelper.builds.sizing import Sizes
from llmhelper.models.model import Companions, Model
from llmhelper.plan import flags
from llmhelper.plan.calibration import calibrated
from llmhelper.plan.demand import Demand
from llmhelper.plan.flags import Flag
from llmhelper.plan.footprint import Footprint, footprint_of, padded
from llmhelper.plan.memory import Layout, lay_out
from llmhelper.plan.room import GpuRoom, Room
from llmhelper.plan.steering import obstacle
from llmhelper.plan.verdict import layout_warnings, refusal
from llmhelper.profile.arguments import has_flag, value_of
from llmhelper.profile.schema import Profile
from llmhelper.status import MemoryBudget

DEFAULT_CONTEXT = 32768
_CONTEXT_EXTENDERS = ("--rope-scaling", "--rope-scale", "--rope-freq-scale", "--override-kv")
_SIZING_ROUNDS = 3
_REMOTE = GpuRoom("RPC", "devices behind --rpc, and this host's", free=2**50, shared=False)

Sizer = Callable[[list[str]], Sizes | None]
"""What llama.cpp would allocate with these arguments; None if it cannot be asked."""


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
    steered: bool = False
    """The gateway manages the slots, and has the cache's memory."""
    restore_keeps_checkpoints: bool = True
    abilities: Abilities = field(default_factory=Abilities)

    @property
    def cache_is_complete(self) -> bool:
        """Whatever leaves a slot goes to the host cache, and a chat that no slot is close to looks there."""
        asks_cache = self.copies_idle_slots and self.slot_similarity >= flags.SLOT_SIMILARITY
        return asks_cache or (self.slots == 1 and self.memory.cache_ram_mib > 0)

    @property
    def slot_similarity(self) -> float:
        """A slot draws a prompt if it holds more than this share of it."""
        try:
            return float(value_of(self.command, *flags.SIMILARITY_FLAGS) or flags.SERVERS_OWN_SIMILARITY)
        except ValueError:  # the server will refuse it
            return flags.SERVERS_OWN_SIMILARITY

    def with_half_the_cache(self) -> "Plan":
        memory, half = self.memory, max(1, self.memory.cache_ram_mib // 2)
        smaller = Flag(("--cache-ram", str(half)), "halved after the host ran out of memory")
        return replace(
            self,
            flags=tuple(
                smaller if flag.words[0] == "--cache-ram" and not self.steered else flag for flag in self.flags
            ),
            memory=replace(
                memory, cache_ram_mib=half, peak_host_mib=memory.peak_host_mib - memory.cache_ram_mib + half
            ),
        )

    def at_private_port(self, port: int) -> "Plan":
        return self._with_flag(flags.private_address_flag(port))

    def with_key_file(self, path: str) -> "Plan":
        return self._with_flag(Flag(("--api-key-file", path), "a clean copy of the profile's, while the server starts"))

    def _with_flag(self, new: Flag) -> "Plan":
        return replace(self, flags=tuple(new if flag.words[0] == new.words[0] else flag for flag in self.flags))

    @property
    def command(self) -> list[str]:
        return [word for flag in self.flags for word in flag.words]


def demand_of(profile: Profile, build: Build, model: Model, companions: Companions) -> Demand:
    footprint = footprint_of(profile, model.shape, build.abilities.saves_one_window)
    return Demand(model, companions, footprint, _context(profile, model), build.abilities.evicts_before_saving)


def make_plan(
    profile: Profile, room: Room, build: Build, demand: Demand, slot_folder: str, sizer: Sizer, has_store: bool = True
) -> Plan:
    if has_flag(profile.args, "--rpc"):
        room, sizer = replace(room, gpus=(_REMOTE,)), lambda arguments: None
    demand, layout = _settle(profile, room, build, demand, sizer)
    if not layout.fits:
        raise refusal(profile, room, demand, layout)
    split_kv, abilities = not has_flag(profile.args, "-kvu", "--kv-unified"), build.abilities
    in_the_way = obstacle(profile, build, demand, has_store) if profile.gateway else None
    steered = profile.gateway and not in_the_way
    unsteered = [f"The gateway passes requests on and leaves the cache to the server: {in_the_way}."] * bool(in_the_way)
    copies_idle_slots = (
        abilities.copies_idle_slots
        and split_kv
        and not steered
        and layout.memory.cache_ram_mib > 0
        and not has_flag(profile.all_args, "--no-cache-idle-slots")
    )
    return Plan(
        flags=(
            Flag((str(build.binary),), f"llama-server {build.label}"),
            Flag(("--model", str(demand.model.files[0])), f"{demand.model.shape.kind} model"),
            flags.address_flag(profile),
            *flags.sizing_flags(profile, build, layout, demand.context),
            *flags.cache_flags(profile, build, layout, split_kv, copies_idle_slots, steered),
            Flag(("--slot-save-path", slot_folder), "where snapshots pass to and from the store"),
            *flags.other_flags(profile, build, room.host.cpu_limit),
        ),
        context=demand.context,
        slots=layout.slots,
        checkpoints=layout.checkpoints,
        memory=layout.memory,
        footprint=demand.footprint,
        checkpoint_gap=flags.min_step(profile) if abilities.has_checkpoint_step else FIXED_CHECKPOINT_GAP,
        split_kv=split_kv,
        copies_idle_slots=copies_idle_slots,
        pins_safely=steered or abilities.pins_bypass_host_cache or not layout.memory.cache_ram_mib,
        warnings=(*layout_warnings(profile, room, layout), *build.warnings, *_warnings(profile, build), *unsteered),
        steered=steered,
        restore_keeps_checkpoints=not abilities.restore_drops_checkpoints,
        abilities=abilities,
    )


def _settle(profile: Profile, room: Room, build: Build, demand: Demand, sizer: Sizer) -> tuple[Demand, Layout]:
    """A correction may change the layout, which is then asked about in turn."""
    layout, asked = lay_out(profile, room, demand), None
    for _ in range(_SIZING_ROUNDS):
        words = [word for flag in flags.sizing_flags(profile, build, layout, demand.context) for word in flag.words]
        if words == asked or not (sizes := sizer([*words, *flags.sizing_arguments(profile)])):
            break
        demand, asked = calibrated(demand, layout, sizes), words
        layout = lay_out(profile, room, demand)
    return demand, layout


def _context(profile: Profile, model: Model) -> int:
    trained = model.shape.trained_context
    if profile.context is None:
        return padded(min(trained or DEFAULT_CONTEXT, DEFAULT_CONTEXT))
    if 0 < trained < profile.context and not has_flag(profile.all_args, *_CONTEXT_EXTENDERS):
        raise profile.error(
            "context",
            f"the model was trained on {trained:,} tokens, and the server would cut {profile.context:,} down to that.",
            f"Set it to {trained} or less.",
        )
    return padded(profile.context)


def _warnings(profile: Profile, build: Build) -> Iterator[str]:
    if profile.checkpoint_min_step and not build.spelling(*flags.STEP_FLAGS):
        yield f"`checkpoint_min_step` has no effect: {build.label} has no such flag."
    if has_flag(profile.all_args, "-v", "--verbose", "--log-verbose", "-lv", "--verbosity", "--log-verbosity"):
        yield "A higher log level writes prompts to the log; a lower one stops the count of reuse."
    if has_flag(profile.args, "--rpc"):
        yield "With --rpc the plan takes it that all the layers fit on GPUs, and leaves placing them to the server."
    for file in profile.implied.files:
        yield f"llama-server takes settings from {file} too. Snapshots follow them."
    if profile.has_unseen_weights:
        yield "The plan does not count weights that the server downloads itself. Name a local file in `args`."
