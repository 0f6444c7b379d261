"""What reading, saving and restoring take on this server, as measured."""

import contextlib
import statistics
import time
from collections import deque
from collections.abc import Iterator
from typing import Literal

from llmhelper.cache.served import ServedCache

Transfer = Literal["save", "restore"]

# Fewer tokens than this are not worth a snapshot, or the requests that it takes to use one.
LEAST_GAIN = 32
_SAMPLES = 15


class Costs:
    """Whatever has not been measured yet counts as worth doing, which measures it."""

    def __init__(self, cache: ServedCache) -> None:
        self._cache = cache
        self._samples: dict[Transfer, deque[tuple[float, int]]] = {
            "save": deque(maxlen=_SAMPLES),
            "restore": deque(maxlen=_SAMPLES),
        }

    def size_of(self, tokens: int) -> int:
        return self._cache.plan.footprint.entry_bytes(tokens, checkpoints=0)

    def read_s(self, tokens: int) -> float:
        return tokens / (self._cache.read_speed() or 1)

    def transfer_s(self, transfer: Transfer, size: int) -> float:
        """Small files are mostly overhead, so the samples nearest in size speak for this one."""
        nearest = sorted(self._samples[transfer].copy(), key=lambda sample: abs(sample[1] - size))[:5]
        return size * statistics.median_low(seconds / each for seconds, each in nearest) if len(nearest) > 1 else 0

    def is_worth_saving(self, tokens: int, gain: int, uses: int = 1) -> bool:
        """Whether a snapshot of this length would pay for itself, if each use spared `gain` tokens."""
        return gain >= LEAST_GAIN and uses * self.read_s(gain) > self.transfer_s("save", self.size_of(tokens))

    @contextlib.contextmanager
    def timing(self, transfer: Transfer, slot: int, tokens: int) -> Iterator[None]:
        """A transfer waits for the running batch, as a read would, so only those on an idle server count."""
        log, began = self._cache.log, time.perf_counter()
        was_idle = log.running_tasks.keys() <= {slot}
        yield
        if was_idle and log.running_tasks.keys() <= {slot}:
            self._samples[transfer].append((time.perf_counter() - began, max(1, self.size_of(tokens))))
