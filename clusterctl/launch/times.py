"""Check the value of a flag that takes a time."""

from dataclasses import dataclass
from datetime import timedelta

from llm_engine.spec.durations import EXAMPLES, parse_duration


@dataclass(frozen=True)
class TimeRule:
    """The times that one flag takes, in seconds."""

    allows_zero: bool = False
    max_s: float = 1e7

    def read(self, value: object) -> float:
        """Return the time in seconds, or raise ValueError with the remedy."""
        if isinstance(value, timedelta):
            value = f"{value.total_seconds():f}s"
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            raise ValueError(f"write a time such as {EXAMPLES}")
        time = parse_duration(value)
        if not (0 < time <= self.max_s or (time == 0 and self.allows_zero)):
            least = "0 or more" if self.allows_zero else "above 0"
            raise ValueError(f"give a time that is {least}, and at most {self.max_s:,.0f} seconds")
        return time
