"""Compare autoscaling with every fixed split, on a load that shifts from long prompts to long outputs.

    python benchmarks/planner_simulation.py [--decode-1-ms MS --decode-32-ms MS --prefill-ms MS --copy-ms MS]

The routing policy, the window of measurements and the planner are the real ones, under `always`. Workers are their step
costs: give those that benchmarks/step.py prints. A step's cost does not grow with its context here.
"""

import argparse
import heapq
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from math import inf

from llm_engine.spec.costs import StepCosts, WorkerCosts
from router.autoscaling import AutoscalingPolicy, ScalingTargets
from router.dispatch.placement.forecast import Demand
from router.dispatch.placement.load import Streams, WorkerLoad
from router.dispatch.placement.policy import Placement, RoutingPolicy
from router.dispatch.window import TICK_S, Window
from router.settings import DispatchSettings, Role
from router.stats.meters import Meters

TOKEN_BUDGET, SLOTS, BLOCKS, BLOCK_SIZE = 256, 256, 5800, 16  # those of the default model on a CPU
MEASURED_PROMPT = 1560
PHASES = (1536, 32), (128, 512)  # the mean tokens of prompt and output
ROLE_CHANGE_S = 2.0


@dataclass(frozen=True)
class Costs:
    decode_1_s: float
    decode_32_s: float
    prefill_s: float  # of MEASURED_PROMPT tokens
    copy_s: float  # their KV, out of one worker and into another

    @property
    def row_s(self) -> float:
        return (self.decode_32_s - self.decode_1_s) / 31

    def step_s(self, rows: int, prompt_tokens: int) -> float:
        decoding_s = self.decode_1_s + (rows - 1) * self.row_s if rows else 0
        return max(self.decode_1_s, decoding_s + prompt_tokens * self.prefill_s / MEASURED_PROMPT)

    def objectives(self, workers: int) -> ScalingTargets:
        """The objectives are three times the longest prompt's time alone, and the step of a batch of 32."""
        return ScalingTargets(3 * 1.5 * self.prefill_s, self.decode_32_s, workers, workers)


@dataclass(eq=False)
class Request:
    arrived_s: float
    prompt: int
    output: int
    uncomputed: int = 0
    owed: int = 0  # tokens
    first_token_s: float = inf
    home: "Worker | None" = None

    @property
    def demand(self) -> Demand:
        return Demand(self.prompt, 1, (self.prompt + self.output) // BLOCK_SIZE + 1)


class Worker(WorkerLoad):
    def __init__(self, role: Role, bit: int, costs: Costs) -> None:
        super().__init__(role, bit, SLOTS, BLOCKS)
        token_s = costs.prefill_s / MEASURED_PROMPT
        self.set_costs(WorkerCosts({1: StepCosts(costs.decode_1_s - costs.row_s, costs.row_s, 0.0, token_s, 0.0)}))
        self.waiting: deque[Request] = deque()
        self.joining: list[Request] = []
        self.batch: list[tuple[int, int, Request]] = []  # a heap, by the step that ends each
        self.steps = 0
        self.stepping = False


def make_load(costs: Costs, workers: int, seconds: float, share: float, seed: int) -> list[tuple[float, int, int]]:
    """Make Poisson arrivals. Either half would take `share` of the workers, if they were split just right for it."""
    chance, arrivals, now_s = random.Random(seed), [], 0.0
    while now_s < seconds:
        prompt, output = PHASES[now_s >= seconds / 2]
        work_s = costs.step_s(0, prompt) + output * costs.decode_32_s / 32
        now_s += chance.expovariate(share * workers / work_s)
        arrivals.append((now_s, round(prompt * chance.uniform(0.5, 1.5)), round(output * chance.uniform(0.5, 1.5))))
    return arrivals


class Simulation:
    def __init__(self, costs: Costs, workers: int, prefill: int, planned: bool) -> None:
        self.met = self.moves = 0
        self._costs, self._objectives = costs, costs.objectives(workers)
        self._settings = DispatchSettings("always")
        self._policy = RoutingPolicy(self._settings, TOKEN_BUDGET, BLOCK_SIZE)
        self._planner = AutoscalingPolicy(self._objectives) if planned else None
        self._workers = [Worker("prefill" if i < prefill else "decode", 1 << i, costs) for i in range(workers)]
        self._meters = Meters()
        self._window = Window(self._meters, SLOTS, BLOCKS)
        self._queue: deque[Request] = deque()
        self._events: list[tuple[float, int, Callable[..., None], tuple[object, ...]]] = []
        self._now_s, self._serial = 0.0, count(1)

    def run(self, arrivals: list[tuple[float, int, int]]) -> float:
        """Return the share of the requests that met both objectives. One that is refused meets neither."""
        for arrival in arrivals:
            self._after(arrival[0], self._arrive, Request(*arrival))
        for tick in range(int(arrivals[-1][0] / TICK_S)):
            self._after(tick * TICK_S, self._tick)
        while self._events:
            self._now_s, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        return self.met / len(arrivals)

    def _after(self, delay_s: float, action: Callable[..., None], *arguments: object) -> None:
        heapq.heappush(self._events, (self._now_s + delay_s, next(self._serial), action, arguments))

    def _arrive(self, request: Request) -> None:
        if len(self._queue) < self._settings.max_queued:
            self._queue.append(request)
        self._admit()

    def _admit(self) -> None:
        while self._queue:
            placement = self._policy.place(self._workers, self._queue[0].demand, self._now_s)
            if not isinstance(placement, Placement):
                return
            request, prefill = self._queue.popleft(), placement.prefill
            request.uncomputed, request.owed = request.prompt, request.output - 1
            self._assign(request, placement.decode)
            prefill.last_chosen = next(self._serial)
            prefill.set_prompt(request, placement.prompt)
            prefill.waiting.append(request)
            self._step(prefill)

    def _assign(self, request: Request, home: Worker | None) -> None:
        for worker, change in ((request.home, -1), (home, 1)):
            if worker:
                worker.requests += change
                worker.set_streams(request, Streams(1, 0) if change > 0 else None)
                worker.free_slots -= change
                worker.free_blocks -= change * request.demand.blocks
                worker.last_chosen = next(self._serial)
        request.home = home

    def _hand_over(self, request: Request) -> None:
        tokens = request.prompt + request.output - request.owed
        self._after(self._costs.copy_s * tokens / MEASURED_PROMPT, self._join, request)

    def _join(self, request: Request) -> None:
        assert request.home
        request.home.joining.append(request)
        self._step(request.home)

    def _step(self, worker: Worker) -> None:
        if worker.stepping:
            return
        for request in worker.joining:
            heapq.heappush(worker.batch, (worker.steps + request.owed, next(self._serial), request))
        worker.joining.clear()
        if worker.role == "prefill":
            self._migrate_streams(worker)
        rows = len(worker.batch)
        tokens = min(worker.queued_tokens, TOKEN_BUDGET - rows)
        if rows or tokens:
            worker.stepping, seconds = True, self._costs.step_s(rows, tokens)
            self._after(seconds, self._stepped, worker, rows, tokens, seconds)

    def _migrate_streams(self, worker: Worker) -> None:
        while worker.batch:
            last_step, _, request = worker.batch.pop()
            request.owed = last_step - worker.steps
            placement = self._policy.place_resume(self._workers, request.demand, self._now_s, must_fit=False)
            self._assign(request, placement and placement.decode)
            self._hand_over(request)

    def _stepped(self, worker: Worker, rows: int, tokens: int, seconds: float) -> None:
        worker.steps += 1
        self._meters.stepped(worker.role, seconds)
        self._meters.token_gap.add(seconds, rows)
        while tokens:
            request = worker.waiting[0]
            taken = min(tokens, request.uncomputed)
            tokens, request.uncomputed = tokens - taken, request.uncomputed - taken
            prompt = worker.prompts[request]._replace(start=request.prompt - request.uncomputed)
            worker.set_prompt(request, prompt if request.uncomputed else None)
            if not request.uncomputed:
                self._prefilled(worker.waiting.popleft(), worker)
        while worker.batch and worker.batch[0][0] <= worker.steps:
            self._finish(heapq.heappop(worker.batch)[2])
        worker.stepping = False
        self._step(worker)

    def _prefilled(self, request: Request, worker: Worker) -> None:
        request.first_token_s = self._now_s
        self._meters.first_token.add(self._now_s - request.arrived_s)
        if request.home is worker:
            worker.joining.append(request)
        else:
            self._hand_over(request)

    def _finish(self, request: Request) -> None:
        ttft_s = request.first_token_s - request.arrived_s
        tpot_s = (self._now_s - request.first_token_s) / (request.output - 1)
        self.met += ttft_s <= (self._objectives.ttft_s or inf) and tpot_s <= (self._objectives.tpot_s or inf)
        self._assign(request, None)
        self._admit()

    def _tick(self) -> None:
        self._window.tick(self._now_s)
        recent = self._window.read(self._workers, len(self._queue), 0.0)
        if self._planner and (plan := self._planner.decide(self._now_s, recent)):
            self._after(ROLE_CHANGE_S, self._split, plan.pools["prefill"])

    def _split(self, prefill: int) -> None:
        for index, worker in enumerate(self._workers):
            role: Role = "prefill" if index < prefill else "decode"
            self.moves += role != worker.role
            worker.role = worker.works_as = role


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--decode-1-ms", type=float, default=8.3, help="decode, 1 rows")
    parser.add_argument("--decode-32-ms", type=float, default=33.9, help="decode, 32 rows")
    parser.add_argument("--prefill-ms", type=float, default=1321.0, help=f"prefill, {MEASURED_PROMPT} tokens")
    parser.add_argument("--copy-ms", type=float, default=9.9, help="KV read and KV write together")
    parser.add_argument("--workers", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--load", type=float, default=0.7, help="the share of the workers that the load needs")
    parser.add_argument("--stride", type=int, default=1, help="try only every Nth fixed split")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    costs = Costs(*(ms / 1e3 for ms in (args.decode_1_ms, args.decode_32_ms, args.prefill_ms, args.copy_ms)))
    workers, objectives = args.workers, costs.objectives(args.workers)
    arrivals = make_load(costs, workers, args.seconds, args.load, args.seed)
    print(f"{len(arrivals):,} requests; first token in {objectives.ttft_s:.2f} s, then {objectives.tpot_s:.3f} s each")
    planned = Simulation(costs, workers, workers // 2, planned=True)
    print(f"planner, from an even split: {planned.run(arrivals):.1%} met both, with {planned.moves} role changes")
    fixed = {}
    for prefill in range(1, workers, args.stride):
        fixed[prefill] = Simulation(costs, workers, prefill, planned=False).run(arrivals)
        print(f"fixed {prefill}+{workers - prefill}: {fixed[prefill]:.1%}", flush=True)
    best = max(fixed, key=fixed.__getitem__)
    print(f"best fixed split, {best}+{workers - best}: {fixed[best]:.1%}")


if __name__ == "__main__":
    main()
