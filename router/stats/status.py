"""The records in which the dispatcher describes itself. Users see their fields by name."""

from dataclasses import dataclass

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
class Status:
    """The router's part of `clusterctl status`."""

    workers: list[WorkerStatus]
    stores: list[StoreStatus]
    counters: Counters
    queued: int
    recent: Recent
    bottleneck: Bottleneck


@dataclass(frozen=True)
class CacheStats:
    """How often the prefix cache was hit, and where."""

    prompt_tokens: int
    hit_tokens: int
    hit_rate: float
    worker_hit_tokens: int
    stores: list[StoreStatus]
