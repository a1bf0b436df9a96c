"""Where one tier is, and its limits."""

from dataclasses import dataclass, field
from urllib.parse import parse_qsl, urlsplit

DEFAULT_NAMESPACE = "clusterctl"
DEFAULT_TTL_S = 7 * 24 * 3600.0
DEFAULT_TIMEOUT_S = 2.0


@dataclass(frozen=True)
class StoreSpec:
    url: str  # never holds the password, so it is safe to show
    capacity_bytes: int
    namespace: str = DEFAULT_NAMESPACE
    owned: bool = False  # made by this cluster, and gone with it
    password: str | None = field(default=None, repr=False)
    ttl_s: float = DEFAULT_TTL_S  # how long a chunk outlives its last use
    timeout_s: float = DEFAULT_TIMEOUT_S  # how long a call may go without progress

    @property
    def kind(self) -> str:
        scheme = urlsplit(self.url).scheme
        return "valkey" if scheme in ("valkeys", "redis", "rediss") else scheme

    def options(self, *known: str) -> dict[str, str]:
        """The options that the URL has for its connector. Raises ValueError if one is not `known`."""
        options = dict(parse_qsl(urlsplit(self.url).query, keep_blank_values=True))
        if unknown := options.keys() - set(known):
            names = ", ".join(("size", "namespace", "ttl", "timeout", *known))
            raise ValueError(f"it has no option {min(unknown)!r}; its options are {names}")
        return options
