"""Whether the gateway can manage the slots itself. Where it cannot, it passes requests on and the server caches."""

from llmhelper.builds.build import Build
from llmhelper.plan.demand import Demand
from llmhelper.profile.arguments import has_flag, value_of
from llmhelper.profile.schema import Profile


def obstacle(profile: Profile, build: Build, demand: Demand, has_store: bool) -> str | None:
    footprint, companions, arguments = demand.footprint, demand.companions, profile.all_args
    window = footprint.shape.window
    obstacles = {
        "the snapshot store is turned off": not has_store,
        "the server downloads weights that llmhelper cannot see": profile.has_unseen_weights,
        "a projector is loaded, and a slot may hold images": companions.projector_bytes,
        "a slot file does not record an adapter's scale": companions.adapter_bytes,
        "a slot file does not hold the draft model's state": companions.draft,
        "with --swa-full a restored slot can change answers": footprint.swa_full,
        "this model has both a window and a state": window and footprint.shape.state_bytes,
        "this build's files for a sliding window are not known to restore": (
            window and not build.abilities.restores_windows
        ),
        "with unified KV the server empties slots itself": has_flag(profile.args, "-kvu", "--kv-unified"),
        "--cache-reuse only approximates a prompt's state": value_of(arguments, "--cache-reuse") not in (None, "0"),
        "--no-cache-prompt forbids reuse": has_flag(arguments, "--no-cache-prompt"),
    }
    found = next((reason for reason, applies in obstacles.items() if applies), None)
    if found and profile.cache_sharing == "per_key":
        raise profile.error("cache_sharing", f"keys cannot be kept apart here: {found}.", "Run a server for each key.")
    return found
