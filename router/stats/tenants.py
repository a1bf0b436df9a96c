"""The usage, refusals and latency of each tenant that has a name."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from router.settings import TenantSettings
from router.stats.attainment import Latencies, met_share
from router.stats.meters import Durations, no_verdicts


@dataclass(slots=True)
class TenantMeters:
    """One tenant's totals since the start. Each histogram has one time for a request, so a token costs nothing."""

    requests: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    refusals: Counter[str] = field(default_factory=Counter)  # by error code
    verdicts: Counter[str] = field(default_factory=no_verdicts)
    ttft: Durations = field(default_factory=Durations)
    tpot: Durations = field(default_factory=Durations)
    itl: Durations = field(default_factory=Durations)

    def add_latencies(self, latencies: Latencies) -> None:
        for durations, time_s in zip((self.ttft, self.tpot, self.itl), latencies, strict=True):
            if time_s is not None:
                durations.add(time_s)

    def merge(self, other: "TenantMeters") -> None:
        """Add the measurements of another process."""
        self.requests += other.requests
        self.prompt_tokens += other.prompt_tokens
        self.generated_tokens += other.generated_tokens
        self.refusals.update(other.refusals)
        self.verdicts.update(other.verdicts)
        self.ttft.merge(other.ttft)
        self.tpot.merge(other.tpot)
        self.itl.merge(other.itl)


def describe_tenants(
    meters: Mapping[str, TenantMeters], settings: Mapping[str, TenantSettings], only: str | None
) -> list[dict[str, Any]]:
    """Return `tenants` of `status --json`: those that have settings or have been seen, or `only` that one."""
    names = sorted(name for name in {*meters, *settings} if only in (None, name))
    return [_describe(name, meters.get(name, TenantMeters()), settings.get(name, TenantSettings())) for name in names]


def _describe(name: str, meters: TenantMeters, settings: TenantSettings) -> dict[str, Any]:
    return {
        "name": name,
        **asdict(settings),
        "requests": meters.requests,
        "prompt_tokens": meters.prompt_tokens,
        "generated_tokens": meters.generated_tokens,
        "refusals": dict(meters.refusals),
        "ttft_p90_s": meters.ttft.p90_s(),
        "tpot_p90_s": meters.tpot.p90_s(),
        "itl_p90_s": meters.itl.p90_s(),
        "met": meters.verdicts["met"],
        "missed": meters.verdicts["missed"],
        "met_share": met_share(meters.verdicts),
    }
