"""What an operator is shown of requests. Users see these fields by name, and none holds a prompt or an answer."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from heapq import nlargest
from typing import Literal, NamedTuple

from llm_engine.spec.errors import ErrorCode
from llm_engine.spec.request import EngineRequest

MAX_LISTED = 10_000
NUM_SLOWEST = 10
StageKind = Literal["queue", "prefill", "handoff", "decode", "migration", "preemption"]
State = Literal["queued", "running", "finished", "failed", "cancelled"]


@dataclass(slots=True)
class Stage:
    """A stretch of a request's time, in seconds since its arrival. It has no end while it is under way."""

    kind: StageKind
    worker: str | None  # None while the request waits for one
    start_s: float
    end_s: float | None = None
    cause: str = ""  # of a migration or a preemption


@dataclass(frozen=True, slots=True)
class RequestRecord:
    """One request as it stands, or as it ended."""

    id: str
    label: str | None  # the client's X-Request-Id
    tenant: str
    model: str
    state: State
    error: ErrorCode | None
    workers: list[str]  # in the order in which it came to them
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    arrived_at: float  # Unix time
    age_s: float  # until now, or until its end
    ttft_s: float | None
    tpot_s: float | None  # This and the next two are known once it has ended.
    itl_s: float | None
    met_objectives: bool | None
    stages: list[Stage]


class RequestQuery(NamedTuple):
    """Whose requests to list, and how many of each kind."""

    tenant: str | None  # None for all
    max_active: int
    max_recent: int  # of each model
    max_slowest: int


@dataclass
class RequestList:
    """The requests of one frontend, or of all."""

    active: list[RequestRecord] = field(default_factory=list)  # the running ones, then the queued; each oldest first
    recent: list[RequestRecord] = field(default_factory=list)  # those that ended last, the last first
    slowest: list[RequestRecord] = field(default_factory=list)  # of those that ended lately, the slowest first
    num_active: int = 0
    num_held_back: int = 0  # inputs of large calls for embeddings or scores, which wait for their turn in a frontend
    silent_frontends: int = 0  # These did not answer, so their requests are missing.


class Cancelled(NamedTuple):
    """What came of a call to cancel requests."""

    ids: list[str]
    silent_frontends: int = 0


def merge_lists(lists: Iterable[RequestList], query: RequestQuery, silent_frontends: int = 0) -> RequestList:
    """Return one list, in order, with as many requests as the query asks for."""
    whole = RequestList(silent_frontends=silent_frontends)
    for each in lists:
        whole.active += each.active
        whole.recent += each.recent
        whole.slowest += each.slowest
        whole.num_active += each.num_active
        whole.num_held_back += each.num_held_back
    whole.active = nlargest(query.max_active, whole.active, key=lambda each: (each.state == "running", each.age_s))
    whole.recent = _latest_of_each_model(whole.recent, query.max_recent) if query.max_recent else []
    whole.slowest = nlargest(query.max_slowest, whole.slowest, key=lambda each: each.age_s)
    return whole


def _latest_of_each_model(ended: list[RequestRecord], limit: int) -> list[RequestRecord]:
    latest = []
    counts: Counter[str] = Counter()
    for record in sorted(ended, key=lambda each: each.arrived_at + each.age_s, reverse=True):
        counts[record.model] += 1
        if counts[record.model] <= limit:
            latest.append(record)
    return latest


def num_held_back(requests: Iterable[EngineRequest]) -> int:
    """Return how many inputs these requests' calls have yet to submit. A call's newest request knows that best."""
    backlogs: dict[str, int] = {}
    for request in requests:
        if request.call_id:
            backlogs[request.call_id] = min(request.call_backlog, backlogs.get(request.call_id, request.call_backlog))
    return sum(backlogs.values())
