"""Run one workload on each disaggregated and colocated layout of the same cores, and say which to choose."""

import asyncio
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rich.progress import Progress

from clusterctl.bench.client import Server
from clusterctl.bench.measure import BenchPlan, measure
from clusterctl.bench.results import Recommendation, Result
from clusterctl.bench.search import PRECISION, sustains
from clusterctl.bench.target import describe_cluster
from clusterctl.errors import UsageError
from clusterctl.sdk.local_cluster import Cluster
from llm_engine.spec.errors import StartError

TOKEN_BUDGETS = (32, 128, 512)
_COLOCATED = "--disaggregate never"


@dataclass(frozen=True)
class Layout:
    """The options of `up` in which the compared clusters differ."""

    disaggregate: Literal["auto", "always", "never"]
    prefill: int
    decode: int
    token_budget: int | None = None

    @property
    def options(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    @property
    def flags(self) -> str:
        return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in self.options.items())


def layouts(workers: int, token_budgets: Sequence[int]) -> list[Layout]:
    """List every split of the workers into prefill and decode, and the colocated rivals.

    A colocated worker's token budget trades its inter-token latency (ITL) for its time to first token (TTFT), so each
    budget is tried. So is a single worker, which has all the cores and one batch.
    """
    modes: tuple[Literal["auto", "always"], ...] = ("auto", "always")
    split = [Layout(mode, prefill, workers - prefill) for prefill in range(1, workers) for mode in modes]
    return split + [Layout("never", 0, count, budget) for count in (workers, 1) for budget in token_budgets]


def compare(
    candidates: Sequence[Layout], model: str | None, config: Path | None, plan: BenchPlan, progress: Progress
) -> Iterator[Result]:
    """Measure one cluster at a time. A failure of the first means wrong options, and is raised; others are results."""
    private: dict[str, Any] = {"name": f"bench-{os.getpid()}", "host": "127.0.0.1", "tls_cert": None, "tls_key": None}
    private |= {"grpc_port": 0, "http_port": 0, "dashboard_port": 0, "shutdown_delay": 0, "shutdown_grace": 0}
    for index, layout in enumerate(candidates):
        progress.console.print(f"Cluster {index + 1} of {len(candidates)}: {layout.flags}")
        try:
            with Cluster(model, config=config, **private, **layout.options) as cluster:
                described = describe_cluster(cluster.status())
                server = Server(cluster.http_url, api_key=cluster.endpoint.admin_key, cluster=described)
                result = asyncio.run(measure(layout.flags, server, plan, progress))
        except (StartError, UsageError) as error:
            if index == 0:
                raise
            result = Result(layout.flags, error=str(error))
        yield result


class _Merit(NamedTuple):
    """What results are ranked by, in figures and in words."""

    rank: tuple[float, ...]  # higher is better; its last figure is the one that `text` ends with
    text: str


def _merit(result: Result) -> _Merit:
    if result.goodput:
        return _Merit((result.goodput.rate,), f"a goodput of {result.goodput.rate:.3g} requests/s")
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
