"""Check the value of a flag that takes a time, and warn of a bare number that seems to be in the wrong unit."""

import logging
import math
from dataclasses import dataclass
from datetime import timedelta

from llm_engine.spec.durations import EXAMPLES, Unit, is_bare_number, parse_duration

logger = logging.getLogger("clusterctl")
_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds"}


@dataclass(frozen=True)
class TimeRule:
    """This record says which times one flag takes. All its numbers are in `unit`, as a bare number is."""

    unit: Unit = "s"
    usual_from: float = 0  # a bare number outside the usual range is taken, with a warning
    usual_to: float = math.inf
    allows_zero: bool = False
    most: float = 1e7

    def read(self, value: object, label: str) -> float:
        """Return the time in `unit`, or raise ValueError with the remedy. `label` names the flag in a warning."""
        if isinstance(value, timedelta):
            value = f"{value.total_seconds():f}s"
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            raise ValueError(f"write a time such as {EXAMPLES}")
        time = parse_duration(value, self.unit)
        if not (0 < time <= self.most or (time == 0 and self.allows_zero)):
            least = "0 or more" if self.allows_zero else "above 0"
            raise ValueError(f"give a time that is {least}, and at most {self.most:,.0f} {_UNIT_NAMES[self.unit]}")
        if is_bare_number(value) and not self.usual_from <= time <= self.usual_to:
            other = "ms" if self.unit == "s" else "s"
            logger.warning(
                f"warning: {label} is {time:,.10g} {_UNIT_NAMES[self.unit]}, since it has no unit; "
                f"write {time:.10g}{other} if you meant {_UNIT_NAMES[other]}, or {time:.10g}{self.unit} if not"
            )
        return time
