"""The supervisor's log handler. It writes to the journal, and keeps warnings for `status`, as the disk may be full."""

import logging
import time

from llmhelper.supervisor.journal import Journal

_SHOWN_S, _REPEATED_AFTER_S, _MOST_SHOWN = 600, 60, 5


class JournalHandler(logging.Handler):
    def __init__(self, journal: Journal) -> None:
        super().__init__()
        self._journal = journal
        self._warned_at: dict[str, float] = {}

    @property
    def recent_warnings(self) -> list[str]:
        now = time.monotonic()
        return [message for message, moment in self._warned_at.items() if now - moment < _SHOWN_S]

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            message, now = record.getMessage(), time.monotonic()
            if message in self._warned_at and now - self._warned_at[message] < _REPEATED_AFTER_S:
                return
            others = [pair for pair in self._warned_at.items() if pair[0] != message]
            self._warned_at = dict([*others, (message, now)][-_MOST_SHOWN:])
        self._journal.write(self.format(record) + "\n")
