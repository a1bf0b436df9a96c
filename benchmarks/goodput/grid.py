"""The goodput of `never`, `always` and `auto` on simulated clusters, over a grid of objectives and workloads."""

import time
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

from benchmarks.goodput.cluster import DEFAULT_TOKEN_BUDGET, Layout, SimulatedCluster, run_simulated
from benchmarks.goodput.costs import Costs
from benchmarks.goodput.ladder import best_layout, rate_of, rung_of
from benchmarks.goodput.trials import Misses, Outcome, Trial, Trials, offer
from clusterctl.bench.client import TimedReply
from clusterctl.bench.predict import Work
from clusterctl.bench.results import LatencySlos
from clusterctl.bench.search import RUN_LENGTH
from clusterctl.bench.workloads import BenchRequest, Workload, synthetic
from llm_engine.spec.objectives import Objectives
from router.settings import Disaggregate, DispatchSettings

MODES: tuple[Disaggregate, ...] = ("never", "always", "auto")
WORKLOADS: tuple[Workload, ...] = ("chat", "long-document", "agent", "mixed")
ITL_STEPS, TTFT_PROMPTS = (10, 5, 3, 2), (5, 2)  # The loosest come first, since their runs settle the most.
TOKEN_BUDGETS = (4, 5, 6, 7, 8, 10, 12, 14, 16, 18, 21, 24, 28, 32, 37, 42, 48, 56, 64, 74, 84, 96, 112, 128, 160, 192)
TOKEN_BUDGETS += (224, 256, 320, 384, 512)
SMALLER_CLUSTER = {8: 2, 64: 8}  # whose results say where a search begins
MIN_REQUESTS = 300
LOWEST_SHARE = 1 / 64  # A goodput under this share of the capacity counts as none.


class Cell(NamedTuple):
    """One case of the grid."""

    workers: int
    workload: Workload
    itl_steps: int  # in decode steps of a lone stream
    ttft_prompts: int  # in lone prompts of 1,560 tokens

    @property
    def case(self) -> str:
        return f"{self.workers} workers, {self.workload}"

    @property
    def objectives(self) -> str:
        return f"ITL {self.itl_steps}, TTFT {self.ttft_prompts}"


CELLS = [Cell(*each) for each in product((2, 8), WORKLOADS, ITL_STEPS, TTFT_PROMPTS)]
CELLS += [Cell(64, "long-document", *pair) for pair in product((10, 3), TTFT_PROMPTS)]


def slos_of(costs: Costs, itl_steps: float, ttft_prompts: float) -> LatencySlos:
    step_ms, prompt_ms = 1e3 * costs.step_s([(192, 193)]), 1e3 * costs.step_s([(0, 1560)])
    return LatencySlos(ttft_prompts * prompt_ms, itl_ms=itl_steps * step_ms)


def objectives_of(slos: LatencySlos) -> Objectives:
    return Objectives(ttft_s=slos.ttft_ms / 1e3, itl_s=slos.itl_ms / 1e3)


def fitting_budget(work: Work, slos: LatencySlos) -> int:
    """Return the largest of `TOKEN_BUDGETS` whose steps should meet the objectives."""
    return max((budget for budget in TOKEN_BUDGETS if budget <= work.fitting_budget(slos)), default=TOKEN_BUDGETS[0])


def budget_neighbours(budget: int, misses: Misses, reach: int) -> list[int]:
    """List the nearest budgets that could mend a run: a smaller one shortens gaps, and a larger one speeds prompts."""
    place = TOKEN_BUDGETS.index(budget)
    smaller = TOKEN_BUDGETS[:place][::-1][:reach] if misses.itl else ()
    larger = TOKEN_BUDGETS[place + 1 :][:reach] if misses.ttft or not misses.itl else ()
    return [*smaller, *larger]


@dataclass(frozen=True)
class Found:
    """The goodput of one mode in one cell."""

    rate: float  # 0 if no rate passed
    setting: int | None = None  # the token budget of `never`, or the prefill workers of `always`


class Grid:
    """Searches whose runs are kept in a folder, with a file for each mode. No run is repeated."""

    def __init__(self, costs: Costs, folder: Path | None) -> None:
        self._costs = costs
        self._trials = {mode: Trials(folder and folder / f"{mode}.jsonl") for mode in MODES}
        self._slos = {cell.objectives: slos_of(costs, cell.itl_steps, cell.ttft_prompts) for cell in CELLS}
        self._work = cache(lambda workload: Work.of(synthetic(workload, 256), costs.step))
        self._requests = cache(self._make_requests)

    def search(self, cell: Cell, mode: Disaggregate) -> Found:
        """Find the best setting of a mode and its goodput, with as few new runs as possible."""

        def passes(setting: int, rung: int) -> bool:
            known = cell.case, self._name(cell, mode, setting), rung, cell.objectives
            if self._trials[mode].passes(*known) is None:
                start_s = time.process_time()
                outcome, _ = self.run(cell, mode, setting, rate_of(rung), to_the_end=False)
                self._trials[mode].add(Trial(*known[:3], outcome, round(time.process_time() - start_s, 2)))
            return bool(self._trials[mode].passes(*known))

        proposed = [(setting, rung_of(rate)) for setting, rate in self._proposed(cell, mode) if rate]
        lowest = rung_of(LOWEST_SHARE * self._capacity(cell.workers, cell.workload))
        best = best_layout(passes, proposed, lambda setting: self._neighbours(cell, mode, setting), lowest)
        return Found(rate_of(best[1]), best[0]) if best else Found(0.0)

    def known(self, cell: Cell, mode: Disaggregate) -> Found:
        """Return the best that the runs so far have shown."""
        layout = self._name(cell, mode, cell.workers // 2) if mode == "auto" else None
        best = self._trials[mode].best(cell.case, cell.objectives, layout)
        return Found(rate_of(best[1]), int(best[0].split()[0])) if best else Found(0.0)

    def run(
        self, cell: Cell, mode: Disaggregate, setting: int, rate: float, to_the_end: bool = True
    ) -> tuple[Outcome, list[str]]:
        """Simulate one run, and return its outcome and its routes' reasons. Only `auto` is told the objectives."""
        slos, reasons = self._slos, []
        if mode == "never":
            layout = Layout(DispatchSettings(mode), 0, cell.workers, setting)
        elif mode == "always":
            layout = Layout(DispatchSettings(mode), setting, cell.workers - setting)
        else:
            slos = {cell.objectives: slos[cell.objectives]}
            settings = DispatchSettings(mode, objectives=objectives_of(slos[cell.objectives]))
            layout = Layout(settings, setting, cell.workers - setting)

        async def scenario(cluster: SimulatedCluster) -> Outcome:
            async def send(index: int, request: BenchRequest) -> TimedReply:
                reply = await cluster.send(index, request)
                reasons.append(reply.reason)
                return reply

            requests = self._requests(cell.workers, cell.workload)
            return await offer(send, requests, rate, slos, () if to_the_end else [cell.objectives])

        return run_simulated(layout, self._costs, scenario), reasons

    def _proposed(self, cell: Cell, mode: Disaggregate) -> list[tuple[int, float]]:
        """List settings with their likely rates: the cost model's choices, and the best that is known."""
        known = self.known(cell, mode)
        if mode == "auto":
            baseline = max(self.known(cell, other).rate for other in ("never", "always"))
            return [(cell.workers // 2, known.rate or baseline or self._capacity(cell.workers, cell.workload) / 2)]
        ranked = self._predicted(cell, mode)
        smaller = cell._replace(workers=SMALLER_CLUSTER.get(cell.workers, 0))
        if (found := self.known(smaller, mode)).rate:
            # A smaller cluster has shown the best budget, and by how much the model is off.
            rate = ranked[0][1] * found.rate / self._predicted(smaller, mode)[0][1]
            rate = min(rate, self._capacity(cell.workers, cell.workload))
            ranked.insert(0, (found.setting if mode == "never" else ranked[0][0], rate))
        place = 0 if known.rate >= 0.9 * ranked[0][1] else len(ranked)
        ranked.insert(place, (known.setting, known.rate))
        return ranked

    def _predicted(self, cell: Cell, mode: Disaggregate) -> list[tuple[int, float]]:
        """Return the two settings that the cost model likes best, with their rates."""
        work, slos, workers = self._work(cell.workload), self._slos[cell.objectives], cell.workers
        if mode == "never":
            budgets = fitting_budget(work, slos), DEFAULT_TOKEN_BUDGET
            rates = {budget: work.colocated_rate(workers, budget, slos) for budget in budgets}
        else:
            rates = {
                prefill: work.disaggregated_rate(prefill, workers - prefill, DEFAULT_TOKEN_BUDGET, slos)
                for prefill in range(1, workers)
            }
        return sorted(rates.items(), key=lambda item: -item[1])[:2]

    def _neighbours(self, cell: Cell, mode: Disaggregate, setting: int) -> list[int]:
        """List the settings that must do no better for this one to count as the best."""
        if mode == "auto":
            return []
        if mode == "always":
            offsets = [1, -1, 3, -3] if cell.workers > 8 else [1, -1]
            return [setting + offset for offset in offsets if 0 < setting + offset < cell.workers]
        failure = self._trials[mode].first_failure(cell.case, self._name(cell, mode, setting), cell.objectives)
        reach = 1 if cell.workers in SMALLER_CLUSTER else 2
        return budget_neighbours(setting, failure.outcome.misses[cell.objectives], reach)

    def _capacity(self, workers: int, workload: Workload) -> float:
        return self._work(workload).colocated_rate(workers, DEFAULT_TOKEN_BUDGET, LatencySlos())

    def _make_requests(self, workers: int, workload: Workload) -> list[BenchRequest]:
        """Make the requests that every run of a case sends, so that no layout or rate has luckier arrivals.

        Even at the cluster's capacity, they last for `RUN_LENGTH` latencies of a lone request.
        """
        seconds = RUN_LENGTH * self._work(workload).lone_latency_s
        return synthetic(workload, max(MIN_REQUESTS, round(seconds * self._capacity(workers, workload))))

    @staticmethod
    def _name(cell: Cell, mode: Disaggregate, setting: int) -> str:
        if mode == "never":
            return f"{setting} tokens a step"
        return f"{setting} + {cell.workers - setting}" + (f" for {cell.objectives}" if mode == "auto" else "")
