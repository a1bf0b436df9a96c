"""The routing policy chooses a request's workers by its objectives. It does no I/O, and has no clock.

1. A prompt goes to the worker on which its first token is predicted soonest. If that is too late for its TTFT, it goes
   after the prompts that can still meet theirs.
2. Its streams go where the steps stay within every stream's limit: to the decode pool, or else where it is prefilled.
   If they fit nowhere, the request waits.

`always` and `never` fix the pools that these steps choose from, and follow only objectives that somebody gave.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from math import inf
from typing import Generic, NamedTuple

from llm_engine.cache.layout import CHUNK_TOKENS
from llm_engine.spec.objectives import Objectives
from router.dispatch.placement.forecast import NOTICEABLE_S, Demand, Forecast, Home, PrefillOption, W
from router.dispatch.placement.load import QueuedPrompt, Streams, WorkerLoad
from router.dispatch.placement.pools import PoolBalance, UsefulShares
from router.dispatch.placement.selection import WorkerSelection
from router.dispatch.placement.step_limits import default_objectives
from router.settings import DispatchSettings

TTFT_MARGIN = 0.92
LATE_DELAY_TTFTS, MAX_LATE_DELAY_S = 10, 30.0
"""A request that can meet its TTFT nowhere counts as arriving this much later, so that it does not starve."""
_ONE_WORKER_A_HOST = "on shared cores, these objectives are met best without a prefill pool"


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
    shares: UsefulShares
    loads: bool = True  # for a stream that moves: whether moving its KV is quicker than computing it again


class _Pools(NamedTuple, Generic[W]):
    """The workers that a request may use."""

    prefill: Sequence[W]
    decode: Sequence[W]  # those that its streams may be handed off to
    may_stay: bool  # whether its streams may decode where it is prefilled
    reason: str | None = None  # given if the mode or a fault has decided


class RoutingPolicy:
    """The choice of whether to disaggregate a request, and of the workers that serve it."""

    def __init__(self, settings: DispatchSettings, token_budget: int, block_size: int) -> None:
        self._settings, self._token_budget = settings, token_budget
        self._selection = WorkerSelection(settings.routing, block_size)
        self._defaults = Objectives()
        self.objectives = settings.objectives  # those in force, once a worker has reported its costs
        self.lone_step_s = 0.0  # a lone stream's step on the quickest worker, once one has reported
        self.balance = PoolBalance(settings.objectives != Objectives())

    def update(self, workers: Sequence[WorkerLoad], now_s: float) -> None:
        """Divide the workers, and keep the default objectives. Call this often, and when the workers change."""
        if self._settings.disaggregate == "auto":
            self.balance.divide(workers, now_s)
        if costs := sorted(worker.costs_alone for worker in workers if worker.is_measured):
            self._defaults = default_objectives(costs[len(costs) // 2], self._defaults)
            self.objectives = self._settings.objectives.over(self._defaults)
            self.lone_step_s = min(each.decode_s(1, 0) for each in costs)

    def due_after_s(self, own: Objectives, is_late: bool) -> float:
        """Return the time from a request's arrival to its place in the order."""
        ttft_s = own.over(self.objectives).ttft_s or 0.0
        return ttft_s + min(LATE_DELAY_TTFTS * ttft_s, MAX_LATE_DELAY_S) if is_late else ttft_s

    def new_blocks(self, worker: WorkerLoad, demand: Demand) -> int:
        return self._selection.new_blocks(worker, demand)

    def place(self, workers: Sequence[W], demand: Demand, now_s: float) -> Placement[W] | Wait:
        """Choose a prefill worker and a decode worker, or say what the request must wait for."""
        pools = self._pools(workers, demand)
        if not pools.prefill or not (pools.decode or pools.may_stay):
            return Wait.ROOM
        forecast, waits_for = self._forecast(demand, now_s), self._waits_for(demand)
        options = self._prefill_options(pools, forecast)
        slack_s = TTFT_MARGIN * (forecast.objectives.ttft_s or inf) - demand.waited_s
        timely = [option for option in options if option.first_token_s <= slack_s]
        if not timely and waits_for.ttft_s:
            options = self._short_of_late_prompts(options)
        if not timely and not (demand.is_late and options):
            return Wait.TURN

        targets = self._selection.for_streams(pools.decode, demand)
        chosen = None
        for option, home in self._pairs(timely or options, targets, pools.may_stay, forecast):
            if home.fits or not (chosen or waits_for.limits_gaps):
                chosen = option, home
            if home.fits:
                break
        if not chosen:
            return Wait.ROOM
        reason = pools.reason or _reason(*chosen, forecast, is_timely=bool(timely))
        return self._placement(*chosen, forecast, reason, is_timely=bool(timely))

    def place_resume(self, workers: Sequence[W], demand: Demand, now_s: float, must_fit: bool) -> Placement[W] | None:
        """Choose a worker for a stream that has tokens. Unless it `must_fit`, it does not wait for room."""
        forecast, selection, mode = self._forecast(demand, now_s), self._selection, self._settings.disaggregate
        pool = [worker for worker in workers if worker.works_as == "decode" or mode == "never"] or list(workers)
        others = [worker for worker in workers if worker.works_as != pool[0].works_as and mode == "auto"]

        def pairs(candidates: list[W]) -> list[tuple[PrefillOption[W], Home[W]]]:
            options = [forecast.prefill(worker) for worker in selection.for_streams(candidates, demand)]
            return [(each, forecast.staying(each)) for each in selection.ranked(options, colocated=True)]

        roomy = selection.with_room(pool, demand)
        with_room = pairs([w for w in roomy if not w.is_resting] or roomy) + pairs(selection.with_room(others, demand))
        allowed = [(option, home) for option, home in with_room if home.fits]
        if not (allowed or (must_fit and self._waits_for(demand).limits_gaps)):
            allowed = with_room if with_room or must_fit else pairs(pool)
        if not allowed:
            return None
        option, home = allowed[0]
        placement = self._placement(option, home, forecast, reason="", is_timely=False)
        streams = home.streams and home.streams.started(now_s)
        min_slice, loads = forecast.short_slice(home.worker), forecast.moving_pays(option)
        return replace(placement, streams=streams, min_slice=min_slice, loads=loads)

    def _waits_for(self, demand: Demand) -> Objectives:
        """Return the objectives that keep a request in the queue, until it might time out there.

        Those from measured costs do so only while tenants compete.
        """
        cluster = self.objectives if demand.is_contended else self._settings.objectives
        is_patient = demand.waited_s < self._settings.queue_timeout_s / 2
        return demand.objectives.over(cluster) if is_patient else Objectives()

    def _forecast(self, demand: Demand, now_s: float) -> Forecast:
        cluster = self.objectives if self._settings.disaggregate == "auto" else self._settings.objectives
        limits_are_kept = self._settings.objectives.limits_gaps and self._waits_for(demand).limits_gaps
        return Forecast(demand, demand.objectives.over(cluster), limits_are_kept, self._token_budget, now_s)

    def _pools(self, workers: Sequence[W], demand: Demand) -> _Pools[W]:
        mode, with_room = self._settings.disaggregate, self._selection.with_room
        if mode == "never":
            return _Pools(with_room(workers, demand), (), True, "disaggregation is off")
        if len(roles := {worker.role for worker in workers}) < 2:
            reason = f"the {'decode' if 'prefill' in roles else 'prefill'} pool is empty"
            return _Pools(with_room(workers, demand), (), True, reason)
        if any(worker.is_resting for worker in workers):
            awake = with_room([worker for worker in workers if not worker.is_resting], demand)
            return _Pools(awake or with_room(workers, demand), (), True, _ONE_WORKER_A_HOST)
        decode = [worker for worker in workers if worker.works_as == "decode"]
        if demand.obstacle:
            return _Pools(with_room(workers if mode == "auto" else decode, demand), (), True, demand.obstacle)
        prefill = workers if mode == "auto" else [worker for worker in workers if worker.role == "prefill"]
        reason_given = None if mode == "auto" else "disaggregation is always on"
        if not demand.streams:  # It needs nothing of a decode worker, so the room where it is computed must bound it.
            return _Pools(with_room(prefill, demand), decode[:1], True, reason_given)
        # Any other prompt holds a prefill worker's blocks only while it is computed, so there is always room in turn.
        if not (decode := with_room(decode, demand)):
            prefill = with_room(prefill, demand)
        return _Pools(prefill, decode, mode == "auto", reason_given)

    def _prefill_options(self, pools: _Pools[W], forecast: Forecast) -> list[PrefillOption[W]]:
        """Predict the first token on the likeliest workers, and return them with the best first."""
        workers = self._selection.for_prompt(pools.prefill, forecast.demand)
        options = self._selection.ranked([forecast.prefill(worker) for worker in workers], colocated=not pools.decode)
        own_pool = [option for option in options if option.worker.works_as == "prefill"]
        free = [each for each in own_pool if not each.worker.is_busy or self._settings.routing != "cache-aware"]
        if pools.reason or not free or forecast.demand.is_late:
            return options
        # While the prefill pool has a free worker, the decode pool is asked first only for what disturbs no stream.
        handed_off_s = free[0].first_token_s + forecast.handoff_s(free[0], free[0].worker) + NOTICEABLE_S
        harmless = [each for each in options if _is_harmless(each, forecast) and each.first_token_s <= handed_off_s]
        if forecast.demand.streams and self._settings.routing == "cache-aware":
            harmless += [each for each in options if _is_same_work_on_idle_host(each, free[0])]
        return list(dict.fromkeys(harmless + own_pool + options))

    def _short_of_late_prompts(self, options: list[PrefillOption[W]]) -> list[PrefillOption[W]]:
        """Keep the workers with no more than a step of late prompts, unless waiting for a quicker one is far better."""

        def late_tokens(worker: WorkerLoad) -> int:
            return sum([each.end - each.start for each in worker.prompts.values() if not each.is_timely])

        soonest_s = min(option.first_token_s for option in options)
        quick = [option for option in options if option.first_token_s <= 2 * soonest_s]
        return [option for option in quick if late_tokens(option.worker) <= self._token_budget]

    def _pairs(
        self, options: list[PrefillOption[W]], targets: list[W], may_stay: bool, forecast: Forecast
    ) -> Iterator[tuple[PrefillOption[W], Home[W]]]:
        """Yield each prefill with each worker on which its streams could decode, with the best first."""
        for option in options:
            source = option.worker
            if not forecast.demand.streams:
                yield option, Home(targets[0] if targets and source.works_as == "prefill" else source, None, True)
                continue
            itself = self._selection.with_room([source], forecast.demand) if may_stay else []
            others = [worker for worker in targets if worker is not source]
            stays = source.works_as == "decode" or all(_prefills_beyond(each, option, forecast) for each in others)
            for worker in itself + others if stays else others + itself:
                if worker is source:
                    yield option, forecast.staying(option)
                elif (handoff_s := forecast.handoff_s(option, worker)) < option.work_s + NOTICEABLE_S or not may_stay:
                    yield option, forecast.handed_off(option, worker, handoff_s, is_forced=not may_stay)

    def _placement(
        self, option: PrefillOption[W], home: Home[W], forecast: Forecast, reason: str, is_timely: bool
    ) -> Placement[W]:
        worker = option.worker
        prompt = option.prompt._replace(is_timely=is_timely and bool(forecast.objectives.ttft_s))
        limit_s = forecast.prompt_limit_s(worker.costs_now)
        min_slice = forecast.min_slice(worker)
        return Placement(
            worker,
            home.worker,
            reason,
            prompt,
            home.streams,
            option.load_tokens,
            min_slice,
            limit_s,
            forecast.useful_shares(option),
        )


def _is_harmless(option: PrefillOption[W], forecast: Forecast) -> bool:
    """Tell whether a prompt hardly lengthens a step of a decode worker, or takes one step of an idle one."""
    worker = option.worker
    most_tokens = forecast.short_slice(worker) if worker.rows else forecast.token_budget
    return worker.works_as == "decode" and worker.queued_tokens + option.tokens <= most_tokens


def _is_same_work_on_idle_host(option: PrefillOption[W], prefill: PrefillOption[W]) -> bool:
    """Tell whether a decode worker would compute no more than `prefill`, on the same cores, beside no other request.

    Their times are not compared, since they differ only by the noise in their costs.
    """
    worker = option.worker
    has_same_cores = worker.works_as == "decode" and worker.shares_cores and prefill.worker in worker.neighbours
    return has_same_cores and worker.is_host_idle and option.tokens < prefill.tokens + CHUNK_TOKENS


def _prefills_beyond(worker: WorkerLoad, option: PrefillOption[W], forecast: Forecast) -> bool:
    """Tell whether a neighbour has only prompts, and still a whole step of them when this prompt is computed."""
    has_only_prompts = worker.streams.keys() <= worker.prompts.keys()
    tokens_left = worker.queued_tokens - option.worker.queued_tokens - option.tokens
    return worker in option.worker.neighbours and has_only_prompts and tokens_left > forecast.token_budget


def _reason(option: PrefillOption[W], home: Home[W], forecast: Forecast, is_timely: bool) -> str:
    """Say why `auto` has chosen these workers."""
    worker = option.worker
    if not is_timely:
        reason = "it could meet its TTFT nowhere, so it went after the requests that could"
    elif worker.works_as == "prefill":
        reason = "the prefill pool meets its TTFT"
    elif _is_harmless(option, forecast):
        reason = "its uncached part disturbs no running stream"
    elif worker.shares_cores and worker.is_host_idle:
        reason = "the host was idle, so a hand-off would gain nothing"
    else:
        reason = "its first token comes soonest on a worker that decodes"
    if home.streams and home.worker is worker and worker.works_as == "prefill":
        if any(_prefills_beyond(each, option, forecast) for each in worker.neighbours if each.works_as == "decode"):
            reason += "; it decodes there too, since the decode worker is computing a long prompt"
        else:
            reason += "; it decodes there too, since no hand-off meets its objectives"
    return reason if home.fits else f"{reason}; no worker has time for its streams"
