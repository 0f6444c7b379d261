"""Warm prefixes behind the gateway: put each cut in the catalog, then measure a request that comes by way of it."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from llmhelper.cache.attempt import Attempt, measured_now
from llmhelper.cache.cuts import Prefix, Tokens
from llmhelper.cache.holdings import SLACK
from llmhelper.cache.prompts import Prompt
from llmhelper.cache.proof import check_conversion, proof_request, proof_tokens
from llmhelper.cache.served import ServedCache
from llmhelper.cache.snapshots import NotNowError
from llmhelper.cache.warming import Found, Warmer, Warming
from llmhelper.gateway.entries import PUBLIC, Entry
from llmhelper.gateway.places import Place, grid, likely_partings
from llmhelper.gateway.seating import Job
from llmhelper.gateway.steering import Steering
from llmhelper.gateway.trail import Trail
from llmhelper.progress import Progress
from llmhelper.server.api import RefusedError
from llmhelper.server.usage import Usage
from llmhelper.status import Method, PrefixStatus

# A damaged snapshot shows only when it is restored, and is then made again.
_TRIES = 3


class SteeredWarmer:
    def __init__(self, cache: ServedCache, steering: Steering, warmer: Warmer) -> None:
        self._cache, self._steering, self._warmer = cache, steering, warmer
        self._catalog, self._seating, self._moves = steering.catalog, steering.seating, steering.moves
        self._learnt: dict[Entry, PrefixStatus] = {}
        self._pinned: list[Entry] = []

    def warm(self, found: Found, progress: Progress) -> Warming:
        for entry in self._pinned:
            entry.kind = "prefix"
        self._pinned, attempts = [], list(map(self._warmer.attempt, found.prefixes))
        for attempt in (each for each in attempts if each.refusal is None):
            with attempt.noting_refusal():
                for _ in range(_TRIES):
                    attempt.method = self._store(attempt, progress)
                    progress("Measuring reuse")
                    attempt.measured(self._prove(attempt.prefix))
                    if not self.has_lost_some():
                        break
                    self._pinned = list(filter(self._catalog.is_there, self._pinned))
        statuses = [self._warmer.report(attempt, prefix_count=1) for attempt in attempts]
        return Warming(found, statuses + found.unusable + self.learnt(), found.warnings)

    def stock(self, progress: Progress) -> None:
        """At a start: measure the most valuable prefixes that clients have taught it, and fill the slots."""
        entries = sorted(self._catalog.entries, key=lambda each: (-each.value, -len(each.trail)))
        chosen: list[Entry] = []
        for entry in (each for each in entries if each.kind == "prefix" and each.tenant != PUBLIC):
            if len(chosen) < len(self._seating.seats) and not entry.is_passed_by(chosen + self._pinned):
                chosen.append(entry)
        for entry in chosen:
            progress("Warming the prefixes that clients use most")
            with contextlib.suppress(RefusedError):
                self._measure(entry)
        with self._job(PUBLIC) as job:
            ends = [each for each in dict.fromkeys(self._pinned) if not each.is_passed_by(self._pinned)]
            for seat, entry in zip(self._seating.seat_wherever_free(job), [*ends, *self._learnt], strict=False):
                with contextlib.suppress(NotNowError):
                    self._moves.restore(seat, entry)
                seat.touch()

    def learnt(self) -> list[PrefixStatus]:
        return [status for entry, status in self._learnt.items() if self._catalog.is_there(entry)]

    def has_lost_some(self) -> bool:
        return not all(map(self._catalog.is_there, self._pinned))

    def _store(self, attempt: Attempt, progress: Progress) -> Method:
        def warming(activity: str, fraction: float | None = None) -> None:
            progress(f"Warming {prefix.name}", fraction)

        prefix, whole = attempt.prefix, Trail.of(attempt.prefix.tokens)
        for cut in prefix.cuts if self._cache.needs_checkpoints else prefix.cuts[-1:]:
            trail = whole.first(cut)
            entry = self._catalog.exactly(trail, PUBLIC)
            if not (entry and self._catalog.is_there(entry)):
                # A job reads up to its last token, so it gets one more.
                with self._job(PUBLIC, Trail.of((*trail.tokens, -1))) as job:
                    job.places = [Place(cut, "warm"), *self._guesses(prefix, whole)]
                    self._steering.prepare(job, None, warming)
                    if not (entry := self._catalog.exactly(trail, PUBLIC)):  # all of it was at hand
                        self._moves.read(job.seats[0], job, trail)
                        entry = self._catalog.save(job.seats[0].number, trail, PUBLIC, "warm")
                    attempt.tokens_read += job.tokens_read
            if entry:
                entry.kind = "warm"
                self._pinned.append(entry)
        return "replayed" if not entry else "read" if attempt.tokens_read else "restored"

    def _guesses(self, prefix: Prefix, trail: Trail) -> list[Place]:
        """A prefix is read only once, so it is now that it must be cut for the chats that no file foresees."""
        if not self._cache.needs_checkpoints:
            return []
        api, body = self._cache.api, prefix.sources[0].body
        chat = body.dialect.to_chat(body.request)
        return [*likely_partings(api, chat, api.render(chat), trail), *grid(len(trail), 0)]

    def _prove(self, prefix: Prefix) -> Usage:
        api, source = self._cache.api, prefix.sources[0]
        dialect = source.body.dialect
        check_conversion(api, source)
        if request := proof_request(prefix):
            if request.get("cache_prompt") is False:
                return Usage(0, len(prefix.tokens))
            return self._ask(Prompt.of(api, dialect.to_chat(request)).tokens, PUBLIC)
        return self._ask(proof_tokens(api, prefix.tokens), PUBLIC)

    def _ask(self, tokens: Tokens, tenant: str) -> Usage:
        """From a slot that is emptied first, so that it is the snapshot that is measured."""
        with self._job(tenant, Trail.of(tokens)) as job:
            job.is_proof = True
            seat, _ = self._steering.prepare(job, None)
            self._moves.read(seat, job, job.trail)
            read = min(len(tokens), job.tokens_read)
            return Usage(len(tokens) - read, read)

    def _measure(self, entry: Entry) -> None:
        length = len(entry.trail)
        usage = self._ask(proof_tokens(self._cache.api, entry.trail.tokens), entry.tenant)
        if usage.reused >= length - SLACK:
            status = PrefixStatus(f"learnt {len(self._learnt) + 1}", [], "any", measured_now(), True, length, [length])
            self._learnt[entry] = replace(
                status,
                method="restored",
                warmup_read_tokens=usage.read,
                reused_tokens=usage.reused,
                prompt_tokens=usage.prompt,
                reuse=usage.reused / usage.prompt,
            )

    @contextlib.contextmanager
    def _job(self, tenant: str, trail: Trail | None = None) -> Iterator[Job]:
        job = Job(tenant, trail=trail or Trail())
        try:
            yield job
        finally:
            self._seating.release(job)
