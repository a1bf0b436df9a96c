"""The dispatcher describes itself in these records. Users see their fields by name."""

from dataclasses import dataclass
from typing import Self

from router.dispatch.kv.tier import Tier
from router.dispatch.worker import AttachedWorker
from router.stats.meters import Counters
from router.stats.recent import Bottleneck, Recent


@dataclass(frozen=True)
class WorkerStatus:
    """This record shows one worker as it last reported."""

    id: str
    role: str
    state: str
    running: int
    waiting: int
    blocks_held: int
    blocks_total: int

    @classmethod
    def of(cls, worker: AttachedWorker) -> Self:
        report, state = worker.report, "draining" if worker.draining else "ready"
        return cls(
            worker.id, worker.role, state, report.running, report.waiting, report.blocks_held, worker.total_blocks
        )


@dataclass(frozen=True)
class StoreStatus:
    """This record shows one tier's health and its ledger."""

    kind: str
    state: str
    last_error: str | None
    capacity_bytes: int
    leased_bytes: int
    cached_bytes: int
    pinned_bytes: int
    hit_tokens: int
    hit_rate: float  # of all prompt tokens

    @classmethod
    def of(cls, tier: Tier, hit_tokens: int, prompt_tokens: int) -> Self:
        ledger = tier.ledger
        return cls(
            tier.spec.kind,
            "degraded" if tier.fault else "ready",
            tier.fault,
            ledger.capacity_bytes,
            ledger.leased_bytes,
            ledger.cached_bytes,
            ledger.pinned_bytes,
            hit_tokens,
            hit_tokens / max(1, prompt_tokens),
        )


@dataclass(frozen=True)
class Status:
    """This record is the router's part of `clusterctl status`."""

    workers: list[WorkerStatus]
    stores: list[StoreStatus]
    counters: Counters
    queued: int
    recent: Recent
    bottleneck: Bottleneck


@dataclass(frozen=True)
class CacheStats:
    """This record tells how often the prefix cache was hit, and where."""

    prompt_tokens: int
    hit_tokens: int
    hit_rate: float
    worker_hit_tokens: int
    stores: list[StoreStatus]
