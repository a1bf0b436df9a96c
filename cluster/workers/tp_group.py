"""Run the tensor-parallel ranks of one worker: an actor for each, all in one Ray placement group."""

import asyncio
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cluster.hosts.registry import Host, Hosts
from cluster.process.pids import Pid
from cluster.process.service import first_of
from cluster.runtime.actors import DecodeWorker, PrefillWorker
from cluster.runtime.placement import Placement, worker_resources
from cluster.workers.exit_watch import ExitWatch
from llm_engine.spec.errors import StartError
from router.settings import Role
from worker_link.stream import CONNECTION_CLOSED

ACTOR_CLASSES: dict[Role, Any] = {"prefill": PrefillWorker, "decode": DecodeWorker}
POLL_S = 0.05
EXIT_WAIT_S = 1.0  # A connection closes a moment before the kernel has the exit status.


class TPGroup:
    """The ranks of a group start together and end together. A restarted worker gets a new group."""

    def __init__(self, name: str, role: Role, hosts: Hosts, placement: Placement, sized: bool) -> None:
        """`sized` says that the host of `up` has memory for it."""
        self.host: Host | None = None
        self.node_id: str | None = None
        self._name, self._role, self._sized = name, role, sized
        self._hosts, self._placement, self._degree = hosts, placement, hosts.setup.degree(role)
        config = hosts.setup.config
        self._resources = worker_resources(config.device, config.ranks_per_gpu) | placement.resources
        self._group: PlacementGroup | None = None
        self._actors: list[Any] = []
        self._slots: list[int] = []  # of the host's core board
        self._pids: list[Pid] = []
        self._exits: list[ExitWatch] = []  # by rank, if the group runs on the host of `up`

    @property
    def pids(self) -> list[int]:
        """List the process ids, by rank."""
        return [pid.number for pid in self._pids]

    async def start(self) -> tuple[Host, int]:
        """Place and load the ranks, or raise StartError. Return the host and port for the router to connect to."""
        self.node_id = await self._place()
        self.host = host = await self._hosts.of(self.node_id)
        if not (self._sized and host is self._hosts.own):
            await host.check_room([self._degree])
        self._slots = host.take_slots(self._degree)
        self._actors = [self._create_actor(rank) for rank in range(self._degree)]
        try:
            self._pids = await asyncio.gather(*(actor.pid.remote() for actor in self._actors))
            if host is self._hosts.own:
                self._exits = [ExitWatch(pid) for pid in self.pids]
            ranks = zip(self._actors, self._slots, strict=True)
            await asyncio.gather(*(actor.load.remote(host.setup, slot) for actor, slot in ranks))
            leader, *followers = self._actors
            ports = await asyncio.gather(*(follower.follow.remote() for follower in followers))
            return host, await leader.lead.remote(host.address, list(ports))
        except RayTaskError as error:
            raise StartError(f"{self._name} cannot start on {host.address}: {error.cause}") from error
        except RayError as error:
            cause = await self.explain(None)
            raise StartError(f"{self._name} died while it loaded the model: {cause}; see its log") from error

    async def rename(self, name: str) -> None:
        """Tell the ranks their worker's new name. Do not wait for them, since only the logs depend on it."""
        self._name = name
        for actor in self._actors:
            actor.become.options(name=f"become {name}").remote(name)
        if self.host:
            await self.host.wake(self._pids)

    async def ended(self) -> None:
        """Wait for the first rank to end."""
        await first_of(*map(self._rank_ended, range(len(self._actors))))

    async def explain(self, reported: str | None) -> str:
        """Name the cause of the group's end. `reported` is what the router saw, or was told by the worker."""
        codes: list[int | None] = []
        for _ in range(round(EXIT_WAIT_S / POLL_S)):
            codes = [watch.exit_code() for watch in self._exits]
            # A signal outweighs any report, since one rank's death makes the others fail too.
            if killed := [rank for rank, code in enumerate(codes) if code is not None and code < 0]:
                return self._describe_exit(killed[0])
            if None not in codes:
                break
            await asyncio.sleep(POLL_S)
        if reported and reported != CONNECTION_CLOSED:
            return reported
        if exited := [rank for rank, code in enumerate(codes) if code is not None]:
            return self._describe_exit(exited[0])
        return f"its process {self._exits[0].describe()}" if self._exits else reported or "its process ended"

    async def clean_up(self) -> None:
        """End whatever is left of the group, however far its start, or an earlier call, came."""
        for actor in self._actors:
            ray.kill(actor)
        while self._exits:
            self._exits.pop().close()
        slots, self._slots = self._slots, []
        if self.host and slots:
            await self.host.release(slots, self._pids)
        if self._group:
            await asyncio.to_thread(remove_placement_group, self._group)
        self._actors, self._pids, self._group, self.host, self.node_id = [], [], None, None, None

    async def _place(self) -> str:
        """Reserve a node, and return its id. While the group waits, Ray's autoscaler sees it as demand."""
        bundle = {resource: each for resource, each in self._resources.items() if each}
        labels, degree, timeout_s = self._placement.labels, self._degree, self._placement.timeout_s
        selector = await self._hosts.selector() | labels
        try:
            self._group = group = placement_group(
                [bundle] * degree, "STRICT_PACK", bundle_label_selector=[selector] * degree
            )
        except ValueError as error:
            raise StartError(f"Ray refuses the resources or labels of {self._name}: {error}") from error
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while (table := await asyncio.to_thread(placement_group_table, group))["state"] != "CREATED":
                    await asyncio.sleep(POLL_S)
                return table["bundles_to_node_id"][0]
        free = await asyncio.to_thread(ray.available_resources)
        sums = ", ".join(f"{degree * each:g} {name} ({free.get(name, 0):g} free)" for name, each in bundle.items())
        tied = "".join(f", labelled {key}={value}" for key, value in labels.items())
        raise StartError(
            f"Ray did not place {self._name} within the --placement-timeout of {timeout_s:g} s: it needs {sums} on "
            f"one node{tied}" + (", other than those drained" if self._hosts.drained else "")
        )

    def _create_actor(self, rank: int) -> Any:
        assert self._group
        title = f"{self._name} rank {rank}" if self._degree > 1 else self._name
        return (
            ACTOR_CLASSES[self._role]
            .options(
                name=title,
                namespace=self._group.id.hex(),  # A dead actor's name is not free at once in its own.
                num_cpus=self._resources["CPU"],
                num_gpus=self._resources["GPU"],
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, rank),
            )
            .remote(self._name, title, rank, self._degree)
        )

    def _describe_exit(self, rank: int) -> str:
        return f"its {'process' if self._degree == 1 else f'rank {rank}'} {self._exits[rank].describe()}"

    async def _rank_ended(self, rank: int) -> None:
        with suppress(RayError):
            while await self._actors[rank].serve.remote():
                pass
