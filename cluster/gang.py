"""One life of a worker: an actor for each rank, in one placement group. They start together and end together."""

import asyncio
from contextlib import suppress
from typing import Any

import psutil
import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cluster.actors import DecodeWorker, PrefillWorker, WorkerSetup
from cluster.placement import worker_resources
from cluster.service import first_of
from llm_engine.cores import CoreShare
from llm_engine.spec.errors import StartError
from router.settings import Role

ACTOR_CLASSES: dict[Role, Any] = {"prefill": PrefillWorker, "decode": DecodeWorker}
PLACEMENT_TIMEOUT_S = 120.0
EXIT_TIMEOUT_S = 30.0


class Gang:
    def __init__(self, name: str, role: Role, first_slot: int, setup: WorkerSetup, restarts: int) -> None:
        """Asks Ray for the actors. Each rank has a slot of the core board, from `first_slot` on."""
        self.host: str | None = None
        self._name, self._setup, degree = name, setup, setup.degree(role)
        self._slots = range(first_slot, first_slot + degree)
        self._processes: list[psutil.Process] = []
        resources = worker_resources(setup.config.device)
        self._bundle = {resource: each for resource, each in resources.items() if each}
        self._group = placement_group([self._bundle] * degree, "STRICT_PACK")
        self._actors = []
        for rank in range(degree):
            title = f"{name} rank {rank}" if degree > 1 else name
            actor_class = ACTOR_CLASSES[role].options(
                name=f"{title} (restart {restarts})" if restarts else title,  # a dead actor's is not free at once
                num_cpus=resources["CPU"],
                num_gpus=resources["GPU"],
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, rank),
            )
            self._actors.append(actor_class.remote(name, title, rank, degree))

    @property
    def pids(self) -> list[int]:
        """By rank."""
        return [process.pid for process in self._processes]

    async def start(self) -> tuple[str, int]:
        """Returns the host and the port for the router to connect to; raises StartError."""
        try:
            places = await self._placed()
            self.host = host = places[0][0]
            self._processes = [psutil.Process(pid) for _, pid in places]  # our own Ray has only this host
            ranks = zip(self._actors, self._slots, strict=True)
            await asyncio.gather(*(actor.load.remote(self._setup, slot) for actor, slot in ranks))
            leader, *followers = self._actors
            ports = await asyncio.gather(*(follower.follow.remote() for follower in followers))
            return host, await leader.lead.remote(host, list(ports))
        except RayTaskError as error:
            raise StartError(f"{self._name} cannot start: {error.cause}") from error
        except (RayError, psutil.NoSuchProcess) as error:
            raise StartError(f"{self._name} died while it loaded the model; is there enough memory?") from error

    async def ended(self) -> str:
        """Waits for the first rank to end."""
        return await first_of(*map(self._rank_ended, range(len(self._actors))))

    async def clear_away(self) -> None:
        """Ends whatever is left of it, however far its start came."""
        for actor in self._actors:
            ray.kill(actor)
        await asyncio.gather(*map(_kill, self._processes))
        self._processes = []
        await asyncio.to_thread(remove_placement_group, self._group)
        for slot in self._slots:
            CoreShare.clear(self._setup.core_board, slot)

    async def _placed(self) -> list[tuple[str, int]]:
        try:
            async with asyncio.timeout(PLACEMENT_TIMEOUT_S):
                return await asyncio.gather(*(actor.whereabouts.remote() for actor in self._actors))
        except TimeoutError:
            free, ranks = ray.available_resources(), len(self._actors)
            sums = ", ".join(f"{ranks * n:g} {name} ({free.get(name, 0):g} free)" for name, n in self._bundle.items())
            raise StartError(
                f"Ray did not place {self._name} in {PLACEMENT_TIMEOUT_S:g} s; it needs {sums} on one host"
            ) from None

    async def _rank_ended(self, rank: int) -> str:
        with suppress(RayError):
            await self._actors[rank].serve.remote()
        return "its process ended" if len(self._actors) == 1 else f"its rank {rank} ended"


async def _kill(process: psutil.Process) -> None:
    # Ray first asks an actor to exit, which one that is stopped or stuck cannot do.
    with suppress(psutil.NoSuchProcess, TimeoutError):
        process.kill()
        async with asyncio.timeout(EXIT_TIMEOUT_S):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                await asyncio.sleep(0.02)
