"""This module exports the router's measurements to Prometheus, under vLLM's names where they mean the same."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Protocol

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from router.stats.meters import BOUNDS_S, Durations, Meters
from router.stats.status import Status

CONTENT_TYPE = CONTENT_TYPE_PLAIN_0_0_4
Series = Iterable[tuple[Mapping[str, str], float]]


class Measured(Protocol):
    """The metrics read this much of the dispatcher."""

    meters: Meters

    def status(self) -> Status: ...


class Metrics:
    """This collector must be read on the dispatcher's event loop. No label holds anything that a client sent."""

    def __init__(self, dispatcher: Measured, model_name: str) -> None:
        self._dispatcher, self._model = dispatcher, {"model_name": model_name}

    def text(self) -> bytes:
        """Return the body of `/metrics`."""
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        status, meters = self._dispatcher.status(), self._dispatcher.meters
        yield from self._times(meters)
        yield from self._totals(status, meters)
        yield from self._workers(status, meters)
        yield from self._stores(status)

    def _times(self, meters: Meters) -> Iterator[Metric]:
        for name, meaning, durations in (
            ("vllm:time_to_first_token_seconds", "From arrival to the first token.", meters.first_token),
            ("vllm:inter_token_latency_seconds", "Between two tokens of a choice.", meters.token_gap),
            ("vllm:request_time_per_output_token_seconds", "The mean gap of a choice.", meters.per_output_token),
            ("vllm:e2e_request_latency_seconds", "From arrival to the last token.", meters.whole),
            ("vllm:request_queue_time_seconds", "From arrival until workers were chosen.", meters.queue),
            ("vllm:request_prefill_time_seconds", "From then to the first token.", meters.prefill),
            ("clusterctl_handoff_time_seconds", "From then until the decode worker had the KV.", meters.handoff),
        ):
            yield self._histogram(name, meaning, durations)

    def _totals(self, status: Status, meters: Meters) -> Iterator[Metric]:
        counters = status.counters
        for name, meaning, count in (
            ("vllm:prompt_tokens", "Prompt tokens, cached ones too.", counters.prompt_tokens),
            ("vllm:generation_tokens", "Generated tokens.", counters.generated_tokens),
            ("vllm:prefix_cache_queries", "Prompt tokens that were looked up.", counters.prompt_tokens),
            ("vllm:prefix_cache_hits", "Prompt tokens that nobody had to compute.", counters.cached_tokens),
            ("vllm:num_preemptions", "Sequences that had to give up their KV blocks.", counters.preemptions),
            ("clusterctl_requests", "Requests that reached the dispatcher's queue.", counters.requests),
            ("clusterctl_requests_refused", "Refused for lack of room, or at shutdown.", counters.refused),
            ("clusterctl_requests_failed", "Ended by any other error.", counters.failed),
            ("clusterctl_requests_cancelled", "Given up by their clients.", counters.cancelled),
            ("clusterctl_migrations", "Moves to another worker.", counters.migrations),
            ("clusterctl_transferred_tokens", "Loaded in hand-offs and moves.", counters.transferred_tokens),
            ("clusterctl_transferred_bytes", "Loaded in hand-offs and moves.", counters.transferred_bytes),
            ("clusterctl_recomputed_tokens", "Computed a second time.", counters.recomputed_tokens),
            ("clusterctl_task_failures", "Background tasks that failed and were restarted.", counters.task_failures),
        ):
            yield self._counter(name, meaning, [({}, count)])
        reasons = (({"finished_reason": reason}, count) for reason, count in meters.finish_reasons.items())
        yield self._counter("vllm:request_success", "Choices that were finished.", reasons)
        yield self._gauge("clusterctl_requests_queued", "Requests that wait in the router.", [({}, status.queued)])

    def _workers(self, status: Status, meters: Meters) -> Iterator[Metric]:
        workers = [({"worker": worker.id, "role": worker.role}, worker) for worker in status.workers]
        yield self._gauge("vllm:num_requests_running", "In a worker's batch.", ((at, w.running) for at, w in workers))
        yield self._gauge("vllm:num_requests_waiting", "Waiting on a worker.", ((at, w.waiting) for at, w in workers))
        used = ((at, worker.blocks_held / worker.blocks_total) for at, worker in workers)
        yield self._gauge("vllm:kv_cache_usage_perc", "The share of KV blocks that requests hold, up to 1.", used)
        pools = (({"role": role}, sum(w.role == role for w in status.workers)) for role in meters.steps)
        yield self._gauge("clusterctl_workers", "Workers that serve.", pools)
        busy = (({"role": role}, steps.total_s) for role, steps in meters.steps.items())
        yield self._counter("clusterctl_step_seconds", "The time that a pool's workers spent in steps.", busy)
        parts = (({"part": part}, status.bottleneck.part == part) for part in ("prefill", "decode", "store"))
        yield self._gauge("clusterctl_bottleneck", "1 for the part that holds the cluster back.", parts)

    def _stores(self, status: Status) -> Iterator[Metric]:
        stores = [({"tier": f"{number}-{store.kind}"}, store) for number, store in enumerate(status.stores, 1)]
        on_workers = status.counters.cached_tokens - sum(store.hit_tokens for store in status.stores)
        hits = [({"tier": "worker"}, on_workers), *((at, store.hit_tokens) for at, store in stores)]
        yield self._counter("clusterctl_cache_hit_tokens", "Prefix cache hits, by where they were found.", hits)
        sizes = (
            (at | {"use": use}, size_bytes)
            for at, s in stores
            for use, size_bytes in (("leased", s.leased_bytes), ("cached", s.cached_bytes), ("pinned", s.pinned_bytes))
        )
        yield self._gauge("clusterctl_store_bytes", "What a tier holds.", sizes)
        capacities = ((at, store.capacity_bytes) for at, store in stores)
        yield self._gauge("clusterctl_store_capacity_bytes", "What a tier may hold.", capacities)
        yield self._gauge("clusterctl_store_up", "1 if in use.", ((at, s.state == "ready") for at, s in stores))

    def _histogram(self, name: str, meaning: str, durations: Durations) -> Metric:
        family = HistogramMetricFamily(name, meaning, labels=list(self._model))
        buckets = list(zip([*map(floatToGoString, BOUNDS_S), "+Inf"], accumulate(durations.counts), strict=True))
        family.add_metric(list(self._model.values()), buckets, durations.total_s)
        return family

    def _counter(self, name: str, meaning: str, series: Series) -> Metric:
        return self._filled(CounterMetricFamily(name, meaning), f"{name}_total", series)

    def _gauge(self, name: str, meaning: str, series: Series) -> Metric:
        return self._filled(GaugeMetricFamily(name, meaning), name, series)

    def _filled(self, family: Metric, name: str, series: Series) -> Metric:
        for labels, value in series:
            family.add_sample(name, {**self._model, **labels}, float(value))
        return family
