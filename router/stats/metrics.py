"""Export the router's measurements to Prometheus, under vLLM's names where they mean the same."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from types import SimpleNamespace
from typing import NamedTuple, Protocol

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from router.stats.meters import BOUNDS_S, Durations, Meters
from router.stats.status import Status, limits_s
from router.stats.tenants import TenantMeters

CONTENT_TYPE = CONTENT_TYPE_PLAIN_0_0_4
Series = Iterable[tuple[Mapping[str, str], float]]
_BOUNDS = [floatToGoString(bound_s) for bound_s in BOUNDS_S]


class Collector(Protocol):
    def collect(self) -> Iterator[Metric]: ...


class Health(NamedTuple):
    """How a model's current deployment stands."""

    is_ready: bool
    workers_missing: int


class _ModelSeries:
    """Series that all have the model's name as a label. No label holds anything that a client sent."""

    def __init__(self, model_name: str) -> None:
        self._model = {"model_name": model_name}

    def _histogram(
        self, name: str, meaning: str, series: Iterable[tuple[Mapping[str, str], Durations]], stride: int = 1
    ) -> Metric:
        """With a `stride` of 2, every second bound is left out."""
        family = HistogramMetricFamily(name, meaning)
        for labels, durations in series:
            labels = {**self._model, **labels}
            *counts, total = accumulate(durations.counts)
            for bound, count in (*zip(_BOUNDS[::stride], counts[::stride], strict=True), ("+Inf", total)):
                family.add_sample(f"{name}_bucket", labels | {"le": bound}, count)
            family.add_sample(f"{name}_count", labels, total)
            family.add_sample(f"{name}_sum", labels, durations.total_s)
        return family

    def _counter(self, name: str, meaning: str, series: Series) -> Metric:
        return self._filled(CounterMetricFamily(name, meaning), f"{name}_total", series)

    def _gauge(self, name: str, meaning: str, series: Series) -> Metric:
        return self._filled(GaugeMetricFamily(name, meaning), name, series)

    def _filled(self, family: Metric, name: str, series: Series) -> Metric:
        for labels, value in series:
            family.add_sample(name, {**self._model, **labels}, float(value))
        return family


def merge_families(collectors: Iterable[Collector]) -> list[Metric]:
    """Return one family for each name, with the series of every model, as Prometheus requires."""
    families: dict[str, Metric] = {}
    for collector in collectors:
        for family in collector.collect():
            if (first := families.setdefault(family.name, family)) is not family:
                first.samples += family.samples
    return list(families.values())


def metrics_text(collectors: Iterable[Collector]) -> bytes:
    """Return a part of the body of `/metrics`."""
    return generate_latest(SimpleNamespace(collect=lambda: merge_families(collectors)))


class TenantMetrics(_ModelSeries):
    """The series of some tenants on one model. A frontend makes them, since there may be thousands."""

    def __init__(self, tenants: Mapping[str, TenantMeters], model_name: str) -> None:
        super().__init__(model_name)
        self._tenants = [({"key": name}, meters) for name, meters in tenants.items()]

    def collect(self) -> Iterator[Metric]:
        tenants = self._tenants
        for name, meaning, field in (
            ("clusterctl_key_requests", "These requests of a named API key have ended.", "requests"),
            ("clusterctl_key_prompt_tokens", "A named API key sent these.", "prompt_tokens"),
            ("clusterctl_key_generation_tokens", "A named API key was sent these.", "generated_tokens"),
        ):
            yield self._counter(name, meaning, ((at, getattr(meters, field)) for at, meters in tenants))
        refusals = ((at | {"code": code}, count) for at, meters in tenants for code, count in meters.refusals.items())
        yield self._counter("clusterctl_key_requests_refused", "A named API key was told to retry these.", refusals)
        verdicts = ((at | {"verdict": v}, count) for at, meters in tenants for v, count in meters.verdicts.items())
        yield self._counter("clusterctl_key_objective_requests", "These met their objectives, or missed.", verdicts)
        for kind, meaning in (
            ("ttft", "This is the TTFT of a named API key's request."),
            ("tpot", "This is that request's mean gap between tokens."),
            ("itl", "This is the mean of its slowest tenth of gaps."),
        ):
            durations = ((at, getattr(meters, kind)) for at, meters in tenants)
            yield self._histogram(f"clusterctl_key_{kind}_seconds", meaning, durations, stride=2)


class ModelMetrics(_ModelSeries):
    """The series of one model."""

    def __init__(
        self, name: str, status: Status, meters: Meters, health: Health | None, own_queued: int | None, is_first: bool
    ) -> None:
        """`own_queued` counts the waiting requests of the tenant that asks, if one does.

        The first model also reports what all of them share: the stores, and the router's processes.
        """
        super().__init__(name)
        self._status, self._meters, self._health = status, meters, health
        self._own_queued, self._is_first = own_queued, is_first

    def collect(self) -> Iterator[Metric]:
        status, meters = self._status, self._meters
        yield from self._times(meters)
        yield from self._totals(status, meters)
        yield from self._objectives(status, meters)
        yield from self._workers(status, meters)
        yield from self._faults(meters)
        yield from self._stores(status)

    def _times(self, meters: Meters) -> Iterator[Metric]:
        for name, meaning, durations in (
            ("vllm:time_to_first_token_seconds", "This is the TTFT, from arrival.", meters.first_token),
            ("vllm:inter_token_latency_seconds", "This is the gap between two tokens.", meters.token_gap),
            ("vllm:request_time_per_output_token_seconds", "This is a choice's TPOT.", meters.per_output_token),
            ("vllm:e2e_request_latency_seconds", "This runs from arrival to the last token.", meters.whole),
            ("vllm:request_queue_time_seconds", "This is the wait until workers are chosen.", meters.queue),
            ("vllm:request_prefill_time_seconds", "This runs from the queue to the first token.", meters.prefill),
            ("clusterctl_handoff_time_seconds", "This is the KV transfer after the first token.", meters.handoff),
        ):
            yield self._histogram(name, meaning, [({}, durations)])

    def _totals(self, status: Status, meters: Meters) -> Iterator[Metric]:
        counters = status.counters
        for name, meaning, count in (
            ("vllm:prompt_tokens", "This counts prompt tokens, cached ones too.", counters.prompt_tokens),
            ("vllm:generation_tokens", "This counts generated tokens.", counters.generated_tokens),
            ("vllm:prefix_cache_queries", "These prompt tokens were looked up.", counters.prompt_tokens),
            ("vllm:prefix_cache_hits", "These prompt tokens were found in a cache.", counters.cached_tokens),
            ("vllm:num_preemptions", "These sequences had to give up their KV blocks.", counters.preemptions),
            ("vllm:spec_decode_num_draft_tokens", "Steps verified these drafted tokens.", counters.drafted_tokens),
            ("vllm:spec_decode_num_accepted_tokens", "These drafted tokens were right.", counters.accepted_tokens),
            ("clusterctl_requests", "These requests reached the router's queue.", counters.requests),
            ("clusterctl_requests_refused", "These were shed, over a limit, or came at shutdown.", counters.refused),
            ("clusterctl_requests_shed", "These were refused because the cluster had no room.", meters.shed),
            ("clusterctl_requests_failed", "These ended with any other error.", counters.failed),
            ("clusterctl_requests_cancelled", "These were given up by their clients.", counters.cancelled),
            ("clusterctl_migrations", "This counts moves to another worker.", counters.migrations),
            ("clusterctl_transferred_tokens", "Decode workers loaded these tokens' KV.", counters.transferred_tokens),
            ("clusterctl_transferred_bytes", "Decode workers loaded this much KV.", counters.transferred_bytes),
            ("clusterctl_recomputed_tokens", "These tokens were computed a second time.", counters.recomputed_tokens),
            ("clusterctl_task_failures", "This counts failures of background tasks.", counters.task_failures),
            ("clusterctl_images_encoded", "These images went through the vision tower.", meters.images_encoded),
            ("clusterctl_image_encode_seconds", "Workers took this long for those images.", meters.image_encode_s),
        ):
            yield self._counter(name, meaning, [({}, count)])
        reasons = (({"finished_reason": reason}, count) for reason, count in meters.finish_reasons.items())
        yield self._counter("vllm:request_success", "These choices were finished.", reasons)
        codes = (({"code": code}, count) for code, count in meters.rejections.items())
        yield self._counter("clusterctl_requests_rejected", "These calls got an error before they were queued.", codes)
        rate = counters.accepted_tokens / max(1, counters.drafted_tokens)
        yield self._gauge("clusterctl_draft_acceptance_rate", "This share of drafted tokens was right.", [({}, rate)])
        yield self._gauge("clusterctl_requests_queued", "These requests wait in the router.", [({}, status.queued)])
        if self._own_queued is not None:
            own: Series = [({}, self._own_queued)]
            yield self._gauge("clusterctl_own_requests_queued", "So many of those are of the asking key's tenant.", own)

    def _objectives(self, status: Status, meters: Meters) -> Iterator[Metric]:
        objectives = status.objectives
        limits = (
            ({"objective": kind, "source": "measured" if kind in objectives.measured else "given"}, limit_s)
            for kind, limit_s in limits_s(objectives).items()
        )
        yield self._gauge("clusterctl_objective_seconds", "This is an objective in force.", limits)
        verdicts = (({"verdict": verdict}, count) for verdict, count in meters.verdicts.items())
        yield self._counter("clusterctl_objective_requests", "These met their objectives, or missed them.", verdicts)
        shares = {"all": objectives.met_share, "recent": status.recent.met_share}
        known = (({"window": window}, share) for window, share in shares.items() if share is not None)
        yield self._gauge("clusterctl_objective_met_share", "This share of requests met their objectives.", known)

    def _workers(self, status: Status, meters: Meters) -> Iterator[Metric]:
        workers = [({"worker": worker.id, "role": worker.role}, worker) for worker in status.workers]
        running = ((at, worker.running) for at, worker in workers)
        yield self._gauge("clusterctl_worker_requests_running", "These are in a worker's batch.", running)
        waiting = ((at, worker.waiting) for at, worker in workers)
        yield self._gauge("clusterctl_worker_requests_waiting", "These wait to join a worker's batch.", waiting)
        used = ((at, worker.blocks_held / worker.blocks_total) for at, worker in workers if worker.blocks_total)
        yield self._gauge("clusterctl_worker_kv_usage_ratio", "Requests hold this share of a worker's blocks.", used)
        pools = (({"role": role}, sum(w.role == role for w in status.workers)) for role in meters.steps)
        yield self._gauge("clusterctl_workers", "These workers serve.", pools)
        yield self._gauge("clusterctl_model_asleep", "This is 1 while the model sleeps.", [({}, status.is_asleep)])
        busy = (({"role": role}, steps.total_s) for role, steps in meters.steps.items())
        yield self._counter("clusterctl_step_seconds", "A pool's workers spent this time in steps.", busy)
        parts = (({"part": part}, status.bottleneck.part == part) for part in ("prefill", "decode", "store"))
        yield self._gauge("clusterctl_bottleneck", "This is 1 for the part that holds the cluster back.", parts)

    def _faults(self, meters: Meters) -> Iterator[Metric]:
        kinds = ("worker", "frontend", "router") if self._is_first else ("worker",)
        lost = (({"process": kind}, meters.lost_processes[kind]) for kind in kinds)
        yield self._counter("clusterctl_processes_lost", "These died or hung, and had to be replaced.", lost)
        if health := self._health:
            ready: Series = [({}, health.is_ready)]
            yield self._gauge("clusterctl_model_ready", "This is 1 while the model has a worker, or sleeps.", ready)
            missing: Series = [({}, health.workers_missing)]
            yield self._gauge("clusterctl_workers_missing", "These are gone, and not yet replaced.", missing)

    def _stores(self, status: Status) -> Iterator[Metric]:
        stores = [({"tier": f"{number}-{store.kind}"}, store) for number, store in enumerate(status.stores, 1)]
        on_workers = status.counters.cached_tokens - sum(store.hit_tokens for store in status.stores)
        hits = [({"tier": "worker"}, on_workers), *((at, store.hit_tokens) for at, store in stores)]
        yield self._counter("clusterctl_cache_hit_tokens", "This counts prefix cache hits by their tier.", hits)
        if not self._is_first:
            return
        sizes = (
            (at | {"use": use}, size_bytes)
            for at, s in stores
            for use, size_bytes in (("leased", s.leased_bytes), ("cached", s.cached_bytes), ("pinned", s.pinned_bytes))
        )
        yield self._gauge("clusterctl_store_bytes", "A tier holds this much.", sizes)
        capacities = ((at, store.capacity_bytes) for at, store in stores)
        yield self._gauge("clusterctl_store_capacity_bytes", "A tier may hold this much.", capacities)
        yield self._gauge(
            "clusterctl_store_up", "This is 1 while a tier is in use.", ((at, s.state == "ready") for at, s in stores)
        )
