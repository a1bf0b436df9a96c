"""Read a length of time as users write it: `500ms`, `2s`, `5m`, `1h30m`, or a bare number."""

import re
from fractions import Fraction

EXAMPLES = "500ms, 2s, 5m or 1h"

_MILLISECONDS = {
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 1),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1000),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60_000),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3_600_000),
    **dict.fromkeys(("d", "day", "days"), 86_400_000),
}
_PART = re.compile(r"([0-9]{1,15}(?:\.[0-9]{0,15})?|\.[0-9]{1,15})\s*([a-z]+)\s*")
_LONGEST_TEXT = 64


def parse_duration(value: str | float) -> float:
    """Return the time in seconds, which is also what a bare number counts. Raise ValueError if it is no time.

    The caller checks the range, since a bare number may be negative or not finite.
    """
    if is_bare_number(value):
        return float(value)
    text = str(value).strip().lower()
    parts = _PART.findall(text) if len(text) <= _LONGEST_TEXT else []
    if not parts or _PART.sub("", text) or any(name not in _MILLISECONDS for _, name in parts):
        raise ValueError(f"write a time such as {EXAMPLES}")
    return float(sum(Fraction(number) * _MILLISECONDS[name] for number, name in parts) / 1000)


def is_bare_number(value: str | float) -> bool:
    """Tell whether the value is a number without a unit."""
    try:
        float(value)
    except (ValueError, OverflowError):
        return False
    return True
