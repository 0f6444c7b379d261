"""The steps that bring a slot from what it holds to what a request needs. Each keeps the belief up to date."""

import contextlib
import time

from llmhelper.cache.checkpoints import CHECKPOINT_LEAD
from llmhelper.cache.prompts import Prompt
from llmhelper.cache.served import ServedCache
from llmhelper.cache.slot import stray_tokens
from llmhelper.cache.snapshots import NotNowError
from llmhelper.gateway.catalog import Catalog
from llmhelper.gateway.costs import LEAST_GAIN, Costs
from llmhelper.gateway.entries import Entry
from llmhelper.gateway.places import guessing_time, worth_cutting
from llmhelper.gateway.seating import Job, Seating
from llmhelper.gateway.seats import Holding, Seat
from llmhelper.gateway.trail import Trail
from llmhelper.progress import Progress, silent
from llmhelper.server.api import RefusedError

# Restoring takes a few requests, so a snapshot that spares fewer tokens than this is left alone.
_LEAST_RESTORED = 8
_SHORTEST_STRIDE = 256


class Moves:
    def __init__(self, cache: ServedCache, catalog: Catalog, costs: Costs, seating: Seating) -> None:
        self._cache, self._api, self._plan = cache, cache.api, cache.plan
        self._catalog, self._costs, self._seating = catalog, costs, seating
        self._freely = not cache.needs_checkpoints
        self._may_abort = cache.plan.restore_keeps_checkpoints and bool(cache.plan.footprint.shape.state_bytes)

    def catch_up(self, holding: Holding) -> Prompt | None:
        """Render the turn that a slot holds, if that was put off."""
        if not (holding.is_behind and (ask := holding.ask)):
            return None
        with contextlib.suppress(RefusedError):
            prompt = Prompt.of(self._api, ask.chat)
            with self._seating.changing():
                if holding.ask is ask:
                    holding.trail, holding.is_behind = Trail.of(prompt.tokens), False
                    self.note_checkpoint(holding, len(holding.trail))
            return prompt
        return None

    def note_checkpoint(self, holding: Holding, length: int) -> None:
        """After a prompt of this length. Each leaves up to four, so only the newest are counted on."""
        newest, trusted = length - CHECKPOINT_LEAD, -(-self._plan.checkpoints // 4)
        holding.checkpoints = [*(each for each in holding.checkpoints if each < newest), newest][::-1][:trusted][::-1]

    def set_aside(self, seat: Seat, *, at_any_cost: bool = False) -> Entry | None:
        """Save the conversation in a slot, unless little would be lost. Returns the snapshot that best serves it."""
        holding = seat.holding
        self.catch_up(holding)
        # A state that cannot be cut back must be saved where the next turn will still begin with it.
        can_be_saved = self._freely or (holding.tail and holding.checkpoints)
        if holding.ask is None or holding.is_behind or not can_be_saved:
            return None
        kept = holding.trail if self._freely else holding.trail.first(len(holding.trail) - (holding.tail or 0))
        length = max(len(kept), self._cache.log.tokens_held.get(seat.number, 0)) if self._freely else len(kept)
        entry, stored = self._catalog.best(holding.trail, holding.tenant)
        gain = length - stored if stored < len(kept) - 1 else 0
        is_wanted = gain > 0 if at_any_cost else self._costs.is_worth_saving(length, gain)
        if not (is_wanted and self._catalog.can_keep("conversation", length)):
            return entry
        if not self._freely:
            self.read(seat, Job(holding.tenant), kept)
        return self._catalog.save(seat.number, kept, holding.tenant, "conversation", is_exact=not self._freely)

    def clear(self, seat: Seat) -> None:
        self._api.erase_slot(seat.number)
        seat.holding = Holding()

    def load_best(self, seat: Seat, job: Job) -> tuple[int, Entry | None]:
        """Restore a snapshot if that beats the slot. Returns the tokens now at hand, and the snapshot, if any."""
        if not seat.holding.is_open_to(job.tenant):
            self.clear(seat)
        while True:
            at_hand = seat.holding.reach(job.trail, self._freely)
            entry, reach = self._catalog.best(job.trail, job.tenant)
            if entry is None:
                return at_hand, None
            if reach >= at_hand and not job.is_proof:
                self._catalog.note_use(entry)
            is_better = reach - at_hand >= _LEAST_RESTORED and self._catalog.seconds_spared(entry, reach - at_hand) > 0
            if not (is_better or job.is_proof):
                return at_hand, None
            try:
                if self.restore(seat, entry):
                    return reach, entry
            except NotNowError:
                return seat.holding.reach(job.trail, self._freely), None

    def restore(self, seat: Seat, entry: Entry) -> bool:
        """False only if the snapshot has proved useless. Raises NotNowError."""
        is_risky = self._plan.restore_keeps_checkpoints and not self._freely
        if is_risky and seat.has_checkpoints:
            # The last prompt's checkpoints would pass for this one's, and change answers. A stray token drops them.
            self._api.prefill(stray_tokens(), seat.number, reuse=False)
            seat.holding = Holding(is_exact=False)
        before = seat.holding
        seat.forget()
        try:
            restored = self._catalog.restore(seat.number, entry)
        except NotNowError:
            seat.holding = before
            raise
        state = self._api.slots()[seat.number] if is_risky else None
        if state and (state.busy or (state.used and not state.last_used_by_us)):
            self.clear(seat)  # a request that went straight through has been here meanwhile
            return self.restore(seat, entry) if restored else False
        if restored:
            seat.holding = Holding(entry.tenant, entry.trail, is_exact=restored == len(entry.trail))
            seat.has_checkpoints = False
        else:
            self.clear(seat)
        return bool(restored)

    def read(self, seat: Seat, job: Job, trail: Trail, progress: Progress = silent) -> None:
        """Leave the slot holding exactly these tokens."""
        holding = seat.holding
        if holding.is_exact and holding.trail == trail:
            return
        common = holding.trail.common(trail)
        if common == len(trail) and self._may_abort:
            self._leave_last_token(seat, job, trail)
            holding, common = seat.holding, common - 1
        seat.forget()  # in case it fails halfway
        usage = self._api.prefill(trail.tokens, seat.number, lambda fraction: progress("", fraction))[1]
        job.tokens_read += usage.read
        checkpoints = [each for each in holding.checkpoints if each <= min(common, usage.reused + 1)]
        seat.holding = Holding(job.tenant, trail, checkpoints=checkpoints)
        if usage.read >= CHECKPOINT_LEAD:
            self.note_checkpoint(seat.holding, len(trail))

    def _leave_last_token(self, seat: Seat, job: Job, trail: Trail) -> None:
        """b9222 aborts on a hybrid if a prompt ends just where its slot, or one of the slot's checkpoints, does."""
        *head, last = trail.tokens
        self.read(seat, job, Trail.of([*head, next(each for each in stray_tokens(2) if each != last)]))

    def read_through_cuts(self, seat: Seat, job: Job, start: int, progress: Progress = silent) -> None:
        """The cuts are chosen anew after each, as speeds become known and other requests ask for theirs."""
        guessed_s, last_cut = 0.0, start
        job.position = start
        while True:
            with self._seating.changing():
                self._seating.check(job)
                job.saved = last_cut
                ahead = [each for each in job.places if each.at >= job.position and each.at > last_cut]
                ahead = [each for each in ahead if self._catalog.can_keep(each.kind, each.at)]
                spare_s = guessing_time(last_cut - start, self._costs) - guessed_s
                if not (cuts := worth_cutting(ahead, last_cut, len(job.trail), self._costs, spare_s)):
                    job.is_reading = False
                    return
                job.position = self._next_stop(job.position, cuts[0].at)
            self.read(seat, job, job.trail.first(job.position), progress)
            if job.position == cuts[0].at:
                began, last_cut = time.perf_counter(), job.position
                self._catalog.save(seat.number, seat.holding.trail, job.tenant, cuts[0].kind)
                guessed_s += time.perf_counter() - began if cuts[0].kind == "guess" else 0

    def _next_stop(self, position: int, cut: int) -> int:
        """Halfway, since a chat that comes a moment later can only ask for a cut that has not been passed."""
        return cut if self._freely or cut - position < 2 * _SHORTEST_STRIDE else (position + cut) // 2

    def finish_preparing(self, seat: Seat, job: Job, tail: int | None, hides_rivals: bool) -> None:
        """Whatever else must be read before the server gets the request itself. No token of it is read twice."""
        length, holding = len(job.trail), seat.holding
        common, wanted = holding.trail.common(job.trail), 0
        if common == length:
            if self._may_abort:
                self._leave_last_token(seat, job, job.trail)
            return
        if job.ask and not job.ask.can_name_slot:
            # The server gives such a request the idle slot that is most like it, so this one must be.
            to_beat = max(self._seating.rival_common(job), int(self._plan.slot_similarity * length))
            wanted = length - 1 if hides_rivals else min(to_beat + 1, length - 1)
        if not self._freely and tail and tail > CHECKPOINT_LEAD and common < length - tail - LEAST_GAIN:
            wanted = max(wanted, length - tail)  # the server takes a checkpoint where it resumes
        if wanted > common:
            self.read(seat, job, job.trail.first(wanted))
