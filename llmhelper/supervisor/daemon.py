"""The supervisor: keeps one llama-server up and warm, replaces it on request, and answers commands."""

import os
import queue
import signal
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

from llmhelper.cache.bodies import Body
from llmhelper.errors import LlmhelperError
from llmhelper.progress import Progress, silent
from llmhelper.server.death import Death
from llmhelper.status import Status
from llmhelper.supervisor import control
from llmhelper.supervisor.board import Board
from llmhelper.supervisor.client import ended
from llmhelper.supervisor.front import Front
from llmhelper.supervisor.journal import Journal
from llmhelper.supervisor.launch import Launch, code_fingerprint, unpacked
from llmhelper.supervisor.monitor import Monitor
from llmhelper.supervisor.patience import STOP_DRAIN_S
from llmhelper.supervisor.run import Run
from llmhelper.telemetry.overview import overview_of
from llmhelper.text import headline_of

# This many deaths within this time are a crash loop.
_MOST_DEATHS, _LOOP_WINDOW_S = 5, 600
_FIRST_PAUSE_S = 0.5
_RECENT_IN_STATUS = 20


@dataclass(frozen=True)
class _Stop:
    drain_s: float


@dataclass(frozen=True)
class _Replace:
    launch: Launch
    drain_s: float


@dataclass(frozen=True)
class _Report:
    run: Run
    death: Death | None


class Supervisor:
    def __init__(self, launch: Launch, progress: Progress = silent) -> None:
        self._watcher = progress
        self._board, self._journal = Board(launch.record, launch.folder), Journal(launch.folder)
        self._monitor, self._front = Monitor(launch.folder, self._journal), Front()
        # A SimpleQueue is safe to use in a signal handler.
        self._events: queue.SimpleQueue[_Stop | _Replace | _Report] = queue.SimpleQueue()
        self._launch, self._run = launch, self._new_run(launch)
        self._last_good: Launch | None = None
        self._deaths: list[float] = []
        self._retry_at: float | None = None
        self._stops = self._replacements = 0
        self._refusal: LlmhelperError | None = None

    def run(self, on_ready: Callable[[Status], None] = lambda status: None) -> Status:
        """Returns once it has been stopped, or has given up. Call it from the main thread."""
        os.umask(0o077)
        for name in ("SIGTERM", "SIGINT", "SIGHUP"):
            if hasattr(signal, name) and (name != "SIGHUP" or signal.getsignal(signal.SIGHUP) != signal.SIG_IGN):
                signal.signal(getattr(signal, name), lambda *_: self._ask_to_stop(STOP_DRAIN_S))
        self._board.post(control=control.serve(self._handle), code=code_fingerprint())
        self._monitor.watch(lambda: self._run.load())
        failure = None
        try:
            self._begin(self._launch)
            while not isinstance(event := self._next_event(), _Stop):
                if isinstance(event, _Replace):
                    self._replace(event)
                elif event.run.owns_board and event.death:
                    self._on_death(event.death)
                elif event.run.owns_board:
                    self._on_ready(on_ready)
            self._run.owns_board = False
            self._front.refuse("The server is stopping.")
            self._run.retire(event.drain_s, lambda: self._stops > 1)
        except LlmhelperError as error:
            failure = error
        finally:
            self._front.refuse("The server has stopped. See `llmhelper status`.")
            self._run.end()
            self._front.close()
            self._monitor.history.save()
        self._journal.note(headline_of(failure.message) if failure else "stopped")
        self._board.post(status=ended(self._status(), failure), control=None)
        return self._board.record.status

    def _next_event(self) -> _Stop | _Replace | _Report:
        while True:
            try:
                # Windows delivers no Ctrl-C during an endless wait.
                return self._events.get(timeout=max(0, self._retry_at - time.monotonic()) if self._retry_at else 5)
            except queue.Empty:
                if self._retry_at:
                    status = self._board.record.status
                    self._begin(self._launch, restarts=status.restarts, last_failure=status.last_failure)

    def _new_run(self, launch: Launch) -> Run:
        return Run(
            launch,
            self._board,
            self._journal,
            self._monitor,
            self._front,
            lambda run, death: self._events.put(_Report(run, death)),
        )

    def _announce(self, launch: Launch, **facts: Any) -> None:
        """From here on, the record is that launch's, and the old run has no say in it."""
        with self._board.lock:
            self._run.owns_board, record = False, launch.record
            status = replace(record.status, supervisor_pid=os.getpid(), **facts)
            self._board.post(
                request=record.request, host=record.host, port=record.port, inputs=record.inputs, status=status
            )

    def _begin(self, launch: Launch, **facts: Any) -> None:
        warning = self._monitor.export(launch.profile, self._status)
        this_time = (launch.warned(warning) if warning else launch).with_own_port()
        with self._board.lock:
            if self._replacements:  # a newer request is in the queue
                self._retry_at = None
                return
            self._announce(this_time, **facts)
            self._launch, self._run, self._retry_at = launch, self._new_run(this_time), None
        launch.adopt_time_zone()
        self._run.start(self._watcher)

    def _replace(self, event: _Replace) -> None:
        self._front.hold()
        self._run.retire(event.drain_s, lambda: self._stops > 0)
        with self._board.lock:
            self._replacements -= 1
        self._deaths, self._refusal = [], None
        self._begin(event.launch)

    def _on_ready(self, on_ready: Callable[[Status], None]) -> None:
        with self._board.lock:
            if not self._run.owns_board:
                return
            self._run.is_ready, is_first, self._last_good = True, self._last_good is None, self._launch
            self._front.open(self._run.launch, self._run.tending.steering)
            self._board.update(state="ready", activity=None, activity_fraction=None)
        if is_first:
            self._watcher = silent
            on_ready(self._status())

    def _on_death(self, death: Death) -> None:
        self._front.hold()
        self._journal.note(death.cause)
        status = self._board.record.status
        with self._board.lock:
            if not self._replacements:
                self._announce(self._launch, restarts=status.restarts, last_failure=death.cause)
        self._run.end()
        if self._refusal and not self._run.is_ready and not self._deaths:
            raise death.as_error(f"{self._refusal.message}\nThe profile before it failed too: ")
        if self._last_good is None:
            raise death.as_error()
        if self._launch is not self._last_good:
            self._refusal = error = death.as_error(f"{status.profile!r} failed: ")
            self._journal.note(f"going back to {self._last_good.record.status.profile!r}")
            self._begin(self._last_good, rolled_back_from=status.profile, last_failure=error.message)
        else:
            self._back_off(death, status)

    def _back_off(self, death: Death, status: Status) -> None:
        now = time.monotonic()
        self._deaths = [*(moment for moment in self._deaths if now - moment < _LOOP_WINDOW_S), now]
        if len(self._deaths) >= _MOST_DEATHS:
            raise death.as_error(f"Gave up after {_MOST_DEATHS} failures in {_LOOP_WINDOW_S // 60} minutes. The last: ")
        if death.out_of_memory:
            self._launch = self._last_good = self._launch.with_less_cache()
        pause = _FIRST_PAUSE_S * 2 ** (len(self._deaths) - 1)
        with self._board.lock:
            if not self._replacements:
                self._retry_at = now + pause
                self._monitor.events["restart"] += 1
                self._board.update(restarts=status.restarts + 1, activity=f"Restarting after {pause:g} s")

    def _ask_to_stop(self, drain_s: float) -> None:
        """A second request ends the wait for running ones."""
        self._stops += 1
        self._events.put(_Stop(drain_s))

    def _handle(self, request: control.Json, progress: Progress) -> control.Json:
        match request["do"]:
            case "stop":
                self._ask_to_stop(request["drain_s"])
            case "replace":
                self._accept(unpacked(request["launch"]), request["drain_s"])
            case "record":
                return {"recorded": {"body": self._front.record(request["timeout_s"])}}
            case "overview":
                overview = overview_of(self._monitor.history, request["span_s"], request["columns"])
                return {"overview": asdict(overview)}
            case "warm" | "save" | "restore" | "identity" | "explain":
                return self._tend(request, progress) or asdict(self._status())
        return asdict(self._status())

    def _accept(self, launch: Launch, drain_s: float) -> None:
        with self._board.lock:
            if self._stops:
                raise LlmhelperError("The server is being stopped.", "Run the command again.")
            self._replacements += 1
            self._announce(launch, activity="Stopping the server")
            self._events.put(_Replace(launch, drain_s))

    def _tend(self, request: control.Json, watcher: Progress) -> control.Json | None:
        run = self._run
        if not (run.is_ready and run.owns_board):
            raise LlmhelperError("The server is not ready.", "See `llmhelper status`.")
        tending, progress = run.tending, run.progress_to(watcher)
        try:
            match request["do"]:
                case "warm":
                    tending.warm([Body(**body) for body in request["bodies"]], progress)
                case "save":
                    return tending.save(request["name"], progress)
                case "restore":
                    return tending.restore(request["name"], progress)
                case "identity":
                    return tending.identity()
                case "explain":
                    return {"explanation": asdict(tending.explain(*request["chats"]))}
            return None
        finally:
            with self._board.lock:
                if run.owns_board:
                    self._board.progress(None)

    def _status(self) -> Status:
        with self._board.lock:
            status, run = self._board.record.status, self._run
        recent, gateway = self._monitor.history.latest(_RECENT_IN_STATUS), self._front.status(run.tending.steering)
        status = replace(status, recent_requests=recent, gateway=gateway)
        if not status.pid:
            return status
        return replace(
            status,
            reuse=run.ledger.totals,
            load=run.load(),
            alerts=self._monitor.alerts.firing,
            read_tokens_per_second=run.ledger.read_speed(),
        )
