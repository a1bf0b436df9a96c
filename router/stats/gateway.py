"""The gauges by which the endpoint picker of a Kubernetes inference gateway chooses among clusters.

The picker adds nothing up. Of each gauge it takes the first series that matches its selector, which by default is any.
If a gauge is missing, it keeps the value that it read last.
"""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from operator import itemgetter

from prometheus_client.core import GaugeMetricFamily, Metric


@dataclass(frozen=True)
class ModelLoad:
    """One model as a single server, whatever workers and deployments it has."""

    running: int
    waiting: int  # in the router and on the workers
    kv_usage: float  # from 0 to 1
    block_size: int
    num_blocks: int
    adapters: tuple[str, ...]
    is_asleep: bool


class GatewayMetrics:
    """One series of each gauge for each model."""

    def __init__(self, loads: Mapping[str, ModelLoad]) -> None:
        self._loads = loads

    def collect(self) -> Iterator[Metric]:
        for name, meaning, field in (
            ("vllm:num_requests_waiting", "These wait in the router, or on a worker to join its batch.", "waiting"),
            ("vllm:num_requests_running", "These are in a worker's batch.", "running"),
            ("vllm:kv_cache_usage_perc", "Requests hold this share of the fuller pool's blocks, up to 1.", "kv_usage"),
        ):
            family = GaugeMetricFamily(name, meaning, labels=["model_name"])
            values = [(model, getattr(load, field)) for model, load in self._loads.items()]
            # The highest goes first, so that an idle model cannot hide an overloaded one from the picker.
            for model, value in sorted(values, key=itemgetter(1), reverse=True):
                family.add_metric([model], value)
            yield family
        yield self._cache_config()
        yield self._adapters()

    def _cache_config(self) -> Metric:
        labels = ["model_name", "block_size", "num_gpu_blocks"]
        family = GaugeMetricFamily("vllm:cache_config_info", "The labels size the workers' KV caches.", labels=labels)
        for model, load in self._loads.items():
            family.add_metric([model, str(load.block_size), str(load.num_blocks)], 1)
        return family

    def _adapters(self) -> Metric:
        """The picker takes the series with the latest time, and the first of those if they are equal.

        It expects a server with fewer adapters than `max_lora` to load any other. No request can make a cluster do so.
        """
        labels = ["model_name", "max_lora", "running_lora_adapters", "waiting_lora_adapters"]
        family = GaugeMetricFamily("vllm:lora_requests_info", "The labels name the served adapters.", labels=labels)
        now_s = time.time()
        for model, load in sorted(self._loads.items(), key=lambda item: len(item[1].adapters), reverse=True):
            names = ",".join(load.adapters)
            running, waiting = ("", names) if load.is_asleep else (names, "")
            family.add_metric([model, str(len(load.adapters)), running, waiting], now_s)
        return family
