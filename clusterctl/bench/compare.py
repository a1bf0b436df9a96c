"""Run one workload on the promising disaggregated and colocated layouts of the same cores, and say which to choose."""

import asyncio
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from rich.progress import Progress

from clusterctl.bench.client import Server
from clusterctl.bench.layouts import Layout, Rival, auto_layout, rivals
from clusterctl.bench.measure import BenchPlan, measure
from clusterctl.bench.results import Recommendation, Result
from clusterctl.bench.search import PRECISION, Estimate, sustains
from clusterctl.bench.target import describe_cluster
from clusterctl.errors import UsageError
from clusterctl.sdk.local_cluster import Cluster
from llm_engine.spec.errors import StartError

_COLOCATED = "--disaggregate never"


@dataclass(frozen=True)
class Comparison:
    """What the compared clusters have in common."""

    workers: int
    token_budgets: Sequence[int]  # to try in colocated mode; without any, the workers' costs choose
    model: str | None
    config: Path | None


def compare(comparison: Comparison, plan: BenchPlan, progress: Progress) -> Iterator[Result]:
    """Measure `auto`, and then the rivals that its workers' costs suggest, one cluster at a time.

    A failure of the first cluster means wrong options, and is raised. That of another is a result.
    """

    def find_rivals(cluster: Cluster) -> list[Rival]:
        return rivals(cluster.status(), plan.requests, plan.objectives, comparison.token_budgets)

    def measure_cluster(layout: Layout, cluster: Cluster, estimate: Estimate) -> Result:
        described = describe_cluster(cluster.status())
        server = Server(cluster.http_url, api_key=cluster.endpoint.admin_key, cluster=described)
        return asyncio.run(measure(layout.flags, server, replace(plan, estimate=estimate), progress))

    first = auto_layout(comparison.workers, plan.objectives)
    progress.console.print(f"Cluster 1: {first.flags}")
    with _private_cluster(comparison, first) as cluster:
        result = measure_cluster(first, cluster, Estimate(find_rivals(cluster)[0].rate))
        others = find_rivals(cluster)  # By now the workers have fitted their costs to this workload.
    yield result
    best_rate = _known_goodput(result)
    # `auto` should be as good as the best rival, so its goodput shows by how much the predictions are off.
    correction = best_rate / others[0].rate or 1.0
    for number, (layout, predicted_rate) in enumerate(others, 2):
        progress.console.print(f"Cluster {number} of {len(others) + 1}: {layout.flags}")
        try:
            with _private_cluster(comparison, layout) as cluster:
                result = measure_cluster(layout, cluster, Estimate(correction * predicted_rate, best_rate / PRECISION))
        except (StartError, UsageError) as error:
            result = Result(layout.flags, error=str(error))
        best_rate = max(best_rate, _known_goodput(result))
        yield result


def _private_cluster(comparison: Comparison, layout: Layout) -> Cluster:
    private: dict[str, Any] = {"name": f"bench-{os.getpid()}", "host": "127.0.0.1", "tls_cert": None, "tls_key": None}
    private |= {"grpc_port": 0, "http_port": 0, "dashboard_port": 0, "shutdown_delay": 0, "shutdown_grace": 0}
    private["metrics_port"] = None
    return Cluster(comparison.model, config=comparison.config, **private, **layout.options)


def _known_goodput(result: Result) -> float:
    return result.goodput.rate if result.goodput and not result.too_short else 0.0


class _Merit(NamedTuple):
    """What results are ranked by, in figures and in words."""

    rank: tuple[float, ...]  # higher is better; its last figure is the one that `text` ends with
    text: str


def _merit(result: Result) -> _Merit:
    if found := result.goodput:
        rate = f"of {found.rate:.3g}" if found.rate else f"under {found.missed_rate or 0:.3g}"
        return _Merit((found.rate,), f"a goodput {rate} requests/s")
    run = result.shown
    if run.met_share is None:
        share, text = 1 - run.failed / run.requests, f"{run.failed} failures"
    else:
        share, text = run.met_share, f"{run.met_share:.0%} of requests within the objectives"
    if run.load.rate and run.latency_ms:  # at a set rate, every server that keeps up has the same throughput
        if not sustains(run, run.load.rate):
            return _Merit((0.0, run.requests_per_s), f"only {run.requests_per_s:.3g} requests/s, below the set rate")
        return _Merit((share, 1 / run.latency_ms.p90), f"{text} and a p90 latency of {run.latency_ms.p90:,.0f} ms")
    return _Merit((share, run.output_tokens_per_s), f"{text} and {run.output_tokens_per_s:,.0f} output tokens/s")


def recommend(results: Sequence[Result], model: str | None = None, config: Path | None = None) -> Recommendation | None:
    """Give the flags that start the best cluster again, and name the best of the other kind.

    Return None if none served any request well enough, or if the goodput of one is unknown.
    """
    if any(result.too_short for result in results):
        return None
    ranked = sorted((result for result in results if result.runs), key=lambda result: _merit(result).rank, reverse=True)
    if not ranked or not (merit := _merit(ranked[0])).rank[0]:
        return None
    best, colocated = ranked[0], ranked[0].name.startswith(_COLOCATED)
    reason = f"It had {merit.text}."
    if rival := next((result for result in ranked if result.name.startswith(_COLOCATED) != colocated), None):
        other = _merit(rival)
        reason += f" The best {'disaggregated' if colocated else 'colocated'} cluster ({rival.name}) had {other.text}."
        if merit.rank[:-1] == other.rank[:-1] and merit.rank[-1] <= other.rank[-1] * PRECISION:
            reason += f" That is within {PRECISION - 1:.0%}, so another run may choose otherwise."
    given = {"--model": model, "--config": config}
    shared = [f"{flag} {shlex.quote(str(value))}" for flag, value in given.items() if value]
    return Recommendation(" ".join([best.name, *shared]), reason)
