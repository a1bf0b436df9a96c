"""Decide each worker's engine config: on this host if the cluster has only one, and else on the worker's own node."""

import asyncio
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from typing import NamedTuple

import ray

from cluster.hosts.host import Host
from cluster.hosts.registry import Hosts
from cluster.hosts.tasks import plan_host, prepare_host
from cluster.model_setup import PrepareAdapter, ResolveFrontend, ResolveModel, resolve_revision
from cluster.process.service import Progress
from cluster.runtime.node_tasks import Node, address_of, live_nodes, run_on
from cluster.runtime.reservation import Reservation, suits
from cluster.settings import ClusterSettings, ModelSettings
from cluster.stores.servers import with_host_stores
from llm_engine.backends.cpu.host import host_instruction_sets
from llm_engine.checkpoint.lora.content import stored_adapter
from llm_engine.config import Adapter, EngineConfig
from llm_engine.planning.gpu_sizing import gpus_needed
from llm_engine.planning.heterogeneous_hosts import (
    cluster_config,
    common_instruction_set,
    differences,
    instruction_set_of,
    worker_config,
)
from llm_engine.planning.host_memory import head_store_bytes, memory_limit_bytes
from llm_engine.planning.sizing import GPU_PROCESS_BYTES
from llm_engine.spec.costs import Calibration
from router.settings import Role

GPU_LABEL = "ray.io/accelerator-type"
SURVEY_TIMEOUT_S = 60.0

NeededAdapters = Callable[[], Collection[Adapter]]  # It lists those that every host must have now.


class Site(NamedTuple):
    """A host's processor, or the GPUs of one worker. The workers of one site share a plan."""

    address: str
    gpu_ids: tuple[str, ...]

    @classmethod
    def of(cls, reservation: Reservation) -> "Site":
        return cls(address_of(reservation.node), reservation.gpu_ids)

    def __str__(self) -> str:
        return f"{self.address} (GPU {', '.join(self.gpu_ids)})" if self.gpu_ids else self.address


class LocalPlans:
    """The plan for a Ray of our own, which covers every worker and each of its GPUs."""

    config: EngineConfig  # of the router, and of the stores on this host

    def __init__(self, settings: ClusterSettings, model: ModelSettings, progress: Progress) -> None:
        self.reservations: dict[Role, list[Reservation]] = {role: [] for role in model.pools}  # made for the plans
        self.needed_adapters: NeededAdapters = lambda: self.config.all_adapters
        self.calibrations: dict[tuple[str, int], Calibration] = {}  # the first, by node id and degree
        self.threads = model.threads
        self._settings, self._model, self._progress = settings, model, progress
        self._degrees: dict[Role, int] = {"prefill": model.engine.prefill_tp, "decode": model.engine.decode_tp}

    async def make(self, hosts: Hosts | None = None, ray_started: Awaitable[None] | None = None) -> None:
        """Plan for the model's first workers, or raise StartError. A cluster that is starting has no `hosts` yet."""
        model = self._model
        others = self._settings.other_parts
        if hosts:
            on_cpu = "cpu" in (model.engine.device, model.engine.attention_backend)
            others = await hosts.others_for_plan(0 if on_cpu else gpus_needed(model.engine, model.max_ranks))
        call = ResolveModel(model.engine, model.chat, model.max_ranks, others)
        self.config = await call.run_in_child(model.engine.model, self._progress, yields=hosts is not None)

    async def release(self) -> None:
        """Give back the places that no worker has taken."""
        for reservations in self.reservations.values():
            while reservations:
                await reservations.pop().release()

    def degree(self, role: Role) -> int:
        """Return the degree of tensor parallelism of this role's workers."""
        return self._degrees[role]

    def new_reservation(self, name: str, role: Role) -> Reservation:
        """Return what a new worker must reserve."""
        config = self.config
        return Reservation(name, self._degrees[role], self._model.placements[role], config.device, config.ranks_per_gpu)

    def store_bytes(self, address: str) -> int | None:
        """Return the largest default size of a store on that host, if it has made a plan."""
        return self.config.store_bytes

    async def config_for(self, reservation: Reservation, host: Host) -> EngineConfig:
        """Return the config of the worker with this reservation, once its host has the model and the adapters."""
        return self.config.on_gpus(reservation.gpu_ids)

    async def add_adapter(self, adapter: Adapter) -> None:
        """Make an adapter of this host's disk cache ready for every worker to load."""
        await PrepareAdapter(self.config, adapter).run_in_child(adapter.name)


class NodePlans(LocalPlans):
    """The plans for a Ray that is joined. The workers are placed first, and then each site plans for itself.

    The host of `up` joins those plans. Unless it has workers too, it reads only the model's tokenizer.
    """

    def __init__(self, settings: ClusterSettings, model: ModelSettings, progress: Progress) -> None:
        super().__init__(settings, model, progress)
        self._options = replace(model.engine, lora=())  # The host of `up` reads adapters, and copies them.
        self._devices: dict[Role, str] = {}
        self._ranks: Counter[Site] = Counter()  # at the start
        self._plans: dict[Site, EngineConfig] = {}
        self._prepared: dict[tuple[str, Site], asyncio.Task[EngineConfig]] = {}  # by node id too
        self._alike = True
        self._may_use_flash = True
        self._first_nodes: set[str] = set()

    async def make(self, hosts: Hosts | None = None, ray_started: Awaitable[None] | None = None) -> None:
        settings, model = self._settings, self._model
        revision = await resolve_revision(self._options, self._progress)
        if ray_started:
            await ray_started
        self._options = replace(self._options, revision=revision)
        await self._place_workers(await hosts.selector() if hosts else {})
        self._progress(f"Reading {self._options.model} on {', '.join(map(str, self._ranks))}")
        await self._plan_sites(hosts)
        plans = {str(site): plan for site, plan in self._plans.items()}
        note = await self._note_on_rounding(plans)
        self._alike = note is None
        config = cluster_config(plans, self._alike)
        config = replace(config, prefill_tp=self._degrees["prefill"], decode_tp=self._degrees["decode"])
        own_bytes = self.store_bytes(ray.util.get_node_ip_address())
        if own_bytes is None:
            own_bytes = head_store_bytes(memory_limit_bytes(settings.memory), settings.other_parts)
        config = replace(config, store_bytes=own_bytes, notes=(*config.notes, *filter(None, [note])))
        options = replace(model.engine, revision=revision)
        self.config = await ResolveFrontend(config, options, model.chat).run_in_child(options.model, self._progress)

    def new_reservation(self, name: str, role: Role) -> Reservation:
        return Reservation(name, self._degrees[role], self._model.placements[role], self._devices[role])

    def store_bytes(self, address: str) -> int | None:
        sizes = (plan.store_bytes for site, plan in self._plans.items() if site.address == address)
        return min((size for size in sizes if size is not None), default=None)

    async def config_for(self, reservation: Reservation, host: Host) -> EngineConfig:
        key = reservation.node["NodeID"], Site.of(reservation)
        task = self._prepared.get(key)
        if task is None or (task.done() and task.exception()):
            task = self._prepared[key] = asyncio.create_task(self._prepare(reservation, host))
        return await asyncio.shield(task)

    async def add_adapter(self, adapter: Adapter) -> None:
        if unfinished := [task for task in self._prepared.values() if not task.done()]:
            await asyncio.wait(unfinished)
        nodes = await asyncio.to_thread(live_nodes)
        ready = ((node_id, task) for (node_id, _), task in self._prepared.items() if node_id in nodes and task.done())
        configs = {node_id: task.result() for node_id, task in ready if not task.exception()}
        await asyncio.gather(*(self._prepare_on(nodes[node_id], each, [adapter]) for node_id, each in configs.items()))

    @property
    def _reserved(self) -> list[Reservation]:
        return [each for reservations in self.reservations.values() for each in reservations]

    async def _place_workers(self, selector: dict[str, str]) -> None:
        """Give each pool the GPUs of its nodes, if they have any, and reserve a place for each worker."""
        model, options = self._model, self._options
        nodes = (await asyncio.to_thread(live_nodes)).values()
        for role, size in model.pools.items():
            has_gpus = any(suits(node, model.placements[role], self._degrees[role], "cuda") for node in nodes)
            fastest = "cuda" if has_gpus and options.attention_backend != "cpu" else "cpu"
            self._devices[role] = fastest if options.device == "auto" else options.device
            self.reservations[role] = [self.new_reservation(f"{role}-{index}", role) for index in range(size)]
        self._progress("Placing the workers")
        await asyncio.gather(*(each.place(selector) for each in self._reserved))
        for each in self._reserved:
            self._ranks[Site.of(each)] += each.degree
            self._first_nodes.add(each.node["NodeID"])

    async def _plan_sites(self, hosts: Hosts | None) -> None:
        first = {Site.of(each): each for each in self._reserved}
        running = {site: await hosts.of(each.node["NodeID"]) for site, each in first.items()} if hosts else {}

        async def plan(sites: list[Site]) -> None:
            growth = self._model.max_ranks / self._model.ranks  # Autoscaling may add workers.
            tasks = (self._plan(first[at], math.ceil(self._ranks[at] * growth), running.get(at)) for at in sites)
            self._plans.update(zip(sites, await asyncio.gather(*tasks), strict=True))

        await plan(list(first))
        # All workers count blocks of one size, and flash-attn alone needs larger ones.
        flash = [site for site, each in self._plans.items() if each.backend == "flash"]
        self._may_use_flash = len(flash) == len(self._plans) and set(self._devices.values()) == {"cuda"}
        if not self._may_use_flash:
            await plan(flash)

    async def _plan(
        self, reservation: Reservation, ranks: int, host: Host | None, like: EngineConfig | None = None
    ) -> EngineConfig:
        """Have a site plan for this many ranks. One that comes late computes `like` the cluster, if it can.

        `host` is None while the cluster starts, when the stores have no sizes yet.
        """
        settings, options, site = self._settings, self._options, Site.of(reservation)
        if site.gpu_ids:
            ranks = reservation.degree
            options = replace(options, device="cuda", prefill_tp=ranks, decode_tp=ranks)
        else:
            ranks = max(ranks, options.prefill_tp, options.decode_tp)
            options = replace(options, device="cpu")
        if like:
            options = replace(options, max_model_len=like.max_model_len)
        on_head = site.address == ray.util.get_node_ip_address()
        others = settings.other_parts if on_head else with_host_stores(settings.stores, settings.store_size_bytes)
        others = (await host.measure()).others if host else others
        beside = sum(n for at, n in self._ranks.items() if at.address == site.address and at.gpu_ids and at != site)
        others = others._replace(size_bytes=others.size_bytes + beside * GPU_PROCESS_BYTES)
        preferred = instruction_set_of(like) if like and self._alike else None
        arguments = options, ranks, others, site.gpu_ids, preferred, self._may_use_flash
        return await run_on(reservation.node, plan_host, *arguments, then_exit=True)

    async def _prepare(self, reservation: Reservation, host: Host) -> EngineConfig:
        site = Site.of(reservation)
        # A node that comes back under the same address may be another machine.
        if not (plan := self._plans.get(site)) or reservation.node["NodeID"] not in self._first_nodes:
            share = self._model.max_ranks / len(await asyncio.to_thread(live_nodes))
            plan = await self._plan(reservation, math.ceil(share), host, like=self.config)
        config = worker_config(str(site), plan, self.config, self._alike)
        needed = self.needed_adapters()  # Some may have been dropped during the planning.
        await self._prepare_on(reservation.node, config, needed)
        return config

    async def _prepare_on(self, node: Node, config: EngineConfig, adapters: Collection[Adapter]) -> None:
        """Fill a node's disk cache for this config. The adapters are sent, so that it needs no folder or hub."""
        needed_ids = [each.id for each in self.needed_adapters()]
        contents = await asyncio.to_thread(lambda: [bytes(stored_adapter(adapter.id)) for adapter in adapters])
        config = replace(config, adapters=tuple(adapters))
        await run_on(node, prepare_host, config, contents, needed_ids, then_exit=True)

    async def _note_on_rounding(self, plans: dict[str, EngineConfig]) -> str | None:
        """Return what to tell the user if workers differ in their arithmetic, now or where they may be placed later."""
        model = self._model
        first = next(iter(plans.values()))
        nodes = [
            node
            for node in (await asyncio.to_thread(live_nodes)).values()
            if any(suits(node, model.placements[r], self._degrees[r], self._devices[r]) for r in self._devices)
        ]
        causes = differences(plans)
        remedy = ""
        if len(set(self._devices.values())) > 1:
            causes = causes or ["one pool is on GPUs"]
        elif first.device == "cuda":
            if len(kinds := {node["Labels"].get(GPU_LABEL, "unknown") for node in nodes}) > 1:
                causes = causes or [f"the GPUs are {', '.join(sorted(kinds))}"]
            if self._degrees["prefill"] != self._degrees["decode"]:
                causes = ["the pools differ in tensor parallelism"]
        elif not model.engine.instruction_set and (own := instruction_set_of(first)):
            found = await _instruction_sets(nodes)
            lacking = sorted(address for address, names in found.items() if own not in names)
            if lacking or len({plan.arithmetic for plan in plans.values()}) > 1:
                causes = causes or [f"a later worker on {', '.join(lacking)} would lack {own}"]
                remedy = f" --instruction-set {common_instruction_set(found.values())} would make them alike."
        if not causes:
            return None
        return (
            f"The workers' arithmetic differs ({'; '.join(causes)}), so promise 1, the same tokens on any route, holds "
            f"only within rounding, and no other cluster or later start hits the KV that they store.{remedy}"
        )


def make_plans(settings: ClusterSettings, model: ModelSettings, progress: Progress) -> LocalPlans:
    """Return a model's plans, which are yet to be made."""
    return (NodePlans if settings.ray_address else LocalPlans)(settings, model, progress)


async def _instruction_sets(nodes: list[Node]) -> dict[str, list[str]]:
    """Ask each host what its processor can run. One that does not answer is checked when a worker is placed there."""
    hosts = {address_of(node): node for node in nodes}
    asks = (asyncio.wait_for(run_on(node, host_instruction_sets), SURVEY_TIMEOUT_S) for node in hosts.values())
    answers = await asyncio.gather(*asks, return_exceptions=True)
    return {address: names for address, names in zip(hosts, answers, strict=True) if isinstance(names, list)}
