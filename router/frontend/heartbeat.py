"""Notice that the supervisor or the routing process is silent, and stop waiting for it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NoReturn

from llm_engine.spec.errors import RequestError

TICK_S = 1.0
PATIENCE_TICKS = 10


class Heartbeat:
    """A peer's silence, counted in ticks so that a frontend which was itself held up does not blame the peer."""

    def __init__(self, peer: str) -> None:
        self._fault = f"{peer} does not answer"
        self._silent_ticks = 0
        self._waits: set[asyncio.Timeout] = set()

    @property
    def faults(self) -> list[str]:
        return [self._fault] if self._silent_ticks >= PATIENCE_TICKS else []

    def beat(self) -> None:
        self._silent_ticks = 0

    async def watch(self) -> NoReturn:
        while True:
            await asyncio.sleep(TICK_S)
            self._silent_ticks += 1
            while self.faults and self._waits:
                self._waits.pop().reschedule(0)

    @asynccontextmanager
    async def while_heard(self) -> AsyncIterator[None]:
        """Let a call wait for as long as the peer is heard. A silent peer is sent none, as it would act on it later."""
        if not self.faults:
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as wait:
                    self._waits.add(wait)
                    try:
                        yield
                        return
                    finally:
                        self._waits.discard(wait)
        raise RequestError("unavailable", f"{self._fault}; see `clusterctl logs`")
