"""Feed the router's measurements to the autoscaling policy, and resize the pools as it decides."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn

from cluster.workers.pools import WorkerPools
from llm_engine.spec.errors import StartError
from router.autoscaling import AutoscalingPolicy, ScalingTargets
from router.stats.recent import Recent
from worker_link.rpc import CallError

DECIDE_EVERY_S = 1.0


class Autoscaler:
    """The supervisor's autoscaling loop, which makes one decision a second."""

    def __init__(
        self,
        targets: ScalingTargets,
        pools: WorkerPools,
        measure: Callable[[], Awaitable[Recent | None]],
        note: Callable[[str], None],
    ) -> None:
        self._policy, self._pools, self._measure, self._note = AutoscalingPolicy(targets), pools, measure, note

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(DECIDE_EVERY_S)
            await self.step(time.monotonic())

    async def step(self, now_s: float) -> None:
        """Measure once, and carry out the policy's plan if it has one."""
        recent = await self._measure()
        if recent is None or not self._pools.steady:  # a pool that lacks a worker for a moment would mislead it
            return
        if plan := self._policy.decide(now_s, recent):
            prefill, decode = plan.pools["prefill"], plan.pools["decode"]
            self._note(f"Autoscaling wants {prefill} prefill and {decode} decode workers: {plan.reason}")
            try:
                await self._pools.scale(prefill, decode)
            except (StartError, CallError) as error:
                self._note(f"Autoscaling failed: {error}")
