"""Keep one named worker of a pool running."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

from cluster.process.service import Service, first_of
from cluster.router_host.calls import Attachment
from cluster.router_host.services import RouterService
from cluster.workers.tp_group import TPGroup
from llm_engine.spec.errors import StartError
from router.settings import Role
from worker_link.rpc import CallError, ChannelClosedError


class WorkerService(Service):
    """A worker that keeps its name, such as decode-0, while the groups of actors that run it are replaced."""

    def __init__(
        self,
        name: str,
        role: Role,
        deployment_id: str,
        new_tp_group: Callable[[str, Role], TPGroup],
        router: RouterService,
        start_timeout_s: float,
    ) -> None:
        super().__init__(name, start_timeout_s)
        self.role = role
        self.state: Literal["starting", "ready", "draining", "restarting"] = "starting"
        self._deployment_id, self._new_tp_group, self._router = deployment_id, new_tp_group, router
        self.tp_group = new_tp_group(name, role)
        self._replace_asked: asyncio.Future[str | None] = asyncio.Future()

    def describe(self) -> dict[str, Any]:
        return {
            "id": self.name,
            "role": self.role,
            "state": self.state,
            "host": self.tp_group.host.address if self.tp_group.host else None,
            "pids": self.tp_group.pids,
            "arithmetic": self.tp_group.config.arithmetic if self.tp_group.config else None,
            "restarts": self.restarts,
            "drains": self.drains,
            "last_error": self.last_error,
        }

    def replace(self, cause: str | None) -> None:
        """Have the actors killed and replaced."""
        if not self._replace_asked.done():
            self.state = "restarting"
            self._replace_asked.set_result(cause)

    async def drain(self) -> str | None:
        """Move a ready worker's requests to the others, and replace it. Return the cause if the new one fails."""
        self.state = "draining"
        replace_asked = self._replace_asked
        restarted = self.next_restart()
        try:
            await self._router.drain(self.name)
        finally:
            if not replace_asked.done():  # else it died meanwhile, and its replacement must be left alone
                self.replace(None)
        return await restarted

    async def take_over(self, drained: "WorkerService") -> None:
        """Take over the name and the record of a worker that has been retired in this one's favour."""
        self.restarts += drained.restarts
        self.drains = drained.drains + 1
        self.last_error = self.last_error or drained.last_error
        if self.state == "ready":  # One that has died since may keep its own name.
            await self.change_role(drained.name, self.role)

    async def change_role(self, name: str, role: Role) -> None:
        """Move the worker to the other pool. It can do both jobs, so its processes and their KV stay."""
        await self._router.reassign(self.name, name, role)
        self.name, self.role = name, role
        await self.tp_group.rename(name)

    async def retire(self) -> None:
        """Drain the worker, and end it for good. Its `keep_running` must have been cancelled."""
        self.state = "draining"
        await self._router.retire(self.name)
        await self.tp_group.clean_up()
        self.tp_group.claim.release()

    async def _start(self) -> None:
        self._replace_asked = asyncio.Future()
        if self.restarts or self.drains:
            self.tp_group = self._new_tp_group(self.name, self.role)
        host, port = await self.tp_group.start()
        try:
            attachment = Attachment(self._deployment_id, self.role, host.address, port, host.unreachable)
            await self._router.attach(self.name, attachment)
        except CallError as error:
            raise StartError(f"the router cannot reach {self.name}: {error}") from error
        self.state = "ready"

    async def _ended(self) -> str | None:
        reported = await first_of(self._replace_asked, self.tp_group.ended())
        if reported is None and not self._replace_asked.cancelled():
            return None  # It was drained.
        self.state = "restarting"
        return self.tp_group.explain(reported)

    async def _clean_up(self) -> None:
        self.state = "restarting"
        await self.tp_group.clean_up()
        with suppress(ChannelClosedError):
            await self._router.detach(self.name, self.last_error or "replaced")
