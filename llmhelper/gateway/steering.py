"""Get a slot ready for each request, so that the server reads as little of it as it can."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from llmhelper.cache.checkpoints import CHECKPOINT_LEAD
from llmhelper.cache.prompts import Prompt, opening_length
from llmhelper.cache.served import ServedCache
from llmhelper.cache.snapshots import Snapshots
from llmhelper.digests import digest_of
from llmhelper.gateway import places
from llmhelper.gateway.asking import Ask, pinned, understood
from llmhelper.gateway.catalog import Catalog
from llmhelper.gateway.costs import LEAST_GAIN, Costs
from llmhelper.gateway.entries import SHARED
from llmhelper.gateway.misses import Misses
from llmhelper.gateway.moves import Moves
from llmhelper.gateway.places import Place
from llmhelper.gateway.seating import GoneError, Job, Seating
from llmhelper.gateway.seats import Holding, Seat
from llmhelper.gateway.tails import Tails
from llmhelper.gateway.trail import Trail
from llmhelper.logs import kind_of
from llmhelper.progress import Progress, silent
from llmhelper.server.api import BrokenOffError, RefusedError
from llmhelper.server.usage import Usage
from llmhelper.telemetry.ledger import Expected, Ledger

_UNAUTHORIZED = 401

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Passage:
    """A request that is ready for the server."""

    body: bytes
    end: Callable[[bool | None], None] = lambda answered: None
    """Call it once: with True if the server began to answer, False if it refused, and None if that is not known."""
    is_running: Callable[[], bool] = lambda: False
    """Whether the log shows that the server has parsed it, and begun to work on it."""


class Steering:
    def __init__(self, cache: ServedCache, snapshots: Snapshots, ledger: Ledger, per_key: bool) -> None:
        """With `per_key`, callers with different keys share only the warm-up files' prefixes."""
        self._cache, self._api, self._ledger, self._per_key = cache, cache.api, ledger, per_key
        self.costs = Costs(cache)
        self.catalog = Catalog(cache, snapshots, self.costs)
        self.seating = Seating(cache, self.catalog, self.costs)
        self.moves = Moves(cache, self.catalog, self.costs, self.seating)
        self._tails, self._misses = Tails(cache.api), Misses(cache.api)
        self._sleeps = cache.log.sleeps
        ledger.on_unexpected = self._forget

    def admit(self, job: Job, route: str, body: bytes, key: str) -> Passage:
        """It blocks until the request may go. Whatever fails, the request goes; unless it raises GoneError."""
        job.tenant = digest_of(key)[:32] if self._per_key else SHARED
        try:
            if (ask := understood(route, body, job.json_values)) and (passage := self._steer(job, ask, body, key)):
                return passage
        except GoneError:
            self.seating.release(job)
            raise
        except Exception as error:  # the cache must never cost a client its answer
            if isinstance(error, BrokenOffError):
                job.on_broken_off()
            # A refusal's message may quote the request.
            _log.info("a request goes straight through, as its slot could not be prepared: %s", kind_of(error))
            _log.debug("The slot could not be prepared.", exc_info=error)
            for seat in job.seats:
                seat.forget()
            self.seating.release(job)
        return self._apart(job, body, key) if self._per_key else Passage(body)

    def cancel(self, job: Job) -> None:
        with self.seating.changing():
            job.is_cancelled = True

    def prepare(self, job: Job, prompt: Prompt | None, progress: Progress = silent) -> tuple[Seat, int]:
        """Take a slot for the job's tokens and fill it. Returns it, with the tokens that no one had to read now."""
        self.notice_sleep()
        for seat in self.seating.seats:
            if seat.holding.is_behind and seat.holding.leads_to(job.trail):
                self._catch_up(seat.holding)
        seat = self.seating.seat(job)
        goes_on = seat.holding.ask is not None and job.displaces is None
        if job.displaces:
            self._catch_up(seat.holding)
            self.moves.set_aside(seat)
        self.seating.wait_for_own_past(job)
        if job.is_proof:
            self.moves.clear(seat)
        at_hand, entry = self.moves.load_best(seat, job)
        goes_on |= bool(entry and entry.kind == "conversation" and at_hand >= len(entry.trail) - LEAST_GAIN)
        if prompt and not goes_on and len(job.trail) - at_hand >= LEAST_GAIN:
            job.places[:0] = self.places_in(prompt, job.trail, job.tenant, at_hand)
        self.moves.read_through_cuts(seat, job, at_hand, progress)
        return seat, at_hand

    def places_in(self, prompt: Prompt, trail: Trail, tenant: str, at_hand: int) -> list[Place]:
        """In order of use."""
        questions = places.question_starts(self._api, prompt.chat, trail)
        parting = max(self._misses.nearest(tenant, trail)[0], self.catalog.longest_common(trail, tenant))
        prefix, messages = max(questions, default=0), prompt.chat["messages"]
        is_opening = opening_length(messages) == len(messages)
        parts_in_history = not is_opening and parting > prefix + LEAST_GAIN
        shared = questions if parts_in_history else [*questions, parting]
        found = [Place(at, "prefix") for at in shared if at < len(trail) - CHECKPOINT_LEAD]
        if not self._cache.needs_checkpoints:  # any snapshot serves all that it shares
            return found
        if prefix - at_hand >= LEAST_GAIN:
            found += places.likely_partings(self._api, prompt.chat, prompt.text, trail)
            found += [] if is_opening else places.last_question(self._api, prompt.chat, trail)
        if parts_in_history and (tail := self._tails.of(prompt.chat)):
            # The history was rewritten, as when thinking is dropped. It will next be rewritten from here.
            found += [Place(len(trail) - tail, "turn"), Place(parting, "guess")]
        return found + places.grid(prefix, len(trail) if is_opening else 0)

    def foresee(self, first: Prompt, second: Prompt, shared: int) -> int:
        """What the second would reuse after the first."""
        if not self._cache.needs_checkpoints:
            return shared
        one, other = Trail.of(first.tokens), Trail.of(second.tokens)
        at_hand = self.catalog.best(one, SHARED)[1]
        cuts = places.worth_cutting(self.places_in(first, one, SHARED, at_hand), at_hand, len(one), self.costs)
        stored = (self.catalog.reach(each, other) for each in self.catalog.entries if each.is_open_to(SHARED))
        ends = [*stored, *(cut.at for cut in cuts), len(one) - CHECKPOINT_LEAD]
        return max((end for end in ends if end <= shared), default=0)

    def notice_sleep(self) -> None:
        """Sleep empties every slot."""
        with self.seating.changing():
            if self._sleeps != self._cache.log.sleeps:
                self._sleeps = self._cache.log.sleeps
                for seat in self.seating.seats:
                    seat.holding = Holding()

    def _steer(self, job: Job, ask: Ask, body: bytes, key: str) -> Passage | None:
        job.ask = ask
        self.notice_sleep()
        if seat := self.seating.seat_next_turn(job, lambda seat: self._goes_on(job, ask, seat.holding)):
            # Rendering would double the server's own work before the first token, and change nothing.
            expected = Expected(at_hand=seat.holding.prompt_tokens)
            return self._send(job, seat, body, replace(seat.holding, ask=ask, is_behind=True), expected)
        try:
            text = self._api.render(ask.chat, key)  # with the client's key, so that a stranger causes no work
        except RefusedError:
            return None
        prompt = Prompt(ask.chat, text, ())
        job.trail = trail = Trail.of(self._api.tokenize(text))
        if not CHECKPOINT_LEAD < len(trail) < self._cache.plan.context:
            return None
        tail, stored = self._tails.of(ask.chat), self.catalog.longest_common(trail, job.tenant)
        if self._per_key and not ask.can_name_slot and self._has_foreign_twin(job):
            self.seating.release(self._clear_of_others(job))
        seat, at_hand = self.prepare(job, prompt)
        reason = self._misses.reason(prompt, len(trail), self._misses.nearest(job.tenant, trail), stored, at_hand)
        self._misses.remember(job.tenant, trail, prompt, ask.size)
        if not ask.can_name_slot:
            self._clear_twins(trail)
        self.moves.finish_preparing(seat, job, tail, hides_rivals=self._per_key)
        common = seat.holding.trail.common(trail)
        checkpoints = [each for each in seat.holding.checkpoints if each <= common]
        after = Holding(job.tenant, trail, False, checkpoints, ask, prompt_tokens=len(trail), tail=tail)
        self.moves.note_checkpoint(after, len(trail))
        return self._send(job, seat, body, after, Expected(at_hand, job.tokens_read, reason))

    def _goes_on(self, job: Job, ask: Ask, holding: Holding) -> bool:
        """Whether the slot is sure to serve this turn best, as it is."""
        if holding.ask is None or holding.tenant != job.tenant or (self._per_key and not ask.can_name_slot):
            return False
        if self._cache.needs_checkpoints:
            has_checkpoint = holding.checkpoints and holding.tail and holding.tail <= CHECKPOINT_LEAD
            return bool(has_checkpoint) and ask.goes_on_from(holding.ask) and not ask.ends_tool_loop_of(holding.ask)
        return ask.goes_on_from(holding.ask)

    def _send(self, job: Job, seat: Seat, body: bytes, after: Holding, expected: Expected) -> Passage:
        self.seating.check(job)
        before, seat.holding, seat.has_checkpoints = seat.holding, after, True

        def logged(usage: Usage) -> None:
            if job.trail and usage.prompt != len(job.trail):
                _log.info("the server counts %d tokens in a request, and llmhelper %d", usage.prompt, len(job.trail))
            after.prompt_tokens = usage.prompt
            self.moves.note_checkpoint(after, usage.prompt)

        def end(answered: bool | None) -> None:
            expected.conclude(was_refused=answered is False)
            if answered is False:
                seat.holding = before
            elif answered is None and job.trail:  # it may have been cut off halfway through the prompt
                seat.holding = replace(before, tenant=job.tenant, is_exact=False, ask=None)
            seat.touch()
            self.seating.release(job)

        expected.waited_s, expected.on_logged = time.monotonic() - job.arrived_at, logged
        self._ledger.expect(seat.number, expected)
        _log.debug("A request goes to slot %d, with %d tokens at hand.", seat.number, expected.at_hand)
        body = pinned(body, seat.number) if job.ask and job.ask.can_name_slot else body
        return Passage(body, end, lambda: self._cache.log.running_since(seat.number) >= expected.sent_at)

    def _catch_up(self, holding: Holding) -> None:
        if (ask := holding.ask) and (prompt := self.moves.catch_up(holding)):
            self._misses.remember(holding.tenant, holding.trail, prompt, ask.size)

    def _forget(self, slot: int) -> None:
        """A request that was not steered has run there."""
        with self.seating.changing():
            self.seating.seats[slot].forget()

    def _clear_twins(self, trail: Trail) -> None:
        """The server would give the request such a slot, and not the one that is ready for it."""
        job = Job()
        try:
            for seat in self.seating.seat_wherever_free(job, lambda seat: seat.holding.covers(trail)):
                self.moves.set_aside(seat)
                self.moves.clear(seat)
        finally:
            self.seating.release(job)

    def _has_foreign_twin(self, job: Job) -> bool:
        foreign = (seat.holding for seat in self.seating.seats if not seat.holding.is_open_to(job.tenant))
        return any(each.leads_to(job.trail) or each.covers(job.trail) for each in foreign)

    def _clear_of_others(self, job: Job) -> Job:
        """Take every slot, and leave in them nothing of another key's."""
        for seat in self.seating.seat_everywhere(job):
            if not seat.holding.is_open_to(job.tenant):
                self.moves.set_aside(seat)
                self.moves.clear(seat)
        return job

    def _apart(self, job: Job, body: bytes, key: str) -> Passage:
        """The server picks this request's slot, so it runs alone, with nothing of another key's to find."""
        try:
            self._api.check_key(key)
            self._clear_of_others(job)
        except Exception as error:
            self.seating.release(job)
            if isinstance(error, RefusedError) and error.status == _UNAUTHORIZED:
                return Passage(body)
            raise

        def end(answered: bool | None) -> None:
            for seat in job.seats if answered is not False else ():
                seat.holding.tenant, seat.has_checkpoints = job.tenant, True
            self.seating.release(job)

        return Passage(body, end)
