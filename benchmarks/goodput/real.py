"""The goodput of real servers on two cores with the mixed workload, beside the simulator's figure for each of ours.

Real runs are slow, so the simulator chooses the token budgets and the first rates. The searches for `auto` and for the
best fixed setting then take turns, one run at a time, so that a change in the host's speed falls on both. One
search lasts longer than the other, so the best of each kind then meet in a play-off, whose figures count.

The first touch of a page slows a step, until the KV pools and the store have been filled once. A cluster that has
served more runs would gain by that, so ours get small ones, which are filled before the first run.
"""

import asyncio
import math
import secrets
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from benchmarks.goodput.cluster import DEFAULT_TOKEN_BUDGET, KV_LAYOUT, Layout, SimulatedCluster, run_simulated
from benchmarks.goodput.costs import SharedCosts
from benchmarks.goodput.grid import budget_neighbours, fitting_budget, objectives_of, slos_of
from benchmarks.goodput.ladder import RUNG_RATIO, best_layout, highest_rung, rate_of, rung_of
from benchmarks.goodput.tables import print_head, print_row
from benchmarks.goodput.trials import Outcome, Trial, Trials, offer
from benchmarks.yardstick import servers
from benchmarks.yardstick.model import Model
from benchmarks.yardstick.peers import Peers
from clusterctl.bench.client import ClientOptions, Server, connect
from clusterctl.bench.predict import Work
from clusterctl.bench.results import LatencySlos
from clusterctl.bench.search import RUN_LENGTH
from clusterctl.bench.workloads import BenchRequest, synthetic
from router.settings import DispatchSettings

KINDS = ("auto", "always", "never-1", "never-2", "vllm")  # `never` is on one worker or on two
MAX_SERVERS = 3  # Even an idle cluster takes a few percent of a core.
POOL_TOKENS, FILLING_PROMPT_TOKENS = 24_576, 512
PLAY_OFF_SHARE = 0.75  # A kind that is this near to the best may have lost only to a slow spell of the host.
LOWEST_SHARE = 0.3  # A search gives up below this share of the simulator's best.
TUNING_SHARE = 0.75  # Token budgets are tuned at this share of their simulated goodput.
NOISE_MARGINS = (0.7, 1.0)  # The first token budgets are those whose steps take these shares of the ITL objective.


class Setting(NamedTuple):
    """One server."""

    kind: str
    step_tokens: int | None = None

    def __str__(self) -> str:
        return f"{self.kind}, {self.step_tokens} tokens a step" if self.step_tokens else self.kind

    def layout(self, slos: LatencySlos) -> Layout:
        """Return one of our clusters. Only `auto` is told the objectives."""
        if self.kind == "auto":
            return Layout(DispatchSettings(objectives=objectives_of(slos)), 1, 1, pool_tokens=POOL_TOKENS)
        if self.kind == "always":
            return Layout(DispatchSettings("always"), 1, 1, pool_tokens=POOL_TOKENS)
        workers = int(self.kind.removeprefix("never-"))
        return Layout(DispatchSettings("never"), 0, workers, self.step_tokens, POOL_TOKENS)

    def flags(self, slos: LatencySlos) -> list[str]:
        """Return the flags of `up` for the same cluster."""
        layout = self.layout(slos)
        flags = (
            f"--disaggregate {layout.settings.disaggregate} --prefill {layout.prefill} --decode {layout.decode} "
            f"--token-budget {layout.token_budget} --num-blocks {layout.pool_tokens // KV_LAYOUT.block_size} "
            f"--store-size {layout.store_tokens * KV_LAYOUT.token_bytes >> 20}MiB"
        )
        objectives = f"--ttft-slo {slos.ttft_ms:.1f}ms --itl-slo {slos.itl_ms:.1f}ms" if self.kind == "auto" else ""
        return [*flags.split(), *objectives.split()]


@dataclass(frozen=True)
class Case:
    """A pair of objectives, and the requests that each of our servers gets under them."""

    name: str
    slos: LatencySlos
    requests: Sequence[BenchRequest]

    @classmethod
    def of(cls, costs: SharedCosts, itl_steps: float, ttft_prompts: float, count: int | None) -> "Case":
        """Without a count, make a run at the likely goodput as long as `clusterctl bench` would."""
        slos, work = slos_of(costs.alone, itl_steps, ttft_prompts), _work(costs, workers=1)
        rate = work.colocated_rate(1, fitting_budget(work, slos), slos)
        count = count or round(RUN_LENGTH * max(1.0, rate * work.lone_latency_s))
        return cls(f"ITL {itl_steps:g}, TTFT {ttft_prompts:g}", slos, synthetic("mixed", count))


def _work(costs: SharedCosts, workers: int) -> Work:
    """Estimate the work of a mean request, with what the other processes take from its steps."""
    step = (costs.alone if workers == 1 else costs.beside).step
    step = step._replace(step_s=step.step_s + costs.worker_step_s + costs.frame_s, row_s=step.row_s + costs.token_s)
    return Work.of(synthetic("mixed", 256), step)


class RunNeeded(Exception):
    """A search cannot go on without a run of this setting at this rung."""


def _best(
    trials: Trials,
    case: Case,
    proposed: Sequence[tuple[Setting, int]],
    lowest: int,
    passes: Callable[[Setting, int], bool],
) -> tuple[Setting, int] | None:
    def neighbours(setting: Setting) -> list[Setting]:
        if not setting.step_tokens:
            return []
        misses = trials.first_failure(case.name, str(setting), case.name).outcome.misses[case.name]
        return [Setting(setting.kind, budget) for budget in budget_neighbours(setting.step_tokens, misses, reach=1)]

    return best_layout(passes, proposed, neighbours, lowest)


class Simulator:
    """Searches for the goodput of our servers on simulated shared cores."""

    def __init__(self, costs: SharedCosts, trials: Trials) -> None:
        self._costs, self._trials = costs, trials

    def best(self, case: Case, kind: str) -> tuple[Setting, int | None]:
        """Return the best setting of a kind, and its rung if it has any goodput."""
        settings = [Setting(kind)]
        if kind.startswith("never"):
            work = _work(self._costs, workers=int(kind.removeprefix("never-")))
            limits = (replace(case.slos, itl_ms=share * case.slos.itl_ms) for share in NOISE_MARGINS)
            settings = [Setting(kind, fitting_budget(work, slos)) for slos in limits]
        first, passes = self._first_rung(case), partial(self._passes, case)
        proposed = [(setting, first) for setting in settings]
        return _best(self._trials, case, proposed, self._lowest(case), passes) or (settings[0], None)

    def rung(self, case: Case, setting: Setting) -> int | None:
        return highest_rung(partial(self._passes, case, setting), self._first_rung(case), self._lowest(case))

    def _first_rung(self, case: Case) -> int:
        work = _work(self._costs, workers=1)
        return rung_of(work.colocated_rate(1, fitting_budget(work, case.slos), case.slos))

    def _lowest(self, case: Case) -> int:
        return rung_of(_work(self._costs, workers=1).colocated_rate(1, DEFAULT_TOKEN_BUDGET, LatencySlos()) / 20)

    def _passes(self, case: Case, setting: Setting, rung: int) -> bool:
        async def scenario(cluster: SimulatedCluster) -> Outcome:
            objectives = {case.name: case.slos}
            return await offer(cluster.send, case.requests, rate_of(rung), objectives, [case.name])

        if self._trials.passes(case.name, str(setting), rung, case.name) is None:
            outcome = run_simulated(setting.layout(case.slos), self._costs, scenario)
            self._trials.add(Trial(case.name, str(setting), rung, outcome))
        return bool(self._trials.passes(case.name, str(setting), rung, case.name))


class Servers:
    """Starts real servers when they are needed, and keeps the last few up."""

    def __init__(self, model: Model, peers: Peers, logs: Path) -> None:
        self._model, self._peers, self._logs = model, peers, logs
        self._up: dict[tuple[str, ...], tuple[ExitStack, str]] = {}  # by command, the last used at the end

    def run(self, case: Case, setting: Setting, rung: int) -> Outcome:
        requests = case.requests
        if setting.kind == "vllm":  # Its rates are lower, so a run that lasts as long has fewer requests.
            requests = synthetic("mixed", min(len(requests), max(RUN_LENGTH, len(requests) // 2)))
        outcome, step_ms = asyncio.run(_run(self._url(case, setting), case, requests, rate_of(rung)))
        misses = outcome.misses[case.name]
        print(
            f"{case.name}; {setting}; {rate_of(rung):.3g} requests/s: "
            f"{'passed' if outcome.passes(case.name) else 'failed'}. Of {outcome.ended} that ended, {misses.ttft} "
            f"missed the TTFT, {misses.itl} the ITL, and {outcome.failed} had errors; "
            f"{outcome.sustained_share:.0%} of the rate was sustained. A lone step took {step_ms:.1f} ms.",
            flush=True,
        )
        return outcome

    def close(self, keep: int = 0) -> None:
        while len(self._up) > keep:
            self._up.pop(next(iter(self._up)))[0].close()

    def _url(self, case: Case, setting: Setting) -> str:
        if setting.kind == "vllm":
            server = servers.vllm(self._model, self._peers, str(setting.step_tokens))
        else:
            server = servers.clusterctl(self._model.folder, ["--speculate", "off", *setting.flags(case.slos)])
        key = tuple(map(str, server.command))
        if key in self._up:
            self._up[key] = self._up.pop(key)
        else:
            self.close(keep=0 if setting.kind == "vllm" else MAX_SERVERS - 1)
            scope = ExitStack()
            log = self._logs / f"{setting.kind}-{setting.step_tokens or 'default'}.log"
            self._up[key] = scope, scope.enter_context(server.serving(log))
            asyncio.run(_serve_all(self._up[key][1], synthetic("mixed", 8, output_tokens=32)))
            if setting.kind != "vllm":
                filling = synthetic("chat", 8, FILLING_PROMPT_TOKENS, output_tokens=2)
                for _ in range(setting.layout(case.slos).store_tokens // (len(filling) * FILLING_PROMPT_TOKENS)):
                    asyncio.run(_serve_all(self._up[key][1], filling))
        return self._up[key][1]


async def _serve_all(url: str, requests: Sequence[BenchRequest]) -> float:
    """Send requests that must succeed, all at once. Return the median gap of the first, in ms."""
    async with connect(Server(url), ClientOptions()) as client:
        replies = await asyncio.gather(*(client.send(request, secrets.token_hex(8)) for request in requests))
    if errors := [reply.error for reply in replies if reply.error]:
        raise RuntimeError(f"a trial request failed: {errors[0]}")
    return 1e3 * statistics.median(later - earlier for earlier, later in pairwise(replies[0].token_times_s))


async def _run(url: str, case: Case, requests: Sequence[BenchRequest], rate: float) -> tuple[Outcome, float]:
    """Return the outcome of a run, and the time of a lone step before it, which shows how the host has drifted."""
    step_ms = await _serve_all(url, synthetic("chat", 1, output_tokens=32))
    salt = secrets.token_hex(8)
    async with connect(Server(url), ClientOptions()) as client:
        objectives = {case.name: case.slos}
        outcome = await offer(lambda _, request: client.send(request, salt), requests, rate, objectives, [case.name])
    return outcome, step_ms


class Comparison:
    """The real searches. Each is a function of the runs so far, so it can be resumed from their file."""

    def __init__(self, trials: Trials, simulator: Simulator, run: Callable[[Case, Setting, int], Outcome]) -> None:
        self._trials, self._simulator, self._run = trials, simulator, run

    def search_ours(self, case: Case, kinds: Sequence[str]) -> None:
        """Bracket the goodput of `auto`, and that of the best of the other kinds."""
        simulated = [self._simulator.best(case, kind) for kind in kinds]
        top = max((rung for _, rung in simulated if rung is not None), default=rung_of(1.0))
        lowest = top + rung_of(LOWEST_SHARE)
        ranked = sorted(((each, lowest if rung is None else rung) for each, rung in simulated), key=lambda p: -p[1])
        groups = [[pair for pair in ranked if (pair[0].kind == "auto") == is_auto] for is_auto in (True, False)]
        self._take_turns(case, groups, lowest)

    def play_off(self, case: Case) -> Case:
        """Bracket `auto` and the best of each kind anew, by turns and from one rate. Return the case of those runs."""
        final = replace(case, name=f"{case.name}, play-off")
        passed = [(rung, setting) for setting, (rung, _) in self._rungs(case).items() if rung is not None]
        best = {setting.kind: (rung, setting) for rung, setting in sorted(passed) if setting.kind != "vllm"}
        top = max((rung for rung, _ in best.values()), default=0)
        near = top + rung_of(PLAY_OFF_SHARE)
        unfinished = [setting for kind, (rung, setting) in sorted(best.items()) if rung >= near or kind == "auto"]
        while unfinished:
            setting = unfinished.pop(0)
            try:
                highest_rung(partial(self._known, final, setting), top, top + rung_of(LOWEST_SHARE))
            except RunNeeded as needed:
                self._record(final, *needed.args)
                unfinished.append(setting)
        return final

    def search_vllm(self, case: Case, step_tokens: int, lowest_share: float) -> None:
        """Bracket vLLM's goodput with steps of this size, unless it is under a share of ours or under its own best."""
        rungs = self._rungs(case)
        ours = [rung for setting, (rung, _) in rungs.items() if setting.kind != "vllm" and rung is not None]
        auto_rung = rungs.get(Setting("auto"), (None, None))[0]
        reference = max(ours, default=rung_of(1.0)) if auto_rung is None else auto_rung
        lowest = reference + math.floor(math.log(lowest_share, RUNG_RATIO))
        setting = Setting("vllm", step_tokens)
        for other, (rung, _) in rungs.items():
            if other.kind == "vllm" and other != setting and rung is not None:
                lowest = max(lowest, rung + 1)

        def passes(rung: int) -> bool:
            if self._trials.passes(case.name, str(setting), rung, case.name) is None:
                self._record(case, setting, rung)
            return self._known(case, setting, rung)

        highest_rung(passes, lowest, lowest)

    def report(self, cases: Sequence[Case]) -> None:
        print("\nGoodput of the mixed workload, in requests/s:\n")
        print_head("TTFT; ITL", "Server", "Passed", "Failed", "Simulated", "Simulated ÷ passed (target: 0.8 to 1.2)")
        for case in cases:
            for setting, (passed, failed) in self._rungs(case).items():
                simulated = None if setting.kind == "vllm" else self._simulator.rung(case, setting)
                rates = ("" if rung is None else f"{rate_of(rung):.3g}" for rung in (passed, failed, simulated))
                ratio = "" if None in (simulated, passed) else f"{rate_of(simulated - passed):.2f}"
                print_row(f"{case.slos.ttft_ms / 1e3:.2f} s; {case.slos.itl_ms:.0f} ms", setting, *rates, ratio)
        print()
        for case in cases:
            print(f"{case.name}: {'; '.join(self._verdicts(case))}.")

    def _verdicts(self, case: Case) -> Iterator[str]:
        rungs = self._rungs(case)
        auto = rungs.pop(Setting("auto"), (None, None))[0]
        if auto is None:
            yield "`auto` has passed at no rate"
            return
        for name, is_vllm, target in (("the best fixed setting", False, 0.95), ("vLLM", True, 2)):
            rivals = [pair for setting, pair in rungs.items() if (setting.kind == "vllm") == is_vllm]
            if passed := [rung for rung, _ in rivals if rung is not None]:
                yield f"`auto` has {rate_of(auto - max(passed)):.2f} times the goodput of {name} (target: {target})"
            elif rivals:
                ratio = rate_of(auto - max(rung for _, rung in rivals))
                yield f"`auto` has over {ratio:.2f} times the goodput of {name} (target: {target})"

    def _rungs(self, case: Case) -> dict[Setting, tuple[int | None, int | None]]:
        """Return, for each server that was run, the highest rung that passed and the lowest that failed."""
        rungs = {}
        for layout in sorted({trial.layout for trial in self._trials.all if trial.case == case.name}):
            kind, _, tokens = layout.partition(", ")
            best = self._trials.best(case.name, case.name, layout)
            failure = self._trials.first_failure(case.name, layout, case.name)
            rungs[Setting(kind, int(tokens.split()[0]) if tokens else None)] = (
                best and best[1],
                failure and failure.rung,
            )
        return rungs

    def _take_turns(self, case: Case, groups: Sequence[Sequence[tuple[Setting, int]]], lowest: int) -> None:
        unfinished = list(groups)
        while unfinished:
            proposed = unfinished.pop(0)
            try:
                tuned = [self._tuned(case, setting, rung) for setting, rung in proposed]
                tuned.sort(key=lambda pair: not self._trials.passes(case.name, str(pair[0]), pair[1], case.name))
                _best(self._trials, case, tuned, lowest, partial(self._known, case))
            except RunNeeded as needed:
                self._record(case, *needed.args)
                unfinished.append(proposed)

    def _tuned(self, case: Case, setting: Setting, rung: int) -> tuple[Setting, int]:
        """Shrink a token budget while it mostly misses the ITL objective, which a lower rate would hardly mend."""
        if setting.step_tokens:
            rung += rung_of(TUNING_SHARE)
        while setting.step_tokens and not self._known(case, setting, rung):
            misses = self._trials.first_failure(case.name, str(setting), case.name).outcome.misses[case.name]
            smallest = min(budget_neighbours(setting.step_tokens, misses, reach=2), default=setting.step_tokens)
            if misses.itl <= misses.ttft or smallest >= setting.step_tokens:
                break
            setting = Setting(setting.kind, smallest)
        return setting, rung

    def _known(self, case: Case, setting: Setting, rung: int) -> bool:
        if (verdict := self._trials.passes(case.name, str(setting), rung, case.name)) is None:
            raise RunNeeded(setting, rung)
        return verdict

    def _record(self, case: Case, setting: Setting, rung: int) -> None:
        self._trials.add(Trial(case.name, str(setting), rung, self._run(case, setting, rung)))
