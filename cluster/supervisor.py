"""Start the parts of a cluster side by side, keep them running, and stop them in order."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NoReturn

from cluster.deployments.registry import Deployments
from cluster.deployments.service import DeploymentService
from cluster.hosts.registry import FitsWithout, Hosts
from cluster.hosts.tiers import Tiers
from cluster.plans import LocalPlans, make_plans
from cluster.process.hangs import exit_if_loop_hangs
from cluster.process.ports import check_free, reachable_address
from cluster.process.service import Progress, Service, first_of
from cluster.router_host.calls import ReplaceLostWorker, RouterSetup, WakeDeployment
from cluster.router_host.services import FrontendService, RouterService
from cluster.runtime.actors import WorkerSetup
from cluster.runtime.dashboard import Dashboard
from cluster.runtime.joined_ray import JoinedRay
from cluster.runtime.ray_head import RayHead
from cluster.runtime.ray_metrics import export_url, mirror_metrics
from cluster.settings import ClusterSettings
from cluster.stores import proxy
from cluster.workers.names import WorkerNames
from cluster.workers.node_drain import drain_node
from cluster.workers.pools import PoolServices, WorkerPools
from cluster.workers.worker import WorkerService
from llm_engine.config import Adapter
from llm_engine.parallel.cores import CoreShare
from llm_engine.planning.images import describe_images
from llm_engine.planning.sizing import describe_weights
from llm_engine.spec.background import BackgroundTasks
from llm_engine.spec.errors import StartError
from router.frontend import admin
from worker_link.rpc import CallError, Handler, Result

DISK_CHECK_EVERY_S = 5.0
TIDY_EVERY_S = 0.5
AUTOSCALE_EVERY_S = 1.0


class Supervisor:
    """The owner of Ray, the stores, the router's processes and the deployments. It answers the admin calls.

    It ends no process at the end: whoever runs it kills all its descendants, however it ended.
    """

    deployments: Deployments

    def __init__(self, settings: ClusterSettings, progress: Progress, note: Progress) -> None:
        self._settings, self._progress, self._tell_user = settings, progress, note
        self._dashboard = Dashboard(settings.log_folder)
        # Ray opens its folder to everyone, so it gets one inside our private one.
        own_ray = RayHead(settings.run_folder / "ray", settings.dashboard_port)
        self._ray = JoinedRay(settings.ray_address, settings.allow_no_key) if settings.ray_address else own_ray
        self._stopping = False
        self._background = BackgroundTasks()
        self._disk_fault: str | None = None
        frontend = settings.frontend
        scheme = "https" if frontend.tls_cert else "http"
        self.endpoints = {
            "grpc": reachable_address(frontend.host, frontend.grpc_port),
            "http": f"{scheme}://{reachable_address(frontend.host, frontend.http_port)}",
        }
        if frontend.metrics_port:
            self.endpoints["metrics"] = f"{scheme}://{reachable_address(frontend.host, frontend.metrics_port)}/metrics"

    async def start(self, handlers: Sequence[Handler]) -> None:
        """Return once every part serves, or raise StartError. `handlers` answer the calls that take `up`'s options."""
        settings = self._settings
        ray_started = asyncio.create_task(self._ray.start(settings.start_timeout_s))
        all_plans = [make_plans(settings, model, self._progress) for model in settings.models]
        for model, plans in zip(settings.models, all_plans, strict=True):
            self._progress(f"Starting Ray and reading {model.engine.model}")
            await plans.make(ray_started=ray_started)
            prefix = f"{model.name}: " if len(all_plans) > 1 else ""
            images = [f"Images: {describe_images(plans.config)}"] if plans.config.vision else []
            for note in (f"Weights: {describe_weights(plans.config)}", *images, *plans.config.notes):
                self._note(prefix + note)
        self._progress("Starting the store")
        self._tiers = Tiers(settings, all_plans, self._note, self._background)
        await self._tiers.start()
        self._create_parts(all_plans, [*self._handlers(), *handlers])
        parts = [part.start() for part in (self._router, *self._frontends)]
        await asyncio.gather(*parts, self._start_workers(ray_started))
        self._ray_metrics = await asyncio.to_thread(export_url)
        self.endpoints["dashboard"] = self._ray.dashboard_url
        check_free(settings.frontend.host, settings.frontend.grpc_port, "--grpc-port")
        check_free(settings.frontend.host, settings.frontend.http_port, "--http-port")
        if settings.frontend.metrics_port:
            check_free(settings.frontend.host, settings.frontend.metrics_port, "--metrics-port")
        await asyncio.gather(*(frontend.listen() for frontend in self._frontends))
        self._router.supervised = True

    async def serve(self, stop: Awaitable[object], full_disk: Callable[[], str | None]) -> None:
        """Return after an orderly stop, or raise StartError if Ray is lost.

        Parts that die during the stop still come back, for the streams that are left. `full_disk` returns a message
        while the disk of the logs is full.
        """
        exit_if_loop_hangs()
        start, deployments = self._background.start, self.deployments
        start("export metrics to Ray", lambda: mirror_metrics(self._router.metrics, self._dashboard.show_metrics))
        start("watch the state disk", lambda: self._watch_disk(full_disk))
        start("drop unused adapters", lambda: _repeat(deployments.drop_unused_adapters, TIDY_EVERY_S))
        start("release unused models", lambda: _repeat(deployments.release_unused, TIDY_EVERY_S))
        start("autoscale", lambda: _repeat(self._autoscale, AUTOSCALE_EVERY_S))
        services: list[Service] = [self._router, *self._frontends, *self._tiers.own]
        await first_of(self._stop_after(stop), self._ray_lost(), *(part.keep_running(self._note) for part in services))

    @asynccontextmanager
    async def changing(self) -> AsyncIterator[Deployments]:
        """Give the deployments to one change of their names at a time."""
        async with self.deployments.changing:
            yield self._changeable()

    def _note(self, text: str) -> None:
        self._tell_user(text)
        self._dashboard.report_event(text)

    def _create_parts(self, all_plans: Sequence[LocalPlans], handlers: Sequence[Handler]) -> None:
        """Create the router's services, the hosts and the first deployments. This starts none of them."""
        settings, specs, host_stores = self._settings, self._tiers.specs, self._tiers.of_other_hosts
        secret = secrets.token_hex(32)  # of the links between router and workers
        folders = str(settings.log_folder), str(settings.run_folder)
        setup = RouterSetup(settings.frontend, specs, settings.cache, secret, *folders, tuple(host_stores))
        shared = setup, lambda: self.deployments.catalog(), handlers, settings.start_timeout_s
        self._router = RouterService(*shared)
        self._frontends = [FrontendService(index, *shared) for index in range(settings.frontend.processes)]
        board = settings.run_folder / "cores"
        CoreShare.create_board(board)
        worker_setup = WorkerSetup(specs, secret, board, settings.log_folder, settings.worker_timeout_s)
        self._hosts = Hosts(settings, worker_setup, host_stores, self._background, self._free_room)
        services = PoolServices(self._hosts, self._router, WorkerNames(), settings.start_timeout_s)
        self.deployments = Deployments(settings, services, self._frontends, self._note)
        for model, plans in zip(settings.models, all_plans, strict=True):
            self.deployments.create(model, plans).stage = "current"

    async def _start_workers(self, ray_started: Awaitable[None]) -> None:
        self._progress("Starting Ray and the router")
        await ray_started
        await asyncio.to_thread(self._dashboard.open)
        await self._hosts.find_own()
        for deployment in self.deployments.all:
            await deployment.start(self._progress)
        for deployment in self.deployments.all:  # A later model may have taken room from its KV caches.
            await deployment.report_start()

    def _handlers(self) -> list[Handler]:
        def scale(call: admin.ScalePools) -> Awaitable[Any]:
            return self._changeable().find(call.model).pools.scale(call.prefill, call.decode)

        return [
            admin.DescribeProcesses.handled_by(lambda _: self._describe()),
            admin.DrainWorker.handled_by(lambda call: self._drain(call.worker_id)),
            admin.DrainNode.handled_by(lambda call: self._drain_node(call.node)),
            admin.ScalePools.handled_by(scale),
            admin.RollBackModel.handled_by(lambda call: self._roll_back(call.name)),
            admin.RemoveModel.handled_by(lambda call: self._remove_model(call.name)),
            admin.AddAdapter.handled_by(self._add_adapter),
            admin.RemoveAdapter.handled_by(lambda call: self._remove_adapter(call.name)),
            ReplaceLostWorker.handled_by(self._replace_lost_worker),
            WakeDeployment.handled_by(lambda call: self._wake(call.deployment_id)),
            *(call_class.handled_by(self._call_store) for call_class in proxy.STORE_CALLS),
        ]

    async def _watch_disk(self, full_disk: Callable[[], str | None]) -> NoReturn:
        while True:
            fault = await asyncio.to_thread(full_disk)
            if fault and not self._disk_fault:
                self._note(f"Logs and pins cannot be written: {fault}")
            self._disk_fault = fault
            await asyncio.sleep(DISK_CHECK_EVERY_S)

    async def _autoscale(self) -> None:
        """Have each model decide once, side by side, since one may take long to start a worker."""
        for each in self.deployments.current:
            if each.autoscaler and each.pools.steady and not self._stopping:
                self._background.start("autoscale", partial(each.autoscaler.step, time.monotonic()))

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
        current = self.deployments.current
        unavailable = [f" {each.name}" if len(current) > 1 else "" for each in current if each.state == "unavailable"]
        serves = len(unavailable) < len(current)
        return {
            "model": current[0].config.name,
            "engine": _engine(current[0]),
            "state": "stopping" if self._stopping else "serving" if serves else "unavailable",
            "endpoints": self.endpoints | {"ray_metrics": self._ray_metrics},
            "degraded": [
                *filter(None, [self._disk_fault]),
                *(f"no worker serves{name}, so requests wait for one or time out" for name in unavailable),
                *(f"{frontend.name} is being replaced" for frontend in self._frontends if not frontend.serving),
            ],
            "supervisor": {"task_failures": dict(self._background.failures)},
            "router": self._router.describe(),
            "frontends": [frontend.describe() for frontend in self._frontends],
            "models": [each.describe() | {"engine": _engine(each)} for each in current],
            "workers": [worker for each in self.deployments.all for worker in each.describe_workers()],
            "stores": self._tiers.describe(self._hosts.own.address),
        }

    def _changeable(self) -> Deployments:
        if self._stopping:
            raise CallError("the cluster is stopping")
        return self.deployments

    def _all_pools(self) -> list[WorkerPools]:
        return [each.pools for each in self.deployments.all]

    def _find_worker(self, name: str) -> tuple[WorkerPools, WorkerService] | None:
        return next(((pools, worker) for pools in self._all_pools() if (worker := pools.find(name))), None)

    async def _drain(self, name: str) -> None:
        self._changeable()
        if not (found := self._find_worker(name)):
            names = ", ".join(worker.name for pools in self._all_pools() for worker in pools.workers)
            raise CallError(
                f"there is no worker {name!r}; " + (f"choose from {names}" if names else "every model sleeps")
            )
        await found[0].drain(name)

    async def _drain_node(self, node: str) -> list[str]:
        async with self.changing():
            return await drain_node(node, self._hosts, self._all_pools)

    async def _roll_back(self, name: str) -> dict[str, Any]:
        async with self.changing() as deployments:
            return (await deployments.roll_back(name)).describe()

    async def _remove_model(self, name: str) -> None:
        async with self.changing() as deployments:
            removed = [deployments.find(name).name]
            await deployments.switch(await deployments.prepare([], removed), removed)

    async def _add_adapter(self, call: admin.AddAdapter) -> tuple[str, Adapter]:
        async with self.changing() as deployments:
            return await deployments.add_adapter(call.name, call.source, call.model)

    async def _remove_adapter(self, name: str) -> None:
        async with self.changing() as deployments:
            await deployments.remove_adapter(name)

    async def _wake(self, deployment_id: str) -> None:
        if deployment := next((each for each in self.deployments.all if each.id == deployment_id), None):
            await deployment.wake()

    async def _free_room(self, host: str, fits_without: FitsWithout) -> bool:
        return await self.deployments.free_room(host, fits_without)

    async def _call_store(self, call: proxy.StoreCall[Result]) -> Result:
        return await self._tiers.of_other_hosts[call.tier].call(call)

    def _replace_lost_worker(self, call: ReplaceLostWorker) -> None:
        if found := self._find_worker(call.worker_id):
            found[1].replace(call.cause)


async def _repeat(step: Callable[[], Awaitable[None]], every_s: float) -> NoReturn:
    while True:
        await asyncio.sleep(every_s)
        await step()


def _engine(deployment: DeploymentService) -> dict[str, Any]:
    return {name: getattr(deployment.config, name) for name in ("path", "quantization", "weight_bytes")}
