"""One place in a pool, and the actors that fill it one after another."""

import asyncio
from contextlib import suppress
from typing import Any, Literal

import psutil
import ray
from ray.exceptions import RayError, RayTaskError

from cluster.actors import DecodeWorker, PrefillWorker, WorkerSetup
from cluster.peer import CallError, PeerGoneError
from cluster.placement import worker_resources
from cluster.router_service import RouterService
from cluster.service import Service, first_of
from llm_engine.cores import CoreShare
from llm_engine.spec.errors import StartError
from router.settings import Role

ACTOR_CLASSES: dict[Role, Any] = {"prefill": PrefillWorker, "decode": DecodeWorker}
PLACEMENT_TIMEOUT_S = 120.0
EXIT_TIMEOUT_S = 30.0


class Worker(Service):
    def __init__(
        self, name: str, role: Role, slot: int, setup: WorkerSetup, router: RouterService, start_timeout_s: float
    ) -> None:
        super().__init__(name, start_timeout_s)
        self.role = role
        self.state: Literal["starting", "ready", "draining", "restarting"] = "starting"
        self._slot, self._setup, self._router = slot, setup, router
        self._actor: Any = None
        self._host: str | None = None
        self._process: psutil.Process | None = None
        self._dismissed: asyncio.Future[str | None] = asyncio.Future()

    def describe(self) -> dict[str, Any]:
        return {
            "id": self.name,
            "role": self.role,
            "state": self.state,
            "host": self._host,
            "pids": [self._process.pid] if self._process else [],
            "restarts": self.restarts,
            "last_error": self.last_error,
        }

    def dismiss(self, cause: str | None) -> None:
        """Have the actor killed and replaced."""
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
        resources = worker_resources(self._setup.config.device)
        # The name of a dead actor is not free at once.
        name = f"{self.name} (restart {self.restarts})" if self.restarts else self.name
        actor_class = ACTOR_CLASSES[self.role].options(name=name, num_cpus=resources["CPU"], num_gpus=resources["GPU"])
        self._actor = actor_class.remote(self.name)
        try:
            host, pid = await self._placed(resources)
            self._host, self._process = host, psutil.Process(pid)  # our own Ray has only this host
            port = await self._actor.load.remote(self._setup, self._slot, host)
            await self._router.attach(self.name, self.role, host, port)
        except RayTaskError as error:
            raise StartError(f"{self.name} cannot start: {error.cause}") from error
        except (RayError, psutil.NoSuchProcess) as error:
            raise StartError(f"{self.name} died while it loaded the model; is there enough memory?") from error
        except CallError as error:
            raise StartError(f"the router cannot reach {self.name}: {error}") from error
        self.state = "ready"

    async def _placed(self, resources: dict[str, float]) -> tuple[str, int]:
        try:
            return await asyncio.wait_for(self._actor.whereabouts.remote(), PLACEMENT_TIMEOUT_S)
        except TimeoutError:
            free = ray.available_resources()
            sums = ", ".join(f"{need:g} {name} ({free.get(name, 0):g} free)" for name, need in resources.items())
            raise StartError(f"Ray did not place {self.name} in {PLACEMENT_TIMEOUT_S:g} s; it needs {sums}") from None

    async def _ended(self) -> str | None:
        return await first_of(self._dismissed, self._died())

    async def _died(self) -> str:
        with suppress(RayError):
            await self._actor.serve.remote()
        return "its process ended"

    async def _clear_away(self) -> None:
        self.state = "restarting"
        ray.kill(self._actor)
        if process := self._process:
            # Ray first asks an actor to exit, which one that is stopped or stuck cannot do.
            with suppress(psutil.NoSuchProcess, TimeoutError):
                process.kill()
                async with asyncio.timeout(EXIT_TIMEOUT_S):
                    while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                        await asyncio.sleep(0.02)
        self._process = None
        CoreShare.clear(self._setup.core_board, self._slot)
        with suppress(PeerGoneError):
            await self._router.detach(self.name, self.last_error or "replaced")
