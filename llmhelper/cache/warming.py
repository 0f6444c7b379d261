"""Warm a server's prefixes, and report only what the server then shows to be true."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from llmhelper.builds.build import FIXED_CHECKPOINT_GAP
from llmhelper.cache.bodies import Body
from llmhelper.cache.cuts import Prefix, Rendered, Tokens, find_prefixes, render
from llmhelper.cache.placing import Placer
from llmhelper.cache.proof import is_hit, prove
from llmhelper.cache.setup import CacheSetup
from llmhelper.cache.slot import Slot, Slots, SlotTakenError
from llmhelper.cache.snapshots import Snapshots
from llmhelper.digests import digest_of
from llmhelper.progress import Progress
from llmhelper.server.api import RefusedError, ServerApi
from llmhelper.server.usage import Usage
from llmhelper.status import Method, PrefixStatus

# A proof, and the tokens that plant the last checkpoint, must fit after the prefix.
_ROOM_TO_ASK = 32
# Of two cuts this close, the deeper saves too little to be worth a snapshot or a checkpoint.
_LEAST_GAP = 16


@dataclass(frozen=True)
class Warming:
    prefixes: list[PrefixStatus]
    warnings: list[str]


@dataclass
class _Attempt:
    prefix: Prefix
    method: Method | None = None
    tokens_read: int = 0
    proof: Usage = field(default_factory=lambda: Usage(0, 0))
    refusal: str | None = None
    crowded: bool = False
    missed_in: Slot | None = None

    @property
    def hit(self) -> bool:
        return self.refusal is None and is_hit(self.prefix, self.proof)


class Warmer:
    def __init__(self, api: ServerApi, setup: CacheSetup, client_requests: Callable[[], int]) -> None:
        """`client_requests` tells how many requests the server has answered for others."""
        self._api, self._setup, self._plan = api, setup, setup.plan
        self._needs_checkpoints = setup.plan.footprint.shape.kind != "attention"
        self._slots, self._client_requests = Slots(api, setup.plan, client_requests), client_requests
        self._proven_cuts: dict[Tokens, tuple[int, ...]] = {}
        self._proven_at_requests = 0

    def warm(self, bodies: Sequence[Body], progress: Progress) -> Warming:
        if not bodies:
            return Warming([], [])
        progress("Finding the prefixes")
        rendered, unusable = self._render(bodies)
        prefixes, warnings = self._worth_warming(find_prefixes(rendered, self._gap()))
        attempts = [_Attempt(prefix, refusal=self._too_long(prefix)) for prefix in prefixes]
        snapshots = self._snapshots(warnings)
        placer = Placer(self._slots, self._plan, snapshots, progress)
        self._place_all(placer, _live(attempts), progress)
        if missed := self._prove(_live(attempts), progress):
            for attempt in missed:
                self._place(placer, attempt, progress, from_scratch=True)
            # A miss overwrites a slot, maybe one that was just proven, so go on until none misses.
            standing = _live(attempts)
            while self._prove(standing, progress):
                standing = [attempt for attempt in standing if attempt.hit]
        self._proven_cuts = {each.prefix.tokens: each.prefix.cuts for each in attempts if each.hit}
        statuses = [self._report(attempt, len(attempts)) for attempt in attempts]
        return Warming(statuses + unusable, warnings + sorted(snapshots.problems if snapshots else ()))

    def _render(self, bodies: Sequence[Body]) -> tuple[list[Rendered], list[PrefixStatus]]:
        rendered, unusable = [], []
        for body in bodies:
            try:
                rendered.append(render(self._api, body, self._setup.markers))
            except RefusedError as refusal:
                unusable.append(_not_warm(body, f"The server cannot render this body: {refusal.message}"))
        return rendered, unusable

    def _gap(self) -> int:
        """A wider gap than the builds' own is the operator's choice, and shows as a miss."""
        gap = self._plan.checkpoint_gap if self._needs_checkpoints else 0
        return min(max(gap, _LEAST_GAP), FIXED_CHECKPOINT_GAP)

    def _worth_warming(self, prefixes: list[Prefix]) -> tuple[list[Prefix], list[str]]:
        least = self._gap() if self._needs_checkpoints else 0
        return [prefix for prefix in prefixes if len(prefix.tokens) > least], [
            f"{prefix.name} has only {len(prefix.tokens)} tokens before its question, too few to warm."
            for prefix in prefixes
            if len(prefix.tokens) <= least
        ]

    def _too_long(self, prefix: Prefix) -> str | None:
        if len(prefix.tokens) + _ROOM_TO_ASK <= self._plan.context:
            return None
        return f"It takes {len(prefix.tokens):,} tokens, and `context` is {self._plan.context:,}. Raise `context`."

    def _snapshots(self, warnings: list[str]) -> Snapshots | None:
        setup, footprint = self._setup, self._plan.footprint
        with contextlib.suppress(OSError):
            setup.store.trim()
        # Since b10012 a sliding window's file restores but is not reused, and under --swa-full it
        # is reused and changes answers.
        if footprint.shape.window or footprint.swa_full or not setup.store.limit or setup.identity is None:
            return None
        if not setup.identity.still_holds():
            warnings.append("The model or the build has changed on disk: snapshots are off until a restart.")
            return None
        properties = self._api.get("/props")
        if any(properties.get("modalities", {}).values()):
            warnings.append("With a projector loaded the server refuses snapshots, so each start reads the prefixes.")
            return None
        # Any client may rescale an adapter while the server runs.
        identity = digest_of([setup.identity.digest, properties.get("build_info"), self._api.get("/lora-adapters")])
        return Snapshots(self._api, setup.store, setup.exchange, identity)

    def _place_all(self, placer: Placer, attempts: list[_Attempt], progress: Progress) -> None:
        # Copies made for other cuts lack a checkpoint, and a newcomer who landed on one would miss.
        recut = any(self._proven_cuts.get(each.prefix.tokens) not in (None, each.prefix.cuts) for each in attempts)
        # After a client, a proof alone could miss and read everything, where a restore is cheap.
        requests = self._client_requests()
        disturbed, self._proven_at_requests = requests != self._proven_at_requests, requests
        for attempt in attempts:
            if attempt.prefix.tokens in self._proven_cuts and not (recut or disturbed):
                attempt.method = "kept"
            else:
                self._place(placer, attempt, progress, from_scratch=False)
        with contextlib.suppress(RefusedError):  # the proofs will say what the server objects to
            placer.fill_spare_slots([each.prefix for each in _live(attempts) if not each.crowded], replace_copies=recut)

    def _place(self, placer: Placer, attempt: _Attempt, progress: Progress, *, from_scratch: bool) -> None:
        progress(f"Warming {attempt.prefix.name}")
        with _noting_refusal(attempt):
            try:
                placement = placer.place(attempt.prefix, from_scratch=from_scratch, missed_in=attempt.missed_in)
            except SlotTakenError:
                attempt.crowded = True
            else:
                attempt.method = placement.method
                attempt.tokens_read += placement.tokens_read

    def _prove(self, attempts: list[_Attempt], progress: Progress) -> list[_Attempt]:
        """Returns those that missed."""
        progress("Measuring reuse")
        for attempt in _live(attempts):
            with _noting_refusal(attempt):
                attempt.proof = prove(self._api, attempt.prefix, leaves_checkpoints=self._needs_checkpoints)
                attempt.tokens_read += attempt.proof.read
                attempt.missed_in = None if attempt.hit else self._slots.last_used()
        return [attempt for attempt in _live(attempts) if not attempt.hit]

    def _report(self, attempt: _Attempt, prefix_count: int) -> PrefixStatus:
        prefix, proof = attempt.prefix, attempt.proof
        return PrefixStatus(
            name=prefix.name,
            files=list(dict.fromkeys(source.body.file for source in prefix.sources)),
            dialect=prefix.sources[0].body.dialect_name,
            measured_at=_now(),
            warm=attempt.hit,
            tokens=len(prefix.tokens),
            cuts=list(prefix.cuts),
            method=attempt.method,
            warmup_read_tokens=attempt.tokens_read,
            reused_tokens=proof.reused,
            prompt_tokens=proof.prompt,
            reuse=proof.reused / proof.prompt if proof.prompt else 0.0,
            reason=None if attempt.hit else attempt.refusal or self._likely_cause(attempt, prefix_count),
        )

    def _likely_cause(self, attempt: _Attempt, prefix_count: int) -> str:
        plan, body = self._plan, attempt.prefix.sources[0].body
        causes = {
            "The body sets `cache_prompt: false`, which forbids reuse.": body.request.get("cache_prompt") is False,
            "`--no-cache-prompt` in `args` forbids reuse.": "--no-cache-prompt" in plan.command,
            "Clients took the slots being warmed. Run `llmhelper warmup run` when it is quieter.": attempt.crowded,
            "This model needs a checkpoint on each cut. Remove `checkpoints` and `checkpoint_min_step`.": (
                self._needs_checkpoints
                and (plan.checkpoint_gap > self._gap() or plan.checkpoints < 3 * len(attempt.prefix.cuts))
            ),
            f"{prefix_count} prefixes compete for {plan.slots} slot(s), and the host cache did not bring this one "
            "back. Raise `slots` or `cache_ram`, or warm fewer.": prefix_count > plan.slots,
        }
        return next(
            (cause for cause, applies in causes.items() if applies),
            "Even after a replay the server reused less. Its template may put a changing text, such as the time, "
            "in the prefix, or a client may have taken the slot.",
        )


def failed_warming(bodies: Sequence[Body], reason: str) -> Warming:
    """The report of a warm-up that broke off."""
    return Warming([_not_warm(body, reason) for body in bodies], [])


def _not_warm(body: Body, reason: str) -> PrefixStatus:
    return PrefixStatus(body.name, [body.file], body.dialect_name, _now(), reason=reason)


def _live(attempts: list[_Attempt]) -> list[_Attempt]:
    return [attempt for attempt in attempts if attempt.refusal is None]


@contextlib.contextmanager
def _noting_refusal(attempt: _Attempt) -> Iterator[None]:
    try:
        yield
    except RefusedError as refusal:
        attempt.refusal = f"The server refused: {refusal.message}"


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
