"""Repeat the router's metrics in Ray's own export. The router is no Ray process, so the supervisor does it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn

import ray
from ray.util.metrics import Gauge

from cluster.process.ports import join
from cluster.runtime.node_tasks import own_node
from worker_link.rpc import CallError

MIRROR_SHARE = 0.75  # of the time between two of Ray's exports, each of which forgets the values that it has sent
Sample = tuple[str, str, dict[str, str], float]  # name, meaning, labels, value


def export_url() -> str:
    """Return the metrics URL of the Ray agent on this host, to which this process reports."""
    node = own_node()
    return f"http://{join(node['NodeManagerAddress'], node['MetricsExportPort'])}/metrics"


async def mirror_metrics(read: Callable[[], Awaitable[list[Sample]]], show: Callable[[list[Sample]], None]) -> NoReturn:
    """Copy every series as a gauge, buckets too: Ray's histograms would have to be told of each token.

    `show` gets each reading too, on another thread.
    """
    gauges: dict[str, Gauge] = {}
    while True:
        with suppress(CallError):  # the router has logged it, and it is no reason to end the cluster
            samples = await read()
            for name, meaning, labels, value in samples:
                if name not in gauges:
                    gauges[name] = Gauge(name.replace(":", "_"), meaning, tuple(labels))
                gauges[name].set(value, {key: _ascii(text) for key, text in labels.items()})
            await asyncio.to_thread(show, samples)
        await asyncio.sleep(MIRROR_SHARE * ray._config.metrics_report_interval_ms() / 1000)


def _ascii(text: str) -> str:
    """Escape what Ray refuses in a label, such as the é of a model's name."""
    return text.encode("ascii", "backslashreplace").decode()
