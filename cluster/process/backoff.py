"""Decide how long a process that has died waits to be started again."""

FIRST_DELAY_S = 1.0
LONGEST_DELAY_S = 30.0
STABLE_AFTER_S = 30.0


class Backoff:
    """Exponential backoff. The first restart comes at once, and each further one in quick succession waits longer."""

    def __init__(self, stable_after_s: float = STABLE_AFTER_S) -> None:
        self._stable_after_s, self._delay_s = stable_after_s, 0.0

    def delay_s(self, served_s: float) -> float:
        """Return the wait after a run in which the process served for `served_s`, which is 0 if it did not start."""
        delay_s = 0.0 if served_s >= self._stable_after_s else self._delay_s
        self._delay_s = min(LONGEST_DELAY_S, max(FIRST_DELAY_S, 2 * delay_s))
        return delay_s
