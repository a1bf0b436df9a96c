"""The records in which the routing process describes itself. Users see their fields by name."""

from collections import Counter
from dataclasses import dataclass, field

from llm_engine.spec.objectives import Objectives
from router.stats.attainment import met_share
from router.stats.meters import Counters
from router.stats.recent import Bottleneck, Recent


@dataclass(frozen=True)
class WorkerStatus:
    """One worker, as it last reported."""

    id: str
    role: str
    state: str
    running: int
    waiting: int
    blocks_held: int
    blocks_total: int
    works_as: str = ""  # the role whose work it does now, which may be the other pool's for a while
    # Its `StepCosts`: "alone", and "shared" for while the other workers of its host are busy.
    costs: dict[str, dict[str, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class StoreStatus:
    """One tier's health and its ledger."""

    kind: str
    state: str
    last_error: str | None
    capacity_bytes: int
    leased_bytes: int
    cached_bytes: int
    pinned_bytes: int
    hit_tokens: int
    hit_rate: float  # of all prompt tokens


@dataclass(frozen=True)
class ObjectivesStatus:
    """The objectives in force, and how many requests have met theirs since the start."""

    ttft_s: float | None
    tpot_s: float | None
    itl_s: float | None
    measured: list[str]  # those of "ttft", "tpot" and "itl" that were taken from measured costs
    summary: str  # the same in words, as `up` and `status` print them
    met: int
    missed: int
    met_share: float | None

    @classmethod
    def of(cls, in_force: Objectives, given: Objectives, verdicts: Counter[str], step_s: float) -> "ObjectivesStatus":
        """`step_s` is a lone stream's step on the quickest worker, or 0 if that is not known."""
        measured = [kind for kind in limits_s(in_force) if kind not in limits_s(given)]

        def remark(kind: str, limit_s: float) -> str:
            if kind in measured:
                return " (from measured costs)"
            return f" (out of reach: one step takes {_time(float(f'{step_s:.2g}'))})" if limit_s < step_s else ""

        summary = ", ".join(
            f"{kind.upper()} {_time(limit_s)}{remark(kind, limit_s)}" for kind, limit_s in limits_s(in_force).items()
        )
        counts = verdicts["met"], verdicts["missed"], met_share(verdicts)
        return cls(in_force.ttft_s, in_force.tpot_s, in_force.itl_s, measured, summary or "none", *counts)


def limits_s(objectives: Objectives | ObjectivesStatus) -> dict[str, float]:
    """Return the objectives that are set, by their kind."""
    every = {"ttft": objectives.ttft_s, "tpot": objectives.tpot_s, "itl": objectives.itl_s}
    return {kind: limit_s for kind, limit_s in every.items() if limit_s}


def _time(seconds: float) -> str:
    return f"{round(seconds, 2):g} s" if seconds >= 1 else f"{seconds * 1e3:.4g} ms"


@dataclass(frozen=True)
class Status:
    """The router's figures of one model. Those of the stores count only its hits."""

    workers: list[WorkerStatus]
    stores: list[StoreStatus]
    counters: Counters
    queued: int
    recent: Recent
    bottleneck: Bottleneck
    objectives: ObjectivesStatus
    is_asleep: bool


@dataclass(frozen=True)
class ClusterStatus:
    """The router's part of `clusterctl status`."""

    models: dict[str, Status]  # by name
    stores: list[StoreStatus]
    counters: Counters  # of all the models that the cluster has ever served
    degraded: list[str]


@dataclass(frozen=True)
class CacheStats:
    """How often the prefix cache was hit, and where."""

    prompt_tokens: int
    hit_tokens: int
    hit_rate: float
    worker_hit_tokens: int
    stores: list[StoreStatus]
