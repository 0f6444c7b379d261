"""Warm a server's prefixes, and report only what the server then shows to be true."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from llmhelper.builds.build import FIXED_CHECKPOINT_GAP
from llmhelper.cache.attempt import Attempt, not_warm
from llmhelper.cache.bodies import Body
from llmhelper.cache.cuts import Prefix, Tokens, find_prefixes, render
from llmhelper.cache.placing import Placer
from llmhelper.cache.proof import prove
from llmhelper.cache.served import ServedCache
from llmhelper.progress import Progress
from llmhelper.server.api import RefusedError, ServerApi
from llmhelper.status import PrefixStatus

# A proof, and the tokens that plant the last checkpoint, must fit after the prefix.
_ROOM_TO_ASK = 32
# Of two cuts this close, the deeper saves too little to be worth a snapshot or a checkpoint.
LEAST_GAP = 16


@dataclass(frozen=True)
class Found:
    """The prefixes of some bodies, as the server renders them now."""

    bodies: Sequence[Body] = ()
    prefixes: list[Prefix] = field(default_factory=list)
    unusable: list[PrefixStatus] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Warming:
    found: Found
    statuses: list[PrefixStatus]
    """One for each of the prefixes found, then the rest."""
    warnings: list[str]

    @property
    def warm_prefixes(self) -> list[Prefix]:
        return [prefix for prefix, status in zip(self.found.prefixes, self.statuses, strict=False) if status.warm]


def failed_warming(bodies: Sequence[Body], reason: str) -> Warming:
    """The report of a warm-up that broke off."""
    return Warming(Found(bodies), [not_warm(body, reason) for body in bodies], [])


def prefixes_of(api: ServerApi, bodies: Sequence[Body], markers: Sequence[str], gap: int, least: int) -> Found:
    """Those of more than `least` tokens."""
    rendered, unusable = [], []
    for body in bodies:
        try:
            rendered.append(render(api, body, markers))
        except RefusedError as refusal:
            unusable.append(not_warm(body, f"The server cannot render this body: {refusal.message}"))
    prefixes = find_prefixes(rendered, gap)
    too_short = [
        f"{prefix.name} has only {len(prefix.tokens)} tokens before its question, too few to warm."
        for prefix in prefixes
        if len(prefix.tokens) <= least
    ]
    return Found(bodies, [prefix for prefix in prefixes if len(prefix.tokens) > least], unusable, too_short)


class Warmer:
    def __init__(self, cache: ServedCache) -> None:
        self._cache, self._plan = cache, cache.plan
        self._proven_cuts: dict[Tokens, tuple[int, ...]] = {}
        self._proven_at = 0, 0
        # A wider gap than the builds' own is the operator's choice, and shows as a miss.
        gap = cache.plan.checkpoint_gap if cache.needs_checkpoints else 0
        self._gap = min(max(gap, LEAST_GAP), FIXED_CHECKPOINT_GAP)

    def find(self, bodies: Sequence[Body]) -> Found:
        least = self._gap if self._cache.needs_checkpoints else 0
        return prefixes_of(self._cache.api, bodies, self._cache.setup.markers, self._gap, least)

    def warm(self, found: Found, progress: Progress) -> Warming:
        attempts, warnings = list(map(self.attempt, found.prefixes)), list(found.warnings)
        snapshots = self._cache.snapshots_if_any(warnings) if attempts else None
        placer = Placer(self._cache, snapshots, progress)
        if attempts:
            self._place_all(placer, _live(attempts))
        if missed := self._prove(_live(attempts), progress):
            for attempt in missed:
                # A slot where a proof missed is like the prefix but lacks its checkpoint. It would draw every
                # such chat away from a better one, so it is the slot to fill.
                decoy = attempt.slot if attempt.slot and not placer.has_filled(attempt.slot) else None
                attempt.place(placer, from_scratch=True, into=decoy)
            # A miss overwrites a slot, maybe one that was just proven, so go on until none misses.
            standing = _live(attempts)
            while self._prove(standing, progress):
                standing = [attempt for attempt in standing if attempt.hit]
        self._proven_cuts = {each.prefix.tokens: each.prefix.cuts for each in attempts if each.hit}
        statuses = [self.report(attempt, len(attempts)) for attempt in attempts]
        return Warming(found, statuses + found.unusable, warnings + sorted(snapshots.problems if snapshots else ()))

    def attempt(self, prefix: Prefix) -> Attempt:
        length, context = len(prefix.tokens), self._plan.context
        too_long = f"It takes {length:,} tokens, and `context` is {context:,}. Raise `context`."
        return Attempt(prefix, refusal=too_long if length + _ROOM_TO_ASK > context else None)

    def report(self, attempt: Attempt, prefix_count: int) -> PrefixStatus:
        return attempt.report(self._plan, self._gap, prefix_count)

    def _place_all(self, placer: Placer, attempts: list[Attempt]) -> None:
        # Copies made for other cuts lack a checkpoint, and a newcomer who landed on one would miss.
        recut = any(self._proven_cuts.get(each.prefix.tokens) not in (None, each.prefix.cuts) for each in attempts)
        # After a client or a sleep, a proof alone could miss and read everything, where a restore is cheap.
        now = self._cache.client_requests(), self._cache.log.sleeps
        disturbed, self._proven_at, is_first = now != self._proven_at, now, not self._proven_cuts
        for attempt in attempts:
            if attempt.prefix.tokens in self._proven_cuts and not (recut or disturbed):
                attempt.method = "kept"
            else:
                attempt.place(placer)
        with contextlib.suppress(RefusedError):  # the proofs will say what the server objects to
            placed = [each.prefix for each in _live(attempts) if not each.crowded]
            placer.fill_spare_slots(placed, replace_copies=recut or is_first)

    def _prove(self, attempts: list[Attempt], progress: Progress) -> list[Attempt]:
        """Returns those that missed."""
        cache = self._cache
        for attempt in _live(attempts):
            progress("Measuring reuse")
            with attempt.noting_refusal():
                attempt.measured(prove(cache.api, attempt.prefix, leaves_checkpoints=cache.needs_checkpoints))
                attempt.slot = cache.slots.last_used()
                if attempt.hit and attempt.slot:
                    cache.note(attempt.slot.number, attempt.prefix.tokens)
        return [attempt for attempt in _live(attempts) if not attempt.hit]


def _live(attempts: list[Attempt]) -> list[Attempt]:
    return [attempt for attempt in attempts if attempt.refusal is None]
