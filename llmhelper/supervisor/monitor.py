"""What a supervisor keeps watch on across its servers: history, alerts and metrics."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from llmhelper.hardware.meters import GpuMeters
from llmhelper.profile.schema import Profile
from llmhelper.shortage import warning_only
from llmhelper.status import Status
from llmhelper.telemetry.alerts import Alerts
from llmhelper.telemetry.history import History
from llmhelper.telemetry.tally import Tally
from llmhelper.traffic import Load

if TYPE_CHECKING:
    from llmhelper.telemetry.exporter import Exporter

_EVALUATE_EVERY_S, _SAVE_EVERY_S = 2, 10

_log = logging.getLogger(__name__)


class Monitor:
    def __init__(self, folder: Path) -> None:
        self.history, self.meters = History(folder), GpuMeters()
        self.alerts = Alerts(self.history)
        self.events: Counter[str] = Counter()
        self._exporter: Exporter | None = None

    def watch(self, load: Callable[[], Load | None], save_state: Callable[[], None]) -> None:
        threading.Thread(target=self._watch, args=(load, save_state), daemon=True).start()

    def export(self, profile: Profile, status: Callable[[], Status]) -> str | None:
        """Listen where this profile says, if anywhere. Returns a warning if that fails: serving matters more."""
        host, port = profile.metrics_host, profile.metrics_port
        if self._exporter and self._exporter.address != (host, port):
            self._exporter.close()
            self._exporter = None
        if port and not self._exporter:
            from llmhelper.telemetry.exporter import Exporter, Figures

            try:
                self._exporter = Exporter(
                    host, port, lambda: Figures(status(), Tally.of([self.history.since_start]), self.events)
                )
            except OSError as error:
                return f"There are no metrics, as port {port} on {host} could not be opened: {error.strerror}."
        return None

    def _watch(self, load: Callable[[], Load | None], save_state: Callable[[], None]) -> None:
        saved_at = time.monotonic()
        while True:
            time.sleep(_EVALUATE_EVERY_S)
            save_state()
            earlier = self.alerts.firing
            with warning_only("The server's load was not measured"):
                self.alerts.evaluate(load())
            for alert in (each for each in self.alerts.firing if each not in earlier):
                _log.info("alert: %s", alert.summary)
            if time.monotonic() - saved_at >= _SAVE_EVERY_S:
                self.history.save()
                saved_at = time.monotonic()
