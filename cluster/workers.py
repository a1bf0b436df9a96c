"""One place in a pool, and the gangs of actors that fill it one after another."""

import asyncio
from contextlib import suppress
from typing import Any, Literal

from cluster.actors import WorkerSetup
from cluster.gang import Gang
from cluster.peer import CallError, PeerGoneError
from cluster.router_service import RouterService
from cluster.service import Service, first_of
from llm_engine.spec.errors import StartError
from router.settings import Role


class Worker(Service):
    def __init__(
        self, name: str, role: Role, slot: int, setup: WorkerSetup, router: RouterService, start_timeout_s: float
    ) -> None:
        super().__init__(name, start_timeout_s)
        self.role = role
        self.state: Literal["starting", "ready", "draining", "restarting"] = "starting"
        self._slot, self._setup, self._router = slot, setup, router
        self._gang: Gang | None = None
        self._dismissed: asyncio.Future[str | None] = asyncio.Future()

    def describe(self) -> dict[str, Any]:
        return {
            "id": self.name,
            "role": self.role,
            "state": self.state,
            "host": self._gang.host if self._gang else None,
            "pids": self._gang.pids if self._gang else [],
            "restarts": self.restarts,
            "last_error": self.last_error,
        }

    def dismiss(self, cause: str | None) -> None:
        """Have the actors killed and replaced."""
        if not self._dismissed.done():
            self.state = "restarting"
            self._dismissed.set_result(cause)

    async def drain(self) -> None:
        if self.state != "ready":
            raise CallError(f"{self.name} is {self.state}; only a ready worker can be drained")
        self.state, dismissed = "draining", self._dismissed
        try:
            await self._router.drain(self.name)
        finally:
            if not dismissed.done():  # else it died meanwhile, and its replacement must be left alone
                self.dismiss(None)

    async def _start(self) -> None:
        self._dismissed = asyncio.Future()
        self._gang = Gang(self.name, self.role, self._slot, self._setup, self.restarts)
        host, port = await self._gang.start()
        try:
            await self._router.attach(self.name, self.role, host, port)
        except CallError as error:
            raise StartError(f"the router cannot reach {self.name}: {error}") from error
        self.state = "ready"

    async def _ended(self) -> str | None:
        assert self._gang
        return await first_of(self._dismissed, self._gang.ended())

    async def _clear_away(self) -> None:
        self.state = "restarting"
        if self._gang:
            await self._gang.clear_away()
        with suppress(PeerGoneError):
            await self._router.detach(self.name, self.last_error or "replaced")
