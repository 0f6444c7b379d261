"""The supervisor: starts one llama-server, warms it, answers commands, and ends with it."""

import contextlib
import os
import queue
import signal
import subprocess
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from llmhelper.cache.bodies import Body
from llmhelper.cache.warming import Warmer, Warming, failed_warming
from llmhelper.errors import LlmhelperError
from llmhelper.files import private_folder
from llmhelper.progress import Progress, silent
from llmhelper.server.api import ServerApi
from llmhelper.server.log import UsageParser
from llmhelper.server.process import ProcessId, describe_exit, spawn_server
from llmhelper.status import Status
from llmhelper.supervisor import control
from llmhelper.supervisor.client import SERVER_GRACE_S, ended
from llmhelper.supervisor.journal import Journal
from llmhelper.supervisor.launch import Launch
from llmhelper.telemetry.ledger import Ledger

_LAST_WORDS = 8


class Supervisor:
    def __init__(self, launch: Launch, progress: Progress = silent) -> None:
        self._launch, self._record, self._watcher = launch, launch.record, progress
        self._journal, self._ledger = Journal(launch.folder), Ledger()
        self._api = ServerApi(launch.url, launch.api_key, self._ledger.own)
        self._warmer = Warmer(self._api, launch.cache, lambda: self._ledger.totals.requests)
        self._record_lock, self._warming_lock = threading.RLock(), threading.Lock()
        self._last_words: deque[str] = deque(maxlen=_LAST_WORDS)
        # Why to end: None for a request to stop. A SimpleQueue is safe to use in a signal handler.
        self._ending: queue.SimpleQueue[LlmhelperError | None] = queue.SimpleQueue()

    def run(self, on_ready: Callable[[Status], None] = lambda status: None) -> Status:
        """Returns once the server has ended. Call it from the main thread."""
        os.umask(0o077)
        for name in ("SIGTERM", "SIGINT", "SIGHUP"):
            if hasattr(signal, name) and (name != "SIGHUP" or signal.getsignal(signal.SIGHUP) != signal.SIG_IGN):
                signal.signal(getattr(signal, name), lambda *_: self._ending.put(None))
        try:
            server = self._spawn()
        except OSError as error:
            return self._finish(
                LlmhelperError(f"Could not start llama-server: {error}", "Check the profile's `binary`.")
            )
        identity = ProcessId.of(server.pid)
        try:
            self._record = replace(self._record, server=identity, control=control.serve(self._handle))
            self._update(pid=server.pid, supervisor_pid=os.getpid(), activity="Loading the model")
            self._in_background(lambda: self._follow(server))
            self._in_background(lambda: self._bring_up(on_ready))
            failure = self._ending.get()
        finally:
            identity.end(SERVER_GRACE_S)
        return self._finish(failure)

    def _spawn(self) -> subprocess.Popen[str]:
        launch = self._launch
        for leftover in private_folder(launch.cache.exchange).glob("*.transit"):
            leftover.unlink()
        self._journal.note(f"starting profile {self._record.status.profile!r} at {launch.url}")
        self._watcher("Loading the model")
        return spawn_server(launch.cache.plan.command, launch.environment, launch.working_folder)

    def _in_background(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except Exception as error:  # otherwise a command would wait for this thread for ever
                self._journal.note("".join(traceback.format_tb(error.__traceback__)))
                self._ending.put(LlmhelperError(f"The supervisor failed: {error!r:.300}", "See `llmhelper logs`."))

        threading.Thread(target=guarded, daemon=True).start()

    def _follow(self, server: subprocess.Popen[str]) -> None:
        assert server.stdout is not None
        parser = UsageParser(self._ledger.logged)
        for line in server.stdout:
            parser.feed(line)
            self._journal.write(line)
            self._last_words.append(line.rstrip()[:300])
        message = "\n  ".join([f"llama-server {describe_exit(server.wait())}. Its log ends:", *self._last_words])
        self._ending.put(LlmhelperError(message, "`llmhelper logs` has the rest; `llmhelper restart` tries again."))

    def _bring_up(self, on_ready: Callable[[Status], None]) -> None:
        pause = 0.01
        while not self._api.is_healthy():
            time.sleep(pause)
            pause = min(pause * 1.02, 0.5)
        self._update(state="warming")
        try:
            self._warm(self._launch.bodies, self._watcher)
        except LlmhelperError as error:
            if not self._api.is_healthy():
                time.sleep(SERVER_GRACE_S)  # a dead server's own last words say more
                self._ending.put(error)
                return
        self._update(state="ready", activity=None, activity_fraction=None)
        on_ready(self._status())

    def _warm(self, bodies: Sequence[Body], watcher: Progress) -> None:
        def progress(activity: str, fraction: float | None = None) -> None:
            self._update(activity=activity, activity_fraction=fraction, save=False)
            watcher(activity, fraction)

        with self._warming_lock:
            try:
                warming = self._warmer.warm(bodies, progress)
            except LlmhelperError as error:
                self._conclude(failed_warming(bodies, error.message))
                raise
            self._conclude(warming)

    def _conclude(self, warming: Warming) -> None:
        for prefix in warming.prefixes:
            verdict = f"warm, {prefix.method}" if prefix.warm else "not warm"
            self._journal.note(f"{prefix.name!r} is {verdict}: {prefix.reused_tokens} of {prefix.prompt_tokens} reused")
        self._update(
            prefixes=warming.prefixes,
            warm=bool(warming.prefixes) and all(prefix.warm for prefix in warming.prefixes),
            warnings=self._launch.record.status.warnings + warming.warnings,
            activity=None,
            activity_fraction=None,
        )

    def _handle(self, request: control.Json, progress: Progress) -> control.Json:
        if request["do"] == "warm":
            self._warm([Body(**body) for body in request["bodies"]], progress)
        return asdict(self._status())

    def _status(self) -> Status:
        return replace(self._record.status, reuse=self._ledger.totals)

    def _update(self, save: bool = True, **changes: Any) -> None:
        with self._record_lock:
            if self._record.status.running:
                self._record = replace(self._record, status=replace(self._status(), **changes))
                if save:
                    self._save()

    def _save(self) -> None:
        with contextlib.suppress(OSError):  # a full disk is no reason to stop serving
            self._record.save(self._launch.folder)

    def _finish(self, failure: LlmhelperError | None) -> Status:
        self._journal.note(failure.message.splitlines()[0].removesuffix(" Its log ends:") if failure else "stopped")
        with self._record_lock:
            self._record = replace(self._record, status=ended(self._status(), failure), control=None)
            self._save()
        return self._record.status
