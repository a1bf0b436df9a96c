"""What a benchmark found. The names of the fields are those of the JSON report."""

from dataclasses import dataclass, field

REPORT_VERSION = 2


@dataclass(frozen=True)
class LatencySlos:
    """The latency objectives. One that is None is met by any request that succeeds."""

    ttft_ms: float | None = None
    tpot_ms: float | None = None  # for a request's `token_ms`
    itl_ms: float | None = None  # for its `slow_gap_ms`


@dataclass(frozen=True)
class OfferedLoad:
    """Either a rate or a concurrency."""

    rate: float | None = None  # requests a second, whatever the server does
    concurrency: int | None = None

    def __str__(self) -> str:
        return f"{self.rate:.3g} requests/s" if self.rate else f"{self.concurrency} at a time"


@dataclass(frozen=True)
class RequestRecord:
    """The measurements of one request. A failed one has an `error` and no times but `sent_s`."""

    sent_s: float  # from the start of the run
    prompt_tokens: int
    output_tokens: int = 0
    cached_tokens: int | None = None
    ttft_ms: float | None = None
    token_ms: float | None = None  # the mean time of the tokens after the first
    slow_gap_ms: float | None = None  # the mean of the slowest tenth of the gaps
    latency_ms: float | None = None
    error: str | None = None


@dataclass(frozen=True)
class Spread:
    """The distribution of one time."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True)
class Run:
    """The workload, sent once at one load."""

    load: OfferedLoad
    duration_s: float
    requests: int
    failed: int
    failures: dict[str, int]  # by cause, the commonest first
    short: int  # replies with fewer tokens than were asked for
    met_share: float | None  # of all requests, the failed ones too; None without objectives
    requests_per_s: float  # these four count the requests that succeeded
    output_tokens_per_s: float
    prompt_tokens: int
    cached_tokens: int | None  # None if the server does not say
    ceiling_tokens: int  # what a cache that never forgot would hit
    ttft_ms: Spread | None
    token_ms: Spread | None
    slow_gap_ms: Spread | None
    gap_ms: Spread | None  # of all requests' gaps together
    latency_ms: Spread | None
    late_ms: float  # the furthest that the client fell behind its schedule
    records: list[RequestRecord]


@dataclass(frozen=True)
class Goodput:
    """Bounds on the highest rate that the server sustains with 90% of requests within the objectives."""

    rate: float  # the highest that passed; 0 if none did
    missed_rate: float | None  # the lowest that did not; None if all did
    too_short: bool = False  # The runs had too few requests to tell where between these it lies.


@dataclass(frozen=True)
class Result:
    """The runs of one server, or of one of the clusters that are compared."""

    name: str  # its URL, or its flags for `up`
    model: str | None = None
    runs: list[Run] = field(default_factory=list)
    goodput: Goodput | None = None
    error: str | None = None  # why it could not be measured
    cluster: str | None = None  # its pools, stores and engine, if it is one of ours

    @property
    def too_short(self) -> bool:
        """Tell whether a search's runs were too short to find the goodput."""
        return self.goodput is not None and self.goodput.too_short

    @property
    def shown(self) -> Run:
        """Choose the run that stands for the result: its only one, the one at its goodput, or else the lightest."""
        rate = self.goodput.rate if self.goodput else 0.0
        return min(self.runs, key=lambda run: abs((run.load.rate or 0.0) - rate))


@dataclass(frozen=True)
class Recommendation:
    """The flags for `up` that a comparison recommends."""

    flags: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class BenchReport:
    """The top level of the JSON file."""

    version: int = REPORT_VERSION
    started: str  # ISO 8601
    workload: str  # its name, or its trace's
    seed: int
    prompt_form: str
    objectives: LatencySlos | None
    recommendation: Recommendation | None
    results: list[Result]
    machine: str | None = None  # on which the benchmark ran
