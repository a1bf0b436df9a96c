"""Where one tier's store is, and what its limits are."""

import math
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, urlsplit

from llm_engine.spec.durations import parse_duration

DEFAULT_NAMESPACE = "clusterctl"
DEFAULT_TTL_S = 7 * 24 * 3600.0
DEFAULT_TIMEOUT_S = 2.0
MAX_TIMEOUT_S = 600


@dataclass(frozen=True)
class StoreSpec:
    url: str  # The URL never holds a password, so it is safe to show.
    capacity_bytes: int
    namespace: str = DEFAULT_NAMESPACE
    owned: bool = False  # An owned store is started by this cluster, and ends with it.
    password: str | None = field(default=None, repr=False)
    ttl_s: float = DEFAULT_TTL_S  # A chunk expires this long after its last use.
    timeout_s: float = DEFAULT_TIMEOUT_S  # A call fails after this long without progress.
    secret_options: tuple[tuple[str, str], ...] = field(default=(), repr=False)  # These were cut from the URL.

    @property
    def kind(self) -> str:
        return kind_of(urlsplit(self.url).scheme)

    def options(self, *known: str) -> dict[str, str]:
        """Return the options that the URL has for its connector. Raise ValueError if one is not `known`."""
        options = dict(parse_qsl(urlsplit(self.url).query, keep_blank_values=True)) | dict(self.secret_options)
        if unknown := options.keys() - set(known):
            names = ", ".join(("size", "namespace", "ttl", "timeout", *known))
            raise ValueError(f"it has no option {min(unknown)!r}; its options are {names}")
        return options


def kind_of(scheme: str) -> str:
    """Return the name under which status and metrics show a store with this URL scheme."""
    return "valkey" if scheme.partition("+")[0] in ("valkey", "valkeys", "redis", "rediss", "unix") else scheme


def parse_seconds(name: str, value: str | float, max_s: int = MAX_TIMEOUT_S) -> float:
    """Read the URL option `name` as a duration. Raise ValueError if it is not one."""
    try:
        seconds = parse_duration(value)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= max_s:
        raise ValueError(f"{name} is a number of seconds or a time such as 5m, above 0 and at most {max_s:,} s")
    return seconds
