"""The settings that the supervisor starts from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cluster.runtime.placement import PlacementRule
from cluster.stores.servers import with_stores
from llm_engine.config import EngineOptions
from llm_engine.planning.host_memory import OtherParts
from router.autoscaling import ScalingTargets
from router.frontend.settings import FrontendSettings
from router.settings import CacheSettings, ChatSettings, DispatchSettings, Role, TenantSettings

# These allow for each process under load, with the pages that it shares counted once.
OWN_RAY_BYTES = 500 << 20
HEAD_BYTES = 350 << 20  # for the launcher, the supervisor, the routing process and one frontend
FRONTEND_BYTES = 150 << 20  # for each further frontend


@dataclass(frozen=True)
class ModelSettings:
    """The checked options of one model, grouped by the part of the cluster that uses them."""

    names: tuple[str, ...]
    engine: EngineOptions
    dispatch: DispatchSettings
    chat: ChatSettings
    pools: dict[Role, int]  # at the start
    placements: dict[Role, PlacementRule]
    autoscaling: ScalingTargets | None  # None keeps the pools as they are sized
    threads: int | None
    idle_timeout_s: float | None
    flags: dict[str, Any] = field(repr=False)  # what all of these were made from, for an update to start with

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def ranks(self) -> int:
        """Count the ranks of all the workers at the start. Each is a process."""
        return self.pools["prefill"] * self.engine.prefill_tp + self.pools["decode"] * self.engine.decode_tp

    @property
    def max_ranks(self) -> int:
        """Count the ranks that memory is planned for, which covers the largest pools of autoscaling."""
        if not self.autoscaling:
            return self.ranks
        min_degree, max_degree = sorted((self.engine.prefill_tp, self.engine.decode_tp))
        return max(self.ranks, min_degree + (self.autoscaling.max_workers - 1) * max_degree)

    @property
    def interchangeable(self) -> bool:
        """Tell whether a worker of one pool would do, as it is and where it is, for the other."""
        same_degree = self.engine.prefill_tp == self.engine.decode_tp
        return same_degree and self.placements["prefill"] == self.placements["decode"]


@dataclass(frozen=True)
class ClusterSettings:
    """The checked options of `up`."""

    models: tuple[ModelSettings, ...]  # at the start
    tenants: dict[str, TenantSettings]  # likewise
    frontend: FrontendSettings  # with the ports already chosen
    cache: CacheSettings
    memory: str | None  # as `--memory` gives it
    dashboard_port: int
    ray_address: str | None  # of a Ray to join; else we start one
    stores: tuple[str, ...] = field(repr=False)  # names or URLs, which may hold a password
    store_size_bytes: int | None
    store_password: str | None = field(repr=False)
    worker_timeout_s: float
    start_timeout_s: float
    shutdown_delay_s: float
    shutdown_grace_s: float
    run_folder: Path
    log_folder: Path
    allow_no_key: bool = False  # With it, a Ray that has no authentication is joined.

    @property
    def other_parts(self) -> OtherParts:
        """Return what takes memory on the host of `up`, besides any workers."""
        head_bytes = HEAD_BYTES + (self.frontend.processes - 1) * FRONTEND_BYTES
        return with_stores(head_bytes + (0 if self.ray_address else OWN_RAY_BYTES), self.stores, self.store_size_bytes)
