"""Feed the router's measurements to the autoscaling policy, and resize the pools as it decides."""

from collections.abc import Awaitable, Callable

from cluster.workers.pools import WorkerPools
from llm_engine.spec.errors import StartError
from router.autoscaling import AutoscalingPolicy, ScalingTargets
from router.stats.recent import Recent
from worker_link.rpc import CallError


class Autoscaler:
    """One deployment's autoscaling, which the supervisor has make a decision every second."""

    def __init__(
        self,
        targets: ScalingTargets,
        pools: WorkerPools,
        measure: Callable[[], Awaitable[Recent | None]],
        note: Callable[[str], None],
    ) -> None:
        self._policy, self._pools, self._measure, self._note = AutoscalingPolicy(targets), pools, measure, note

    async def step(self, now_s: float) -> None:
        """Measure once, and carry out the policy's plan if it has one."""
        try:
            recent = await self._measure()
            # A pool that lacks a worker for a moment would mislead the policy.
            if recent and self._pools.steady and (plan := self._policy.decide(now_s, recent)):
                prefill, decode = plan.pools["prefill"], plan.pools["decode"]
                self._note(f"Autoscaling wants {prefill} prefill and {decode} decode workers: {plan.reason}")
                await self._pools.scale(prefill, decode)
        except (StartError, CallError) as error:
            self._note(f"Autoscaling failed: {error}")
