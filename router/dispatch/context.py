"""The parts of the dispatcher that every request works with."""

from dataclasses import dataclass

from llm_engine.spec.config import EngineConfig
from router.dispatch.admission import Admission
from router.dispatch.fleet import Fleet
from router.dispatch.meters import Meters
from router.dispatch.policy import Policy
from router.dispatch.status import Counters
from router.dispatch.tier import Tier
from router.settings import DispatchSettings


@dataclass(frozen=True)
class Context:
    config: EngineConfig
    settings: DispatchSettings
    fleet: Fleet
    tiers: list[Tier]
    admission: Admission
    policy: Policy
    counters: Counters
    meters: Meters

    @property
    def caching(self) -> bool:
        """Whether the stores keep chunks after their hand-off."""
        return any(tier.caching for tier in self.tiers)
