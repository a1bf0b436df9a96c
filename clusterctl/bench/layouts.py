"""Choose the few layouts of some workers that are worth running, from the costs that those workers have measured."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, Literal, NamedTuple

from clusterctl.bench.predict import Work
from clusterctl.bench.results import LatencySlos
from clusterctl.bench.workloads import BenchRequest
from llm_engine.spec.costs import StepCosts

USUAL_TOKEN_BUDGET = 256  # It stands for the device's default, on which an estimate hardly depends.
MIN_TOKEN_BUDGET, MAX_TOKEN_BUDGET = 4, 2048
BUDGET_MARGIN = 0.85  # Steps vary, and a budget that is a little too large fails at almost any rate.


@dataclass(frozen=True)
class Layout:
    """The options of `up` in which the compared clusters differ."""

    disaggregate: Literal["auto", "always", "never"]
    prefill: int
    decode: int
    token_budget: int | None = None
    ttft_slo: str | None = None
    tpot_slo: str | None = None
    itl_slo: str | None = None

    @property
    def options(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    @property
    def flags(self) -> str:
        return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in self.options.items())


class Rival(NamedTuple):
    """A fixed layout, and the goodput that the costs predict for it."""

    layout: Layout
    rate: float


def auto_layout(workers: int, objectives: LatencySlos | None) -> Layout:
    """Return the layout that finds its own split and step sizes. It alone is told the objectives."""
    slos = objectives or LatencySlos()
    times = [f"{ms:.6f}".rstrip("0").rstrip(".") + "ms" if ms else None for ms in vars(slos).values()]
    return Layout("auto", workers // 2, workers - workers // 2, None, *times)


def rivals(
    status: dict[str, Any], requests: Sequence[BenchRequest], objectives: LatencySlos | None, budgets: Sequence[int]
) -> list[Rival]:
    """List the best split, and colocated layouts at these budgets or else at the best. The likeliest comes first.

    `status` is that of a cluster with all the workers. Where they share cores, one worker with all of them is a rival.
    """
    slos, workers = objectives or LatencySlos(), len(status["workers"])
    alone, shared = (Work.of(requests, _costs(status, cores)) for cores in ("alone", "shared"))
    splits = [
        Rival(
            Layout("always", prefill, workers - prefill),
            shared.disaggregated_rate(prefill, workers - prefill, USUAL_TOKEN_BUDGET, slos),
        )
        for prefill in range(1, workers)
    ]
    chosen = [max(splits, key=lambda rival: rival.rate)]
    for count, work in [(workers, shared)] if alone == shared else [(workers, shared), (1, alone)]:
        if budgets:
            chosen += [_colocated(work, count, budget, slos) for budget in dict.fromkeys(budgets)]
        else:
            candidates = (_colocated(work, count, budget, slos) for budget in (_fitting_budget(work, slos), None))
            chosen.append(max(candidates, key=lambda rival: rival.rate))
    return sorted(chosen, key=lambda rival: -rival.rate)


def _colocated(work: Work, workers: int, budget: int | None, slos: LatencySlos) -> Rival:
    return Rival(Layout("never", 0, workers, budget), work.colocated_rate(workers, budget or USUAL_TOKEN_BUDGET, slos))


def _fitting_budget(work: Work, slos: LatencySlos) -> int | None:
    """Return the largest budget that keeps gaps within the objectives, or None if they set no limit to speak of."""
    tokens = BUDGET_MARGIN * work.fitting_budget(slos)
    return max(MIN_TOKEN_BUDGET, int(tokens)) if tokens <= MAX_TOKEN_BUDGET else None


def _costs(status: dict[str, Any], cores: str) -> StepCosts:
    """Return the median of each cost over the workers."""
    known = [StepCosts(**worker["costs"][cores]) for worker in status["workers"] if worker["costs"]] or [StepCosts()]
    return StepCosts(*map(median, zip(*known, strict=True)))
