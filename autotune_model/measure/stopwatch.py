"""Where a job's time went."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """Adds up where the time went. An inner activity's time is not charged to the outer."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._activity: str | None = None
        self._since_s = 0.0

    @contextmanager
    def charging(self, activity: str) -> Iterator[None]:
        outer = self._activity
        self._switch_to(activity)
        try:
            yield
        finally:
            self._switch_to(outer)

    def _switch_to(self, activity: str | None) -> None:
        now_s = time.perf_counter()
        if self._activity is not None:
            self.seconds[self._activity] += now_s - self._since_s
        self._activity, self._since_s = activity, now_s
