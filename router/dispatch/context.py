"""This module names the parts of the dispatcher that every request works with."""

from dataclasses import dataclass

from llm_engine.config import EngineConfig
from router.dispatch.admission import AdmissionQueue
from router.dispatch.kv.tier import Tier
from router.dispatch.policy import RoutingPolicy
from router.dispatch.worker_registry import WorkerRegistry
from router.settings import DispatchSettings
from router.stats.totals import Totals


@dataclass(frozen=True)
class DispatchContext:
    """The dispatcher makes one context, and all its requests share it."""

    config: EngineConfig
    settings: DispatchSettings
    registry: WorkerRegistry
    tiers: list[Tier]
    admission: AdmissionQueue
    policy: RoutingPolicy
    totals: Totals

    @property
    def caching(self) -> bool:
        """Tell whether the stores keep chunks after their hand-off."""
        return any(tier.caching for tier in self.tiers)
