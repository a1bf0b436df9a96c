"""The parts of the routing process that all its dispatchers share, and those that one dispatcher's requests share."""

from collections.abc import Callable
from dataclasses import dataclass

from llm_engine.config import EngineConfig
from llm_engine.spec.background import BackgroundTasks
from llm_engine.spec.request import EngineRequest
from router.dispatch.admission import AdmissionQueue
from router.dispatch.images import ImageSupply
from router.dispatch.kv.tier import Tier
from router.dispatch.placement.policy import RoutingPolicy
from router.dispatch.seats import Seating
from router.dispatch.tenants.limits import ClusterLimits
from router.dispatch.tenants.shares import Tenants
from router.dispatch.worker_registry import WorkerRegistry
from router.settings import DispatchSettings
from router.stats.totals import Totals


@dataclass(frozen=True)
class SharedParts:
    """What the router gives each of its dispatchers."""

    tiers: list[Tier]
    limits: ClusterLimits
    tasks: BackgroundTasks
    shared_tokens: Callable[[EngineRequest], int]  # the length of a prompt's pinned or warmed prefix
    announce: Callable[[], None]  # It tells the frontends what has changed.


@dataclass
class DispatchContext:
    """What a dispatcher gives each of its requests. A reload replaces the settings and the policy."""

    config: EngineConfig
    settings: DispatchSettings
    registry: WorkerRegistry
    tiers: list[Tier]
    admission: AdmissionQueue
    seating: Seating
    tenants: Tenants
    policy: RoutingPolicy
    totals: Totals
    images: ImageSupply

    def __post_init__(self) -> None:
        # Whether the stores keep its chunks after their hand-off.
        self.caching = self.config.prefix_cache and any(tier.caching for tier in self.tiers)
