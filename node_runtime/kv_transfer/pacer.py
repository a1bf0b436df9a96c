"""A pacer spreads a step's copies over the next step. In one burst they would hold up the streams on the same cores."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence


class Pacer:
    """Makes calls in their order, each exactly once. Use it on an event loop."""

    def __init__(self) -> None:
        self._waiting: deque[Callable[[], object]] = deque()
        self._timer: asyncio.TimerHandle | None = None

    def spread(self, calls: Sequence[Callable[[], object]], over_s: float) -> None:
        """Make any earlier calls now, and these at even intervals. The first is made at once."""
        self.flush()
        self._waiting.extend(calls)
        if calls and over_s:
            self._call_next(over_s / len(calls))
        else:
            self.flush()

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        while self._waiting:
            self._waiting.popleft()()

    def _call_next(self, interval_s: float) -> None:
        self._waiting.popleft()()
        if self._waiting:
            self._timer = asyncio.get_running_loop().call_later(interval_s, self._call_next, interval_s)
