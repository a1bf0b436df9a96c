"""One place in a pool, and the gangs of actors that fill it one after another."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

from cluster.gang import Gang
from cluster.peer import CallError, PeerGoneError
from cluster.router_service import Attachment, RouterService
from cluster.service import Service, first_of
from llm_engine.spec.errors import StartError
from router.settings import Role


class Worker(Service):
    def __init__(
        self,
        name: str,
        role: Role,
        new_gang: Callable[[str, Role, bool], Gang],
        router: RouterService,
        start_timeout_s: float,
    ) -> None:
        """`new_gang` is told the name, the role, and whether the gang replaces an earlier one."""
        super().__init__(name, start_timeout_s)
        self.role = role
        self.state: Literal["starting", "ready", "draining", "restarting"] = "starting"
        self._new_gang, self._router = new_gang, router
        self._gang: Gang | None = None
        self._dismissed: asyncio.Future[str | None] = asyncio.Future()

    @property
    def node_id(self) -> str | None:
        return self._gang.node_id if self._gang else None

    def describe(self) -> dict[str, Any]:
        return {
            "id": self.name,
            "role": self.role,
            "state": self.state,
            "host": self._gang.host.address if self._gang and self._gang.host else None,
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

    async def change_role(self, name: str, role: Role) -> None:
        """Every worker can do both jobs, so the processes and what they hold stay as they are."""
        assert self._gang
        await self._router.reassign(self.name, name, role)
        self.name, self.role = name, role
        self._gang.rename(name)

    async def retire(self) -> None:
        """Drains it, and ends it for good. Nothing may be keeping it running."""
        self.state = "draining"
        await self._router.retire(self.name)
        if self._gang:
            await self._gang.clear_away()

    async def _start(self) -> None:
        self._dismissed = asyncio.Future()
        self._gang = self._new_gang(self.name, self.role, self.restarts > 0)
        host, port = await self._gang.start()
        try:
            await self._router.attach(self.name, Attachment(self.role, host.address, port, host.unreachable))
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
