"""Which request gets which slot, and when. It makes no request of the server."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from llmhelper.cache.checkpoints import CHECKPOINT_LEAD
from llmhelper.cache.served import ServedCache
from llmhelper.gateway.asking import Ask
from llmhelper.gateway.catalog import Catalog
from llmhelper.gateway.costs import Costs
from llmhelper.gateway.places import Place
from llmhelper.gateway.seats import Holding, Seat
from llmhelper.gateway.trail import Trail

# A client can send its next turn before the gateway has seen its last answer end.
_GRACE_S = 0.5
_LOG_LAG_S = 0.02


class GoneError(Exception):
    """The client has hung up, or the server has ended."""


@dataclass(eq=False)
class Job:
    """One request, from its arrival to the end of its answer."""

    tenant: str = ""
    ask: Ask | None = None
    trail: Trail = field(default_factory=Trail)
    """Empty for a turn that is passed on without being rendered."""
    arrived_at: float = field(default_factory=time.monotonic)
    seats: list[Seat] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)
    """Where it means to cut. Requests that wait for it add theirs."""
    position: int = 0
    """How far the step that it is taking will have read."""
    saved: int = 0
    is_reading: bool = False
    is_cancelled: bool = False
    has_followed: set["Job"] = field(default_factory=set, repr=False)
    tokens_read: int = 0
    displaces: Holding | None = None
    """The conversation in its slot, until that has been saved."""
    is_proof: bool = False
    json_values: int = 0
    on_broken_off: Callable[[], None] = lambda: None
    """Called if the server breaks off while it works for this request."""


class Seating:
    def __init__(self, cache: ServedCache, catalog: Catalog, costs: Costs) -> None:
        self._catalog, self._costs, self._log, self._freely = catalog, costs, cache.log, not cache.needs_checkpoints
        self.seats = [Seat(number) for number in range(cache.plan.slots)]
        self._changed = threading.Condition()
        self._seated: list[Job] = []
        self._queue: list[Job] = []
        self._is_closed = False

    @property
    def preparing(self) -> int:
        return sum(job.is_reading for job in list(self._seated))

    @property
    def is_idle(self) -> bool:
        return not (self._seated or self._queue)

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self._changed:
            yield
            self._changed.notify_all()

    def close(self) -> None:
        with self.changing():
            self._is_closed = True

    def check(self, job: Job) -> None:
        if job.is_cancelled or self._is_closed:
            raise GoneError

    def seat_next_turn(self, job: Job, is_its_chat: Callable[[Seat], bool]) -> Seat | None:
        """The slot that holds this chat's last turn, unless others have been waiting for one."""
        with self._changed:
            while seats := [seat for seat in self.seats if is_its_chat(seat) and not self._has_intruder(seat)]:
                self.check(job)
                free = [seat for seat in seats if not seat.is_taken]
                if free and len(self._queue) < len(self._free()):
                    return self._take(job, [max(free, key=lambda seat: seat.used_at)])[0]
                if free or not self._changed.wait(job.arrived_at + _GRACE_S - time.monotonic()):
                    break
        return None

    def seat(self, job: Job) -> Seat:
        """First come, first served; but a request waits for one that is reading a prefix that they share."""
        with self._changed:
            while True:
                while leader := self._leader(job):
                    self._follow(job, leader)
                self._wait_in_line(job, lambda ahead: len(self._free()) > ahead)
                if not self._leader(job):
                    (seat,) = self._take(job, [self._choose(job)])
                    is_displacing = seat.holding.ask and (job.is_proof or not self._is_own(seat, job))
                    job.is_reading, job.displaces = True, seat.holding if is_displacing else None
                    return seat

    def wait_for_own_past(self, job: Job) -> None:
        """Call it once the job has saved what it displaces. Another may be saving this very chat's last turn."""
        with self._changed:
            job.displaces = None
            self._changed.notify_all()
            while any(other.displaces and other.displaces.leads_to(job.trail) for other in self._seated):
                self.check(job)
                self._changed.wait()

    def seat_everywhere(self, job: Job) -> list[Seat]:
        with self._changed:
            self._wait_in_line(job, lambda ahead: not ahead and not self._seated, takes_all=True)
            return self._take(job, self.seats)

    def seat_wherever_free(self, job: Job, is_wanted: Callable[[Seat], bool] = lambda seat: True) -> list[Seat]:
        with self._changed:
            return self._take(job, list(filter(is_wanted, self._free())))

    def release(self, job: Job) -> None:
        with self.changing():
            for seat in job.seats:
                seat.is_taken, seat.released_at = False, time.monotonic()
            job.seats, job.is_reading, job.displaces = [], False, None
            job.has_followed.clear()
            if job in self._seated:
                self._seated.remove(job)

    def rival_common(self, job: Job) -> int:
        """The most that any other slot holds of this prompt, or is about to."""
        with self._changed:
            coming = [other.trail for other in self._seated if other is not job]
            held = [seat.holding.trail for seat in self.seats if seat not in job.seats]
        return max((trail.common(job.trail) for trail in coming + held), default=0)

    def _free(self) -> list[Seat]:
        return [seat for seat in self.seats if not seat.is_taken]

    def _has_intruder(self, seat: Seat) -> bool:
        """A request that went straight through is running there."""
        return not seat.is_taken and self._log.running_since(seat.number) > seat.released_at + _LOG_LAG_S

    def _take(self, job: Job, seats: list[Seat]) -> list[Seat]:
        for seat in seats:
            seat.is_taken = True
        job.seats = list(seats)
        self._seated.append(job)
        return seats

    def _wait_in_line(self, job: Job, may_go: Callable[[int], bool], takes_all: bool = False) -> None:
        # One that needs every slot stands in line once for each, so that nobody passes it.
        self._queue += [job] * (len(self.seats) if takes_all else 1)
        try:
            self.check(job)
            while not may_go(self._queue.index(job)):
                self._changed.wait()
                self.check(job)
        finally:
            self._queue = [each for each in self._queue if each is not job]
            self._changed.notify_all()

    def _reach(self, seat: Seat, job: Job) -> int:
        return seat.holding.reach(job.trail, self._freely) if seat.holding.is_open_to(job.tenant) else 0

    def _is_own(self, seat: Seat, job: Job) -> bool:
        return seat.holding.is_open_to(job.tenant) and seat.holding.leads_to(job.trail)

    def _choose(self, job: Job) -> Seat:
        free = [seat for seat in self._free() if not self._has_intruder(seat)] or self._free()
        stored = self._catalog.best(job.trail, job.tenant)[1]
        own = [seat for seat in free if self._is_own(seat, job)]
        if own:
            return max(own, key=lambda seat: self._reach(seat, job))
        # A slot that holds nobody's conversation, and failing that the conversation that has been silent longest.
        spare = [seat for seat in free if seat.holding.ask is None]
        chosen = min(
            spare or free,
            key=lambda seat: (
                -self._reach(seat, job) if spare and self._reach(seat, job) >= stored else 0,
                seat.used_at,
            ),
        )
        richest = max(free, key=lambda seat: self._reach(seat, job))
        gain = self._reach(richest, job) - max(stored, self._reach(chosen, job))
        return richest if self._costs.is_worth_saving(len(richest.holding.trail), gain) else chosen

    def _leader(self, job: Job) -> Job | None:
        """One that is reading, and has yet to save, enough of this prompt to be worth waiting for."""
        readers = [each for each in self._seated if each.is_reading and each not in job.has_followed]
        shared = {each: self._shared(job, each) for each in readers if each.tenant == job.tenant}
        if not shared:
            return None
        leader = max(shared, key=shared.__getitem__)
        at_hand = max(self._catalog.best(job.trail, job.tenant)[1], *(self._reach(s, job) for s in self._free()), 0)
        is_worth_it = self._costs.is_worth_saving(shared[leader], shared[leader] - at_hand)
        return leader if is_worth_it and self._catalog.can_keep("prefix", shared[leader]) else None

    def _shared(self, job: Job, reader: Job) -> int:
        """Short of either prompt's end, since a snapshot serves only a prompt that goes on from it."""
        common = min(job.trail.common(reader.trail), min(len(job.trail), len(reader.trail)) - CHECKPOINT_LEAD)
        return common if self._freely or common >= reader.position else 0

    def _follow(self, job: Job, leader: Job) -> None:
        shared = self._shared(job, leader)
        job.has_followed.add(leader)
        leader.places.append(Place(shared, "prefix"))
        while leader.is_reading and leader.saved < shared:
            self.check(job)
            self._changed.wait()
