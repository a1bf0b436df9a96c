"""Track the hosts that workers run on: prepare each for its first worker, and find room on it for the later ones."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import ray

from cluster.hosts.budget import Claim, HostBudget
from cluster.hosts.division import WorkerMemory
from cluster.hosts.host import Host, OtherHost
from cluster.hosts.stores import HostStore
from cluster.runtime.actors import WorkerSetup
from cluster.runtime.node_tasks import live_nodes
from cluster.runtime.placement import NoRoomError, Shortage, bound_stores, ray_shortage, worker_resources
from cluster.settings import ClusterSettings
from llm_engine.config import EngineConfig
from llm_engine.planning.host_memory import OtherParts
from llm_engine.spec.background import BackgroundTasks
from llm_engine.spec.errors import StartError

NODE_LABEL = "ray.io/node-id"
_OTHER_MODELS = "try again when another model is idle, remove one, scale one down"

FitsWithout = Callable[[Collection[str]], bool]
"""It tells whether new workers would fit if these deployments had none."""


class StoreHost(NamedTuple):
    """The host on which all workers must run, when no store serves more than one."""

    address: str
    node_id: str


class Hosts:
    """The Ray nodes on which a worker may be placed, and the prepared `Host` of each."""

    own: Host

    def __init__(
        self,
        settings: ClusterSettings,
        setup: WorkerSetup,
        stores: Mapping[int, HostStore],
        background: BackgroundTasks,
        free_room: Callable[[str, FitsWithout], Awaitable[bool]],
    ) -> None:
        """`stores` holds the stores of other hosts, by their index among the tiers.

        `free_room` puts an idle model to sleep that has workers at an address, and returns whether to look again.
        """
        self.setup, self._stores, self._background = setup, stores, background
        self._settings, self._free_room = settings, free_room
        self.drained: set[str] = set()  # the ids of drained nodes, whose stores have been stopped
        self.excluded: set[str] = set()  # those and any that are being drained, which get no more workers
        self._others: dict[str, asyncio.Task[Host]] = {}  # by node id
        # If no store serves every host, all workers must share one, which the first of them chooses.
        self._needs_one_host = len(bound_stores(setup.stores)) == len(setup.stores)
        self._store_host: StoreHost | None = None
        self._only_store_host = False

    async def find_own(self) -> None:
        """Find the host of `up`, once Ray has started."""
        settings, setup, stores = self._settings, self.setup, self._stores
        self._own_node = ray.get_runtime_context().get_node_id()
        self._own_resources = None if settings.ray_address else await asyncio.to_thread(ray.cluster_resources)
        self.own = Host(ray.util.get_node_ip_address(), setup, stores.keys())
        own_stores = (spec for at, spec in enumerate(setup.stores) if at not in stores)
        await self.own.open_budget(settings.memory, settings.other_parts, own_stores)

    async def claim_room(self, owner: str, config: EngineConfig, degrees: Sequence[int]) -> list[Claim]:
        """Return a claim for each new worker of a deployment, or raise StartError.

        On a Ray of our own they have their room, all or none. On another's, each gets it where it is placed.
        """
        claims = [Claim(owner) for _ in degrees]
        if not self._settings.ray_address:
            await self.place_claims(self.own, config, dict(zip(claims, degrees, strict=True)))
        return claims

    async def check_fit(self, owner: str, config: EngineConfig, degrees: Sequence[int]) -> None:
        """Raise StartError if these workers would not fit on a Ray of our own, even with no other model."""
        if not self._settings.ray_address:
            claims = [_size_claim(Claim(owner), config, degree) for degree in degrees]
            self._check_fit_alone(await self.own.measure(), claims)

    async def place_claims(self, host: Host, config: EngineConfig, degrees: Mapping[Claim, int]) -> None:
        """Give one deployment's claims their room on a host, unless they have it. Idle models may be put to sleep.

        Raise NoRoomError if other models are in the way, and StartError if the workers would not fit without them.
        """
        claims = []
        for claim, degree in degrees.items():
            if claim.budget is not host.budget or claim.memory != WorkerMemory.of(config, degree):
                claim.release()
                claims.append(_size_claim(claim, config, degree))
        while claims:
            budget = await host.measure()
            self._check_fit_alone(budget, claims)
            if not (shortage := self._shortage(budget, claims)):
                budget.add(claims)
                return
            if not await self._free_room(host.address, partial(self._fits, budget, claims)):
                raise NoRoomError(f"{shortage.problem}; {_OTHER_MODELS}, or {shortage.remedy}")

    async def others_for_plan(self, num_gpus: int) -> OtherParts:
        """Return what a later model's plan must leave alone on a Ray of our own, once it has this many free GPUs.

        A pool on a GPU cannot shrink, so idle models are put to sleep for those. Raise NoRoomError if none is idle.
        """
        all_gpus = int((self._own_resources or {}).get("GPU", 0))

        def busy_gpus(without: Collection[str] = ()) -> set[str]:
            staying = (claim for claim in self.own.budget.claims if claim.owner not in without)
            return {gpu_id for claim in staying for gpu_id in claim.gpu_ids}

        def fits_without(owners: Collection[str]) -> bool:
            return num_gpus <= all_gpus - len(busy_gpus(owners))

        while True:
            budget, busy = await self.own.measure(), busy_gpus()
            if num_gpus > all_gpus or fits_without(()):  # The planner explains the first case.
                return budget.others._replace(busy_gpus=tuple(busy))
            if not await self._free_room(self.own.address, fits_without):
                raise NoRoomError(
                    f"the model needs {num_gpus} free GPU(s), and other models use {len(busy)} of the {all_gpus}; "
                    f"{_OTHER_MODELS}, or give it --device cpu"
                )

    def _check_fit_alone(self, budget: HostBudget, new: Sequence[Claim]) -> None:
        others = {claim.owner for claim in budget.claims} - {claim.owner for claim in new}
        if shortage := self._shortage(budget, new, others):
            raise StartError(f"{shortage.problem}; {shortage.remedy}")

    def _fits(self, budget: HostBudget, new: Sequence[Claim], without: Collection[str]) -> bool:
        return not self._shortage(budget, new, without)

    def _shortage(self, budget: HostBudget, new: Sequence[Claim], without: Collection[str] = ()) -> Shortage | None:
        """Say why these claims do not fit beside the others, but for those of the deployments in `without`."""
        claims = [*(claim for claim in budget.claims if claim.owner not in without), *new]
        shares = ((claim.owner, claim.cpus, claim.gpus) for claim in claims)
        in_ray = ray_shortage(shares, self._own_resources) if self._own_resources else None  # Another's Ray may grow.
        return budget.shortage([claim.memory for claim in new], without) or in_ray

    def restrict_to_store_hosts(self) -> None:
        """From now on, place no worker where it would be refused for lack of a shared store."""
        self._only_store_host = self._needs_one_host

    @contextmanager
    def draining(self, node_ids: set[str]) -> Iterator[None]:
        """Place no worker on these nodes meanwhile. Unless the block raises, they are then drained for good."""
        self.excluded |= node_ids
        try:
            yield
            self.drained |= node_ids
        finally:
            self.excluded = set(self.drained)

    def usable(self, node_ids: Collection[str]) -> bool:
        """Return whether any of these nodes may still be given workers."""
        return self._store_host.node_id in node_ids if self._store_host else not self.drained.issuperset(node_ids)

    async def selector(self) -> dict[str, str]:
        """Return the labels that a worker's node must have, whatever the worker's role."""
        if not self._only_store_host:
            return {NODE_LABEL: f"!in({','.join(sorted(self.excluded))})"} if self.excluded else {}
        nodes = await asyncio.to_thread(live_nodes)
        if self._store_host and self._store_host.node_id in nodes:
            return {NODE_LABEL: self._store_host.node_id}
        self._store_host = None
        with_store = {node_id for node_id, node in nodes.items() if self._stores_on(node["NodeManagerAddress"])}
        return {NODE_LABEL: f"in({','.join(sorted(with_store - self.excluded | {self._own_node}))})"}

    async def of(self, node_id: str) -> Host:
        """Return the node's host, which is prepared once for all its workers. Raise StartError if it is unusable."""
        node = (await asyncio.to_thread(live_nodes)).get(node_id)
        if node is None or node_id in self.excluded:
            raise StartError("the node that Ray chose has been lost or drained")
        address = node["NodeManagerAddress"]
        if self._needs_one_host:
            self._choose_store_host(StoreHost(address, self._own_node if address == self.own.address else node_id))
        if address == self.own.address:
            return self.own
        stores = self._stores_on(address)
        task = self._others.get(node_id)
        if task is None or (task.done() and task.exception()):
            preparing = OtherHost(node, self.setup, stores).prepare(self._settings, self._background)
            task = self._others[node_id] = asyncio.create_task(preparing)
        host = await asyncio.shield(task)
        for index in stores:
            await self._stores[index].open(self.drained)
        return host

    def _stores_on(self, address: str) -> list[int]:
        return [index for index, store in self._stores.items() if store.address == address]

    def _choose_store_host(self, place: StoreHost) -> None:
        """Raise StartError unless a worker there would share a store with all the others."""
        if place.address == self.own.address or self._stores_on(place.address):
            self._store_host = self._store_host or place
        if not self._store_host or self._store_host.address != place.address:
            outsider = self._store_host if self._store_host and place.address == self.own.address else place
            raise StartError(
                f"a worker on {outsider.address} would share no store with the others, since no --store serves more "
                "than one host; add --store valkey://HOST:PORT"
            )


def _size_claim(claim: Claim, config: EngineConfig, degree: int) -> Claim:
    share = worker_resources(config.device, config.ranks_per_gpu)
    claim.memory, claim.cpus, claim.gpus = WorkerMemory.of(config, degree), degree * share["CPU"], degree * share["GPU"]
    return claim
