"""Start the parts of a cluster side by side, keep them running, and stop them in order."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, NoReturn
from urllib.parse import urlsplit

from cluster.adapters import AdapterRegistry
from cluster.hosts.registry import Hosts
from cluster.hosts.stores import HostStore, other_hosts
from cluster.plans import LocalPlans, NodePlans
from cluster.process.hangs import exit_if_loop_hangs
from cluster.process.ports import check_free, reachable_address
from cluster.process.service import Service, first_of
from cluster.router_host.calls import ReplaceLostWorker, RouterSetup
from cluster.router_host.services import FrontendService, RouterService
from cluster.runtime.actors import WorkerSetup
from cluster.runtime.joined_ray import JoinedRay
from cluster.runtime.node_tasks import Node, address_of
from cluster.runtime.ray_head import RayHead
from cluster.runtime.ray_metrics import export_url, mirror_metrics
from cluster.settings import ClusterSettings
from cluster.stores import proxy
from cluster.stores.servers import capacity_on_host, plan_stores
from cluster.stores.service import StoreService
from cluster.workers.autoscaling import Autoscaler
from cluster.workers.pools import WorkerPools
from cluster.workers.resizing import usable_targets
from cluster.workers.worker import WorkerService
from kv_store.spec import StoreSpec
from llm_engine.config import Adapter, EngineConfig
from llm_engine.parallel.cores import CoreShare
from llm_engine.planning.sizing import describe_weights
from llm_engine.spec.background import BackgroundTasks
from llm_engine.spec.errors import StartError
from router.frontend import admin
from router.stats.recent import Recent
from worker_link.rpc import CallError, Result

DISK_CHECK_EVERY_S = 5.0


class Supervisor:
    """The owner of Ray, the stores, the router's processes and the workers. It answers the admin calls.

    It ends no process at the end: whoever runs it kills all its descendants, however it ended.
    """

    def __init__(self, settings: ClusterSettings, progress: Callable[[str], None], note: Callable[[str], None]) -> None:
        self._settings, self._progress, self._note = settings, progress, note
        # Ray opens its folder to everyone, so it gets one inside our private one.
        own_ray = RayHead(settings.run_folder / "ray", settings.dashboard_port)
        self._ray = JoinedRay(settings.ray_address, settings.allow_no_key) if settings.ray_address else own_ray
        self._secret = secrets.token_hex(32)  # of the links between router and workers
        self._stopping = False
        self._background = BackgroundTasks()
        self._disk_fault: str | None = None
        frontend = settings.frontend
        scheme = "https" if frontend.tls_cert else "http"
        self.endpoints = {
            "grpc": reachable_address(frontend.host, frontend.grpc_port),
            "http": f"{scheme}://{reachable_address(frontend.host, frontend.http_port)}",
        }

    async def start(self) -> EngineConfig:
        """Return the engine's config once every part serves, or raise StartError."""
        settings = self._settings
        self._progress(f"Starting Ray and reading {settings.engine.model}")
        ray_started = asyncio.create_task(self._ray.start(settings.start_timeout_s))
        plans_class = NodePlans if settings.ray_address else LocalPlans
        self._plans = plans_class(settings, self._progress, lambda: self._adapters.needed())
        await self._plans.make(ray_started)
        self._config = self._plans.config
        targets = usable_targets(settings.autoscaling, bool(self._config.pooling))
        self._settings = replace(settings, autoscaling=targets)
        self._note(f"Weights: {describe_weights(self._config)}")
        for note in self._config.notes:
            self._note(note)
        await self._start_stores()
        specs = tuple(tier.spec for tier in self._tiers)
        dispatch = replace(settings.dispatch, kv_shards=self._config.kv_shards)
        folders = str(settings.log_folder), str(settings.run_folder)
        proxied = tuple(self._host_stores)
        setup = RouterSetup(self._config, dispatch, settings.frontend, specs, self._secret, *folders, proxied)
        handlers = [
            admin.DescribeProcesses.handled_by(lambda _: self._describe()),
            admin.DrainWorker.handled_by(lambda call: self._changeable_pools().drain(call.worker_id)),
            admin.DrainNode.handled_by(lambda call: self._changeable_pools().drain_node(call.node)),
            admin.ScalePools.handled_by(lambda call: self._changeable_pools().scale(call.prefill, call.decode)),
            admin.AddAdapter.handled_by(lambda call: self._add_adapter(call.name, call.source)),
            admin.RemoveAdapter.handled_by(lambda call: self._remove_adapter(call.name)),
            ReplaceLostWorker.handled_by(self._replace_lost_worker),
            *(call_class.handled_by(self._call_store) for call_class in proxy.STORE_CALLS),
        ]
        self._router = RouterService(setup, handlers, settings.start_timeout_s)
        self._frontends = [
            FrontendService(index, setup, handlers, settings.start_timeout_s)
            for index in range(settings.frontend.processes)
        ]
        self._adapters = AdapterRegistry(
            self._config, settings.frontend.served_model_names, self._router, self._frontends
        )
        board = settings.run_folder / "cores"
        CoreShare.create_board(board)
        worker_setup = WorkerSetup(
            self._config, specs, self._secret, settings.threads, board, settings.log_folder, dispatch.worker_timeout_s
        )
        parts = [part.start() for part in (self._router, *self._frontends)]
        await asyncio.gather(*parts, self._start_workers(ray_started, worker_setup))
        if objectives := await self._router.objectives():
            self._note(f"Objectives: {objectives.summary}")
        self._ray_metrics = await asyncio.to_thread(export_url)
        self.endpoints["dashboard"] = self._ray.dashboard_url
        check_free(settings.frontend.host, settings.frontend.grpc_port, "--grpc-port")
        check_free(settings.frontend.host, settings.frontend.http_port, "--http-port")
        await asyncio.gather(*(frontend.listen() for frontend in self._frontends))
        self._router.supervised = True
        return self._config

    async def serve(self, stop: Awaitable[object], full_disk: Callable[[], str | None]) -> None:
        """Return after an orderly stop, or raise StartError if Ray is lost.

        Parts that die during the stop still come back, for the streams that are left. `full_disk` returns a message
        while the disk of the logs is full.
        """
        exit_if_loop_hangs()
        self._background.start("export metrics to Ray", lambda: mirror_metrics(self._router.metrics))
        self._background.start("watch the state disk", lambda: self._watch_disk(full_disk))
        self._background.start("drop unused adapters", self._adapters.maintain)
        if targets := self._settings.autoscaling:
            self._background.start("autoscale", Autoscaler(targets, self._pools, self._recent, self._note).run)
        services: list[Service] = [self._router, *self._frontends, *self._stores]
        await first_of(self._stop_after(stop), self._ray_lost(), *(part.keep_running(self._note) for part in services))

    async def _watch_disk(self, full_disk: Callable[[], str | None]) -> NoReturn:
        while True:
            fault = await asyncio.to_thread(full_disk)
            if fault and not self._disk_fault:
                self._note(f"Logs and pins cannot be written: {fault}")
            self._disk_fault = fault
            await asyncio.sleep(DISK_CHECK_EVERY_S)

    async def _start_stores(self) -> None:
        settings = self._settings
        self._progress("Starting the store")
        stores = await asyncio.to_thread(
            plan_stores,
            settings.stores,
            settings.store_size_bytes,
            self._config,
            settings.run_folder,
            settings.store_password,
            self._config.store_bytes,
        )
        self._stores = [StoreService(store, settings.start_timeout_s) for store in stores]
        await asyncio.gather(*(service.start() for service in self._stores))
        for store in stores:
            self._note(f"Store {store.spec.kind}: {self._capacity(store.spec.capacity_bytes)}")
        # Router and workers know a tier by its index, so the hosts that can have one are fixed here.
        nodes = await asyncio.to_thread(other_hosts) if settings.ray_address else []
        self._tiers: list[StoreService | HostStore] = []
        for text, service in zip(settings.stores, self._stores, strict=True):
            self._tiers.append(service)
            if service.spec.owned and service.spec.kind == "vineyard":
                self._tiers += [self._host_store(text, service.spec, node) for node in nodes]
        self._host_stores = {index: tier for index, tier in enumerate(self._tiers) if isinstance(tier, HostStore)}

    def _host_store(self, text: str, spec: StoreSpec, node: Node) -> HostStore:
        """Return another host's tier of this `--store`. Unless that host has made a plan, it has this host's size."""
        settings = self._settings
        if (max_bytes := self._plans.store_bytes(address_of(node))) is not None:
            size_bytes = capacity_on_host(text, settings.store_size_bytes, self._config, max_bytes)
            spec = replace(spec, capacity_bytes=size_bytes)
        return HostStore(spec, node, self._note, self._background, settings.start_timeout_s)

    async def _start_workers(self, ray_started: Awaitable[None], setup: WorkerSetup) -> None:
        self._progress("Starting Ray and the router")
        await ray_started
        self._hosts = Hosts(setup, self._host_stores, self._background)
        self._pools = WorkerPools(self._settings, self._hosts, self._plans, self._router, self._note)
        await self._pools.start(self._progress)
        blocks = {each.name: each.tp_group.config.num_blocks for each in self._pools.workers if each.tp_group.config}
        layout = setup.config.layout
        longest = f"a request may have {setup.config.max_model_len:,}"
        for size in dict.fromkeys(blocks.values()):
            names = [name for name in blocks if blocks[name] == size]
            cache = f"{'int8 ' if layout.int8 else ''}KV cache"
            whose = f"Each worker's {cache}" if len(names) == len(blocks) else f"The {cache} of {', '.join(names)}"
            self._note(f"{whose}: {self._capacity(size * layout.block_bytes)}; {longest}")

    def _capacity(self, size_bytes: int) -> str:
        layout = self._config.layout
        room = f"{size_bytes / 2**20:,.0f} MiB, room for {size_bytes // layout.token_bytes:,} tokens"
        state_tokens = layout.state_blocks * layout.block_size
        return f"{room}, less {state_tokens:,} for each recurrent state" if state_tokens else room

    async def _stop_after(self, stop: Awaitable[object]) -> None:
        await stop
        self._stopping = True
        delay_s, grace_s = self._settings.shutdown_delay_s, self._settings.shutdown_grace_s
        self._note(f"Stopping; any running requests have up to {delay_s + grace_s:g} s to finish")
        await asyncio.gather(*(frontend.shut_down(delay_s, grace_s) for frontend in self._frontends))
        await self._router.shut_down()

    async def _ray_lost(self) -> NoReturn:
        raise StartError(f"Ray's {await self._ray.lost()} ended, and the cluster with it; start it again")

    def _describe(self) -> dict[str, Any]:
        serves = any(worker.state == "ready" for worker in self._pools.workers)
        return {
            "model": self._config.name,
            "engine": {name: getattr(self._config, name) for name in ("path", "quantization", "weight_bytes")},
            "state": "stopping" if self._stopping else "serving" if serves else "unavailable",
            "endpoints": self.endpoints | {"ray_metrics": self._ray_metrics},
            "degraded": [
                *filter(None, [self._disk_fault]),
                *([] if serves else ["no worker serves, so requests wait for one or time out"]),
                *(f"{frontend.name} is being replaced" for frontend in self._frontends if not frontend.serving),
            ],
            "supervisor": {"task_failures": dict(self._background.failures)},
            "router": self._router.describe(),
            "frontends": [frontend.describe() for frontend in self._frontends],
            "workers": [worker.describe() for worker in sorted(self._pools.workers, key=_in_pool_order)],
            "stores": [
                {"host": urlsplit(tier.spec.url).hostname or self._hosts.own.address} | tier.describe()
                for tier in self._tiers
            ],
        }

    async def _call_store(self, call: proxy.StoreCall[Result]) -> Result:
        return await self._host_stores[call.tier].call(call)

    async def _recent(self) -> Recent | None:
        return None if self._stopping else await self._router.recent()

    def _changeable_pools(self) -> WorkerPools:
        if self._stopping:
            raise CallError("the cluster is stopping")
        return self._pools

    async def _add_adapter(self, name: str, source: str) -> Adapter:
        adapter = await self._adapters.add(name, source, self._plans.add_adapter)
        self._note(f"Serving the adapter {name}")
        return adapter

    async def _remove_adapter(self, name: str) -> None:
        await self._adapters.remove(name)
        self._note(f"No longer serving the adapter {name}")

    def _replace_lost_worker(self, call: ReplaceLostWorker) -> None:
        if worker := self._pools.find(call.worker_id):
            worker.replace(call.cause)


def _in_pool_order(worker: WorkerService) -> tuple[bool, int, str]:
    return worker.role != "prefill", len(worker.name), worker.name
