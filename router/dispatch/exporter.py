"""Turn the state of the dispatchers into the series of `/metrics` that name no tenant."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from math import inf

from router.dispatch.dispatcher import Dispatcher
from router.dispatch.worker import AttachedWorker
from router.stats.gateway import GatewayMetrics, ModelLoad
from router.stats.metrics import Collector, Health, ModelMetrics, metrics_text
from router.stats.status import Status

Deployments = Sequence[Dispatcher]
"""The dispatchers of one model's name, the current one first."""
KEEP_TEXT_S = 1.0


class Exporter:
    """The routing process's part of `/metrics`, for the HTTP port and for the metrics port."""

    def __init__(
        self, by_model: Callable[[], Mapping[str, Deployments]], status_of: Callable[[Deployments], Status]
    ) -> None:
        self._by_model, self._status_of = by_model, status_of
        self._kept_text, self._kept_at_s = b"", -inf

    def collectors(self, tenant: str) -> list[Collector]:
        """Return every series as it is now. `tenant` is that of the key which asks."""
        return [self._gateway_metrics(), *self._model_metrics(tenant)]

    def gateway_text(self) -> bytes:
        """Return the gateway's gauges as they are now, and the other series as they were up to KEEP_TEXT_S ago.

        A gateway asks twenty times a second, and the others are nearly all of the cost. They are kept here, and not in
        each frontend, so that no counter falls from one scrape to the next.
        """
        now_s = asyncio.get_running_loop().time()
        if now_s - self._kept_at_s >= KEEP_TEXT_S:
            self._kept_text, self._kept_at_s = metrics_text(self._model_metrics(tenant=None)), now_s
        return metrics_text([self._gateway_metrics()]) + self._kept_text

    def _gateway_metrics(self) -> GatewayMetrics:
        return GatewayMetrics({name: _load(deployments) for name, deployments in self._by_model().items()})

    def _model_metrics(self, tenant: str | None) -> list[ModelMetrics]:
        return [
            ModelMetrics(
                name,
                self._status_of(deployments),
                deployments[0].context.totals.whole()[1],
                _health(deployments[0]),
                own_queued=None if tenant is None else sum(each.queued_of(tenant) for each in deployments),
                is_first=place == 0,
            )
            for place, (name, deployments) in enumerate(self._by_model().items())
        ]


def _health(dispatcher: Dispatcher) -> Health | None:
    """A model that is being added or removed has none."""
    return Health(dispatcher.ready, len(dispatcher.registry.absent)) if dispatcher.deployment.is_current else None


def _load(deployments: Deployments) -> ModelLoad:
    """Count the requests of all the deployments, and the room of the one that gets new requests."""
    reports = [worker.report for each in deployments for worker in each.registry.workers.values()]
    queued = sum(each.num_waiting for each in deployments)
    deployment, registry = deployments[0].deployment, deployments[0].registry
    workers = registry.ready or list(registry.workers.values())
    has_no_room = deployment.is_current and not deployments[0].ready
    return ModelLoad(
        running=sum(report.running for report in reports),
        waiting=queued + sum(report.waiting for report in reports),
        kv_usage=1.0 if has_no_room else _fuller_pool_usage(workers),
        block_size=deployment.config.layout.block_size,
        num_blocks=sum(worker.total_blocks for worker in workers),
        adapters=tuple(adapter.name for adapter in deployment.config.adapters),
        is_asleep=deployment.is_asleep,
    )


def _fuller_pool_usage(workers: Sequence[AttachedWorker]) -> float:
    """A request needs room in both pools, so their mean would hide that one is full."""
    usage = 0.0
    for role in ("prefill", "decode"):
        pool = [worker for worker in workers if worker.works_as == role]
        if total_blocks := sum(worker.total_blocks for worker in pool):
            usage = max(usage, sum(worker.report.blocks_held for worker in pool) / total_blocks)
    return usage
