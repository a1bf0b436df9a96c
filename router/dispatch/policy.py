"""The routing policy chooses a request's workers by its objectives. It does no I/O, and has no clock.

1. A prompt goes to the worker on which its first token is predicted soonest. If that is too late for its TTFT, it goes
   after the prompts that can still meet theirs.
2. Its streams go where the steps stay within every stream's limit: to the decode pool, or else where it is prefilled.
   If they fit nowhere, the request waits.

`always` and `never` fix the pools that these steps choose from, and follow only objectives that somebody gave.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from heapq import nlargest, nsmallest
from math import inf
from operator import attrgetter
from typing import Any, Generic, NamedTuple

from llm_engine.spec.objectives import Objectives
from router.dispatch.forecast import NOTICEABLE_S, Demand, Forecast, PrefillOption, W
from router.dispatch.load import QueuedPrompt, Streams, WorkerLoad
from router.dispatch.pools import PoolBalance
from router.dispatch.step_limits import EFFICIENT_STEPS, TYPICAL_OUTPUT_TOKENS, default_objectives
from router.settings import DispatchSettings

CANDIDATES = 4
"""Times are predicted for this many workers of a pool, and for two more that cache the most of the prompt."""
TTFT_MARGIN = 0.92
SHORT_STEPS = 2.0
"""A prompt is short if it adds no more than this many of a step's fixed cost to one step."""
MAX_LATE_DELAY_S = 30.0
STALE_DEFAULTS = 1.5
"""The default objectives are taken anew once the measured costs have changed by this factor."""


class Wait(Enum):
    """Why a request cannot be placed yet."""

    ROOM = "no worker has the batch slots, the KV blocks, or the time in its steps"
    TURN = "it can meet its TTFT nowhere, so it goes after the requests that can"


@dataclass(frozen=True)
class Placement(Generic[W]):
    """The two workers of a request, which may be the same, what each is given, and the reason that users see."""

    prefill: W
    decode: W
    reason: str
    prompt: QueuedPrompt
    streams: Streams | None
    load_tokens: int  # the longest stored prefix to load
    min_slice: int
    prompt_limit_s: float  # on the steps that compute its prompt
    loads: bool = True  # for a stream that moves: whether moving its KV is quicker than computing it again


class _Pools(NamedTuple, Generic[W]):
    """The workers that a request may use."""

    prefill: Sequence[W]
    decode: Sequence[W]  # those that its streams may be handed off to
    may_stay: bool  # whether its streams may decode where it is prefilled
    reason: str | None  # given if the mode or a fault has decided


class RoutingPolicy:
    """The choice of whether to disaggregate a request, and of the workers that serve it."""

    def __init__(self, settings: DispatchSettings, token_budget: int, block_size: int) -> None:
        self._settings, self._token_budget, self._block_size = settings, token_budget, block_size
        self._defaults = Objectives()
        self.objectives = settings.objectives  # those in force, once a worker has reported its costs
        self.balance = PoolBalance()

    def update(self, workers: Sequence[WorkerLoad], now_s: float) -> None:
        """Divide the workers, and keep the default objectives. Call this often, and when the workers change."""
        if self._settings.disaggregate == "auto":
            self.balance.divide(workers, now_s)
        if costs := sorted(worker.costs_alone for worker in workers if worker.is_measured):
            defaults = default_objectives(costs[len(costs) // 2])
            if _differ(defaults.ttft_s, self._defaults.ttft_s) or _differ(defaults.itl_s, self._defaults.itl_s):
                self._defaults, self.objectives = defaults, self._settings.objectives.over(defaults)

    def due_after_s(self, own: Objectives, is_late: bool) -> float:
        """Return the time from a request's arrival to its place in the order. A late one's delay is bounded."""
        ttft_s = own.over(self.objectives).ttft_s or 0.0
        return ttft_s + min(10 * ttft_s, MAX_LATE_DELAY_S) if is_late else ttft_s

    def place(self, workers: Sequence[W], demand: Demand, now_s: float) -> Placement[W] | Wait:
        """Choose a prefill worker and a decode worker, or say what the request must wait for."""
        pools = self._pools(workers, demand)
        if not pools.prefill or not (pools.decode or pools.may_stay):
            return Wait.ROOM
        forecast = self._forecast(pools.prefill[0], demand, now_s)
        # Only objectives that somebody gave keep a request in the queue, and they never make it time out there.
        given = demand.objectives.over(self._settings.objectives)
        may_wait = demand.waited_s < self._settings.queue_timeout_s / 2
        options = self._prefill_options(pools, forecast)
        slack_s = TTFT_MARGIN * (forecast.objectives.ttft_s or inf) - demand.waited_s
        timely = [option for option in options if option.first_token_s <= slack_s]
        if not timely:
            if not demand.is_late:
                return Wait.TURN
            if given.ttft_s and may_wait and not (options := self._nearly_idle(options)):
                return Wait.TURN
        homes = self._candidates(pools.decode, demand, attrgetter("decode_s"))
        for must_fit in (True,) if given.limits_gaps and may_wait else (True, False):
            for option in timely or options:
                for home, streams in self._homes(option, homes, pools.may_stay, forecast, must_fit):
                    reason = pools.reason or self._reason(option, home, forecast, bool(timely))
                    return self._placement(option, home, streams, reason, forecast, bool(timely))
        return Wait.ROOM

    def place_resume(self, workers: Sequence[W], demand: Demand, now_s: float, must_fit: bool) -> Placement[W] | None:
        """Choose a worker for a stream that has tokens. Unless it `must_fit`, it does not wait for room."""
        if not workers:
            return None
        forecast = self._forecast(workers[0], demand, now_s)
        pool = [w for w in workers if w.works_as == "decode" or self._settings.disaggregate == "never"] or workers
        others = workers if self._settings.disaggregate == "auto" else pool
        waits_for_steps = must_fit and demand.objectives.over(self._settings.objectives).limits_gaps
        choices = [(self._with_room(pool, demand), True), (self._with_room(others, demand), True)]
        choices += [] if waits_for_steps else [(self._with_room(pool, demand), False)]
        choices += [] if must_fit else [(list(pool), False)]
        for candidates, checks_steps in choices:
            candidates = self._candidates(candidates, demand, attrgetter("decode_s"))
            for option in self._ranked([forecast.prefill(w, w.costs_now) for w in candidates], colocated=True):
                worker, costs = option.worker, option.worker.costs_now
                streams = forecast.streams(worker, costs, -inf, None)
                if not checks_steps or forecast.fits(worker, costs, streams):
                    placement = self._placement(option, worker, streams, "", forecast, is_timely=False)
                    min_slice = max(placement.min_slice, self._short_slice(worker))
                    return replace(placement, min_slice=min_slice, loads=forecast.moving_pays(option))
        return None

    def new_blocks(self, worker: WorkerLoad, demand: Demand) -> int:
        """Return how many KV blocks the request would take beyond those that the worker caches for it."""
        return demand.blocks - demand.cached_on(worker) // self._block_size

    def _forecast(self, worker: WorkerLoad, demand: Demand, now_s: float) -> Forecast:
        cluster = self.objectives if self._settings.disaggregate == "auto" else self._settings.objectives
        return Forecast(
            demand, demand.objectives.over(cluster), self._min_slice(worker, demand), self._token_budget, now_s
        )

    def _min_slice(self, worker: WorkerLoad, demand: Demand) -> int:
        """Return the least slice of its prompt. Where streams need not fit in their limit, they must not starve it."""
        keeps_limits = self._settings.objectives.limits_gaps and demand.waited_s < self._settings.queue_timeout_s / 2
        return 1 if keeps_limits else self._short_slice(worker)

    def _short_slice(self, worker: WorkerLoad) -> int:
        costs = worker.costs_alone
        return max(1, min(round(SHORT_STEPS * costs.step_s / costs.token_s), self._token_budget))

    def _pools(self, workers: Sequence[W], demand: Demand) -> _Pools[W]:
        mode = self._settings.disaggregate
        if mode == "never":
            return _Pools(self._with_room(workers, demand), (), True, "disaggregation is off")
        decode = [worker for worker in workers if worker.works_as == "decode"]
        prefill = [worker for worker in workers if worker.works_as == "prefill"]
        if not prefill or not decode:
            reason = f"the {'decode' if prefill else 'prefill'} pool is empty"
            return _Pools(self._with_room(workers, demand), (), True, reason)
        if demand.obstacle:
            return _Pools(self._with_room(workers if mode == "auto" else decode, demand), (), True, demand.obstacle)
        reason_given = "disaggregation is always on" if mode == "always" else None
        prefill = list(workers) if mode == "auto" else prefill
        if not demand.streams:  # It needs nothing of a decode worker, so the room where it is computed must bound it.
            return _Pools(self._with_room(prefill, demand), decode[:1], True, reason_given)
        # Any other prompt holds a prefill worker's blocks only while it is computed, so there is always room in turn.
        if not (decode := self._with_room(decode, demand)) and mode == "auto":
            prefill = self._with_room(prefill, demand)
        return _Pools(prefill, decode, mode == "auto", reason_given)

    def _prefill_options(self, pools: _Pools[W], forecast: Forecast) -> list[PrefillOption[W]]:
        """Predict the first token on the likeliest workers, and return them with the best first."""
        demand = forecast.demand
        workers = self._candidates(pools.prefill, demand, attrgetter("wait_s"))
        options = self._ranked([forecast.prefill(w, w.costs_now) for w in workers], colocated=not pools.decode)
        if pools.reason or self._settings.routing != "cache-aware":
            return sorted(options, key=lambda option: option.worker.works_as == "decode" and not pools.reason)
        free = next((each for each in options if each.worker.works_as == "prefill" and not each.worker.is_busy), None)
        if not free:
            return options
        # While the prefill pool has a free worker, the decode pool computes only what disturbs no stream.
        handed_off_s = free.first_token_s + forecast.handoff_s(free, free.worker) + NOTICEABLE_S
        harmless = [each for each in options if self._is_harmless(each, demand) and each.first_token_s <= handed_off_s]
        return harmless + sorted(options, key=lambda option: option.worker.works_as == "decode")

    def _is_harmless(self, option: PrefillOption[W], demand: Demand) -> bool:
        """Tell whether a prompt hardly lengthens a step of a decode worker, or takes one step of an idle one."""
        worker = option.worker
        tokens = worker.queued_tokens + demand.tokens - option.start
        return worker.works_as == "decode" and tokens <= (
            self._short_slice(worker) if worker.rows else self._token_budget
        )

    def _nearly_idle(self, options: list[PrefillOption[W]]) -> list[PrefillOption[W]]:
        """Keep the workers that will soon be out of prompts, unless waiting for a quicker one is far better."""
        soonest_s = min(option.first_token_s for option in options)
        return [
            option
            for option in options
            if option.worker.queued_tokens <= self._token_budget and option.first_token_s <= 2 * soonest_s
        ]

    def _homes(
        self, prefill: PrefillOption[W], others: list[W], may_stay: bool, forecast: Forecast, must_fit: bool
    ) -> Iterator[tuple[W, Streams | None]]:
        """Yield the workers on which the streams of this prefill could decode, with the best first."""
        source, demand = prefill.worker, forecast.demand
        if not demand.streams:
            yield others[0] if others and source.works_as == "prefill" else source, None
            return
        others = sorted(others, key=self._key(lambda worker: self._decode_s(worker, demand)))
        stays = [source] if may_stay and self._with_room([source], demand) else []
        for worker in stays + others if source.works_as == "decode" else others + stays:
            starts_s, costs = forecast.now_s + prefill.first_token_s, worker.costs_now
            if worker is source:
                streams = forecast.streams(worker, costs, starts_s, None)
                if not must_fit or forecast.fits(worker, costs, streams):
                    yield worker, streams
                continue
            handoff_s = forecast.handoff_s(prefill, worker)
            if may_stay and handoff_s > prefill.work_s + NOTICEABLE_S:
                continue
            if source in worker.neighbours:
                costs = worker.measured.beside(max(1, sum(each.is_busy for each in worker.neighbours)))
            streams = forecast.streams(worker, costs, starts_s, handoff_s)
            needed_s, without_handoff_s = forecast.step_limit_s(worker, handoff_s), forecast.step_limit_s(worker, None)
            if must_fit and may_stay and needed_s < streams.limit_s <= without_handoff_s:
                continue  # The hand-off itself would break the objective.
            if not must_fit or (
                forecast.fits(worker, costs, streams) and not forecast.delays_prompts(worker, costs, streams)
            ):
                yield worker, streams

    def _placement(
        self,
        option: PrefillOption[W],
        home: W,
        streams: Streams | None,
        reason: str,
        forecast: Forecast,
        is_timely: bool,
    ) -> Placement[W]:
        demand, worker = forecast.demand, option.worker
        precedence = demand.precedence
        if demand.is_late and demand.objectives.over(self._settings.objectives).ttft_s:  # It has waited for its turn.
            due_s = forecast.now_s + self.due_after_s(demand.objectives, is_late=False)
            precedence = precedence._replace(due_s=min(precedence.due_s, due_s))
        prompt = QueuedPrompt(option.start, demand.tokens, precedence, is_timely and bool(forecast.objectives.ttft_s))
        limit_s = EFFICIENT_STEPS * worker.costs_now.step_s if demand.over_share else inf
        min_slice = self._min_slice(worker, demand)
        return Placement(worker, home, reason, prompt, streams, option.load_tokens, min_slice, limit_s)

    def _reason(self, option: PrefillOption[W], home: W, forecast: Forecast, is_timely: bool) -> str:
        """Say why `auto` has chosen these workers."""
        worker = option.worker
        if not is_timely:
            reason = "it could meet its TTFT nowhere, and went after the requests that could"
        elif worker.works_as == "prefill":
            reason = "the prefill pool meets its TTFT"
        elif self._is_harmless(option, forecast.demand):
            reason = "its uncached part disturbs no running stream"
        else:
            reason = "its first token comes soonest in the spare time of a decode worker"
        if home is worker and worker.works_as == "prefill" and forecast.demand.streams:
            reason += "; it stays there, since no hand-off would meet its objectives"
        return reason

    def _candidates(self, workers: Sequence[W], demand: Demand, rough_s: Callable[[W], float]) -> list[W]:
        """Pick the few workers whose times are worth predicting, so that a large cluster costs little more."""
        if len(workers) <= CANDIDATES:
            return list(workers)
        if self._settings.routing != "cache-aware":
            return nsmallest(CANDIDATES, workers, key=self._key(rough_s))
        best = sorted(workers, key=rough_s)
        holders = nlargest(2, best, key=demand.cached_on) if demand.cached else []
        return list(dict.fromkeys(best[:CANDIDATES] + holders))

    def _ranked(self, options: list[PrefillOption[W]], colocated: bool) -> list[PrefillOption[W]]:
        expected_s = {o.worker: o.first_token_s + (_crowding_s(o.worker) if colocated else 0.0) for o in options}
        key = self._key(expected_s.__getitem__)
        return sorted(options, key=lambda option: key(option.worker))

    def _key(self, expected_s: Callable[[W], float]) -> Callable[[W], Any]:
        """Return the key by which `--routing` sorts workers."""
        match self._settings.routing:
            case "round-robin":
                return attrgetter("last_chosen")
            case "least-loaded":
                return lambda worker: (worker.queued_tokens + worker.rows, worker.last_chosen)
        return lambda worker: (expected_s(worker), -worker.free_blocks, worker.last_chosen)

    def _with_room(self, workers: Sequence[W], demand: Demand) -> list[W]:
        """Keep the workers in which the request fits. An idle one takes any, so that many samples can run at all."""
        slots, blocks = demand.slots, demand.blocks
        return [
            w
            for w in workers
            if (slots <= w.free_slots and (blocks <= w.free_blocks or self.new_blocks(w, demand) <= w.free_blocks))
            or not w.requests
        ]

    def _decode_s(self, worker: WorkerLoad, demand: Demand) -> float:
        """Estimate the time that loading the KV, and sharing the worker's steps, would add to an answer."""
        return (demand.tokens - demand.cached_on(worker)) * demand.load_token_s + _crowding_s(worker) + worker.queued_s


def _crowding_s(worker: WorkerLoad) -> float:
    """Estimate the time that the worker's other streams would add to an answer."""
    return TYPICAL_OUTPUT_TOKENS / 2 * (worker.decode_s - worker.costs_alone.step_s)


def _differ(new_s: float | None, old_s: float | None) -> bool:
    return not (new_s and old_s and 1 / STALE_DEFAULTS < new_s / old_s < STALE_DEFAULTS)
