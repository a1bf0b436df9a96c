"""Run the tensor-parallel ranks of one worker: an actor for each, all in one Ray placement group."""

import asyncio
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from cluster.hosts.budget import Claim
from cluster.hosts.host import Host
from cluster.hosts.registry import Hosts
from cluster.plans import LocalPlans
from cluster.process.logs import one_line
from cluster.process.pids import Pid, count_oom_kills
from cluster.process.service import first_of
from cluster.runtime.actors import DecodeWorker, PrefillWorker
from cluster.runtime.reservation import Reservation
from llm_engine.config import EngineConfig
from llm_engine.spec.errors import StartError
from router.settings import Role
from worker_link.stream import CONNECTION_CLOSED

ACTOR_CLASSES: dict[Role, Any] = {"prefill": PrefillWorker, "decode": DecodeWorker}


class TPGroup:
    """The ranks of one worker, which start together and end together. A restarted worker gets a new group."""

    def __init__(self, name: str, role: Role, model_name: str, hosts: Hosts, plans: LocalPlans, claim: Claim) -> None:
        self.claim = claim  # The worker's next group takes it over.
        self.host: Host | None = None
        self.node_id: str | None = None
        self.config: EngineConfig | None = None
        self._name, self._role, self._model_name = name, role, one_line(model_name)
        self._hosts, self._plans, self._degree = hosts, plans, plans.degree(role)
        self._reservation: Reservation | None = None
        self._actors: list[Any] = []
        self._slots: list[int] = []  # of the host's core board
        self._pids: list[Pid] = []
        self._blocks = 0  # the size of the ranks' pools
        self._resizing: asyncio.Task[None] | None = None
        self._oom_kills = count_oom_kills()

    @property
    def pids(self) -> list[int]:
        """List the process ids, by rank."""
        return [pid.number for pid in self._pids]

    async def start(self) -> tuple[Host, int]:
        """Place and load the ranks, or raise StartError. Return the host and port for the router to connect to."""
        if planned := self._plans.reservations[self._role]:
            self._reservation = reservation = planned.pop(0)
        else:
            self._reservation = reservation = self._plans.new_reservation(self._name, self._role)
            await reservation.place(await self._hosts.selector(), excludes=bool(self._hosts.excluded))
        self.node_id = node_id = reservation.node["NodeID"]
        self.host = host = await self._hosts.of(node_id)
        self.config = config = await self._plans.config_for(reservation, host)
        await self._hosts.place_claims(host, config, {self.claim: self._degree})
        self.claim.gpu_ids = reservation.gpu_ids
        self._slots = host.take_slots(self._degree)
        self._actors = [self._create_actor(reservation, rank) for rank in range(self._degree)]
        arguments = host.setup, config, self._plans.threads
        try:
            self._pids = self.claim.pids = await asyncio.gather(*(actor.pid.remote() for actor in self._actors))
            await host.budget.settled()
            loads = [
                actor.load.options(name=self._task_name(rank, "loading")) for rank, actor in enumerate(self._actors)
            ]
            await asyncio.gather(
                *(load.remote(*arguments, slot) for load, slot in zip(loads, self._slots, strict=True))
            )
            leader, *followers = self._actors
            ports = await asyncio.gather(*(follower.follow.remote() for follower in followers))
            self._blocks = self.claim.blocks
            calibrations, kind = self._plans.calibrations, (node_id, self._degree)
            port, calibration = await leader.lead.remote(host.address, ports, self._blocks, calibrations.get(kind))
            if config.path == "tuned":  # On the other paths, those steps also warm the libraries up.
                calibrations.setdefault(kind, calibration)
            self.claim.resize = self._resize
            await asyncio.shield(self._resize())  # Its part may have changed meanwhile.
            return host, port
        except RayTaskError as error:
            raise StartError(f"{self._name} cannot start on {host.address}: {error.cause}") from error
        except RayError as error:
            cause = self.explain(None)
            raise StartError(f"{self._name} died while it loaded the model: {cause}; see its log") from error

    async def rename(self, name: str) -> None:
        """Tell the ranks their worker's new name. Do not wait for them, since only logs and titles depend on it."""
        self._name = name
        for actor in self._actors:
            actor.become.options(name=f"become {name}").remote(name)
        if self.host:
            await self.host.wake(self._pids)

    async def ended(self) -> None:
        """Wait for the first rank to end."""
        await first_of(*map(self._rank_ended, range(len(self._actors))))

    def explain(self, reported: str | None) -> str:
        """Name the cause of the group's end. `reported` is what the router saw, or was told by the worker."""
        if self.host is not self._hosts.own:
            return reported or "its process ended"
        # A follower never exits by itself. Its death outweighs any report, since it makes rank 0 fail too.
        if dead := [rank for rank, pid in enumerate(self._pids) if rank > 0 and pid.find() is None]:
            ending = f"its rank {dead[0]} ended"
        elif reported and reported != CONNECTION_CLOSED:
            return reported
        else:
            ending = "its process ended"
        if count_oom_kills() > self._oom_kills:
            ending += ", probably by the kernel's out-of-memory killer"
        return ending

    async def clean_up(self) -> None:
        """End whatever is left of the group, however far its start, or an earlier call, came."""
        self.claim.resize = None
        for actor in self._actors:
            ray.kill(actor)
        slots, self._slots = self._slots, []
        if self.host and slots:
            await self.host.release(slots, self._pids)
        if self._reservation:
            await self._reservation.release()
        self._actors, self._pids, self._reservation, self.host, self.node_id = [], [], None, None, None

    def _resize(self) -> asyncio.Task[None]:
        """Return the one task that brings the pools to the claim's size. A late discard would wipe a block in use."""
        if not self._resizing or self._resizing.done():
            self._resizing = asyncio.create_task(self._follow_claim())
        return self._resizing

    async def _follow_claim(self) -> None:
        with suppress(RayError):  # The group ends, and so gives back all its memory.
            while self.claim.resize == self._resize and self.host and self._blocks != self.claim.blocks:
                (leader, *followers), blocks = self._actors, self.claim.blocks
                host, pids = self.host, self._pids
                resizing = leader.resize_pool.remote(blocks)
                await host.wake(pids[:1])
                runs = await resizing
                discards = [follower.discard.remote(runs) for follower in followers]
                await host.wake(pids[1:])
                await asyncio.gather(*discards)
                self._blocks = blocks

    def _create_actor(self, reservation: Reservation, rank: int) -> Any:
        name = self._rank_name(rank)
        actor_class = ACTOR_CLASSES[self._role].options(name=name, **reservation.actor_options(rank))
        return actor_class.remote(self._name, f"{self._model_name}, started as {name}", rank, self._degree)

    def _rank_name(self, rank: int) -> str:
        return f"{self._name} rank {rank}" if self._degree > 1 else self._name

    def _task_name(self, rank: int, activity: str) -> str:
        """Name a rank's task, after which Ray titles its process. Unlike the actor's name, this can follow the role."""
        return f"{self._rank_name(rank)} {activity} {self._model_name}"

    async def _rank_ended(self, rank: int) -> None:
        with suppress(RayError):
            while await self._actors[rank].serve.options(name=self._task_name(rank, "serving")).remote():
                pass
