"""Starts the parts of a cluster side by side, keeps them running, and stops them in order."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, NoReturn

import ray

from cluster.actors import WorkerSetup
from cluster.peer import CallError, Handlers
from cluster.placement import check_room
from cluster.planner import resolve_model
from cluster.ports import reachable_address
from cluster.ray_head import RayHead
from cluster.ray_metrics import export_url, mirror_metrics
from cluster.router_service import RouterService, RouterSetup
from cluster.service import Service, first_of
from cluster.settings import ClusterSettings
from cluster.store_servers import plan_stores
from cluster.stores import StoreService
from cluster.workers import Worker
from llm_engine.cores import CoreShare
from llm_engine.spec.config import EngineConfig
from llm_engine.spec.errors import StartError


class Supervisor:
    """It ends no process at the end: whoever runs it kills all its descendants, however it ended."""

    def __init__(self, settings: ClusterSettings, progress: Callable[[str], None], note: Callable[[str], None]) -> None:
        self._settings, self._progress, self._note = settings, progress, note
        # Ray opens its folder to everyone, so it gets one inside our private one.
        self._ray = RayHead(settings.run_folder / "ray", settings.dashboard_port)
        self._secret = secrets.token_hex(32)  # of the links between router and workers
        self._workers: dict[str, Worker] = {}
        self._state = "serving"
        front = settings.front
        self.endpoints = {
            "grpc": reachable_address(front.host, front.grpc_port),
            "http": ("https://" if front.tls_cert else "http://") + reachable_address(front.host, front.http_port),
            "dashboard": f"http://127.0.0.1:{settings.dashboard_port}",
        }

    async def start(self) -> EngineConfig:
        """Returns once every part serves; raises StartError."""
        settings = self._settings
        self._progress(f"Starting Ray and reading {settings.engine.model}")
        ray_started = asyncio.create_task(self._ray.start(settings.start_timeout_s))
        self._config = await resolve_model(settings.engine, settings.ranks, self._progress)
        for note in self._config.notes:
            self._note(note)
        await self._start_stores()
        specs = tuple(service.store.spec for service in self._stores)
        dispatch = replace(settings.dispatch, kv_shards=self._config.kv_shards)
        setup = RouterSetup(self._config, dispatch, settings.front, specs, self._secret, str(settings.log_folder))
        handlers: Handlers = {"describe": self._describe, "drain": self._drain, "lost": self._lost}
        self._router = RouterService(setup, handlers, settings.start_timeout_s)
        board = settings.run_folder / "cores"
        CoreShare.create_board(board)
        worker_setup = WorkerSetup(
            self._config, specs, self._secret, settings.threads, board, settings.log_folder, dispatch.worker_timeout_s
        )
        await asyncio.gather(self._router.start(), self._start_workers(ray_started, worker_setup))
        self._ray_metrics = await asyncio.to_thread(export_url)
        await self._router.listen()
        return self._config

    async def serve(self, stop: Awaitable[object]) -> None:
        """Returns after an orderly stop. Parts that die meanwhile still come back, for the streams that are left."""
        services: list[Service] = [self._router, *self._stores, *self._workers.values()]
        chores = self._ray_lost(), mirror_metrics(self._router.metrics)
        await first_of(self._stop_after(stop), *chores, *(part.keep_running(self._note) for part in services))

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
        )
        self._stores = [StoreService(store, settings.start_timeout_s) for store in stores]
        await asyncio.gather(*(service.start() for service in self._stores))
        for store in stores:
            self._note(f"Store {store.spec.kind}: {self._capacity(store.spec.capacity_bytes)}")

    async def _start_workers(self, ray_started: Awaitable[None], setup: WorkerSetup) -> None:
        self._progress("Starting Ray and the router")
        await ray_started
        places = [(f"{role}-{index}", role) for role, count in self._settings.pools.items() for index in range(count)]
        check_room(self._settings.ranks, setup.config.device, ray.cluster_resources())
        slot = 0
        for name, role in places:
            self._workers[name] = Worker(name, role, slot, setup, self._router, self._settings.start_timeout_s)
            slot += setup.degree(role)
        self._progress("Loading the model in " + ", ".join(self._workers))
        await asyncio.gather(*(worker.start() for worker in self._workers.values()))
        pool_bytes = setup.config.num_blocks * setup.config.layout.block_bytes
        self._note(
            f"Each worker's pool: {self._capacity(pool_bytes)}; a request may have {setup.config.max_model_len:,}"
        )

    def _capacity(self, size_bytes: int) -> str:
        return f"{size_bytes / 2**20:,.0f} MiB, room for {size_bytes // self._config.layout.token_bytes:,} tokens"

    async def _stop_after(self, stop: Awaitable[object]) -> None:
        await stop
        self._state = "stopping"
        delay_s, grace_s = self._settings.shutdown_delay_s, self._settings.shutdown_grace_s
        self._note(f"Stopping; any running requests have up to {delay_s + grace_s:g} s to finish")
        await self._router.shut_down(delay_s, grace_s)

    async def _ray_lost(self) -> NoReturn:
        raise StartError(f"Ray's {await self._ray.lost()} ended, and the cluster with it; start it again")

    async def _describe(self) -> dict[str, Any]:
        return {
            "model": self._config.model,
            "state": self._state,
            "endpoints": self.endpoints | {"ray_metrics": self._ray_metrics},
            "router": self._router.describe(),
            "workers": [worker.describe() for worker in self._workers.values()],
            "stores": [store.describe() for store in self._stores],
        }

    async def _drain(self, worker_id: str) -> None:
        if worker_id not in self._workers:
            raise CallError(f"there is no worker {worker_id!r}; choose from {', '.join(self._workers)}")
        await self._workers[worker_id].drain()

    async def _lost(self, worker_id: str, cause: str) -> None:
        self._workers[worker_id].dismiss(cause)
