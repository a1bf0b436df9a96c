"""What one request needs, and the times that it can expect on each worker. There is no I/O here, and no clock."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Generic, NamedTuple, TypeVar

from llm_engine.cache.layout import CHUNK_TOKENS
from llm_engine.spec.costs import StepCosts
from llm_engine.spec.objectives import Objectives
from llm_engine.spec.precedence import Precedence
from router.dispatch.placement.load import QueuedPrompt, Streams, WorkerLoad
from router.dispatch.placement.pools import UsefulShares
from router.dispatch.placement.step_limits import EFFICIENT_STEPS, TYPICAL_OUTPUT_TOKENS, step_limit_s
from router.dispatch.placement.timeline import Outlook, play
from worker_link.messages import near_handoff_tokens

NOTICEABLE_S = 0.05
"""A transfer leaves the worker free, so it is given up for computing only if it takes this much longer."""
LEAST_STEPS, LEAST_OWN_STEPS = 1.25, 2.0
"""No limit is below this many of its streams' lone steps, so that prompts go on. A request's own gets the second."""
SHORT_STEPS = 2.0
"""A slice of a prompt is short if it takes no more than this many times a step's fixed cost."""
YIELDING_STEPS = 4.0
"""For a lighter tenant, the steps of a flood's prompts are cut down to no less than this many times that cost."""

W = TypeVar("W", bound=WorkerLoad)


class StoredPrefix(NamedTuple):
    tokens: int
    load_s: float  # for all of them


@dataclass(frozen=True)
class Demand:
    """What one request needs, and where its prefix is cached."""

    tokens: int
    streams: int  # the samples to decode; 0 if the request ends with its prefill
    blocks: int
    cached: dict[int, int] = field(default_factory=dict)  # tokens, by worker's bit
    stored: Sequence[StoredPrefix] = ()  # what the first tier has, what the first two have, and so on
    output_tokens: int = TYPICAL_OUTPUT_TOKENS  # at most, for each sample
    objectives: Objectives = field(default_factory=Objectives)  # its own
    precedence: Precedence = field(default_factory=Precedence)
    waited_s: float = 0.0  # since it arrived
    is_late: bool = False  # It has had `Wait.TURN`, and its `precedence` is delayed for that.
    is_contended: bool = False  # Other tenants are about, so it must wait in the fair queue and not on a worker.
    lighter_prompt_tokens: int | None = None  # of a lighter tenant, which must not wait for a long step of this one
    publish_token_s: float = 0.0  # for a token's KV, in a hand-off
    load_token_s: float = 0.0
    obstacle: str | None = None  # why its KV cannot be handed off

    @property
    def slots(self) -> int:
        """Return the batch slots that it takes where it decodes or, if it has no stream, where it is prefilled."""
        return max(1, self.streams)

    def cached_on(self, worker: WorkerLoad) -> int:
        return self.cached.get(worker.bit, 0)


class PrefillOption(NamedTuple, Generic[W]):
    """How the prompt would fare on one worker."""

    worker: W
    load_tokens: int  # the length of the stored prefix that is worth loading, if any is
    prompt: QueuedPrompt  # what is left to compute
    work_s: float  # of its own tokens
    first_token_s: float

    @property
    def tokens(self) -> int:
        return self.prompt.end - self.prompt.start


class Home(NamedTuple, Generic[W]):
    """How the streams would fare on one worker."""

    worker: W
    streams: Streams | None  # None if the request ends with its prefill
    fits: bool  # They would meet their objectives there, and so would the worker's other requests.


@dataclass(frozen=True)
class Forecast:
    """The predictions for one request at one moment."""

    demand: Demand
    objectives: Objectives  # those that it is scheduled by, its own among them
    limits_are_kept: bool  # No stream starts where it does not fit, so none can leave a prompt without time for long.
    token_budget: int
    now_s: float

    def short_slice(self, worker: WorkerLoad) -> int:
        costs = worker.costs_alone
        return max(1, min(round(SHORT_STEPS * costs.step_s / costs.token_s), self.token_budget))

    def min_slice(self, worker: WorkerLoad) -> int:
        """Return how many of its prompt's tokens a step takes even if that has no time left."""
        return 1 if self.limits_are_kept else self.short_slice(worker)

    def prefill(self, worker: W) -> PrefillOption[W]:
        """Predict the first token on a worker, from its own cache or from the stored prefix that is quickest."""
        demand, costs, cached = self.demand, worker.costs_now, self.demand.cached_on(worker)

        def option(load_tokens: int, load_s: float) -> PrefillOption[W]:
            start = min(max(cached, load_tokens), demand.tokens - 1)  # The last token always is computed.
            prompt, work_s = QueuedPrompt(start, demand.tokens, demand.precedence), costs.prompt_s(start, demand.tokens)
            if demand.precedence.urgent:
                computing_s = self._urgent_start_s(worker, costs) + costs.step_s + work_s
            else:
                computing_s = self._play(worker, costs, prompt, None).first_token_s
            own_s = computing_s * work_s / (worker.queued_s + work_s)  # It loads while earlier prompts are computed.
            return PrefillOption(worker, load_tokens, prompt, work_s, max(computing_s, load_s + own_s))

        best = option(0, 0.0)
        for tokens, load_s in demand.stored:
            if tokens > cached:
                loading = option(tokens, load_s * (1 - cached / tokens))
                if loading.first_token_s < best.first_token_s + NOTICEABLE_S:
                    best = loading
        return best

    def prompt_limit_s(self, costs: StepCosts) -> float:
        """Return the longest step of its prompt, which is about what a lighter tenant's prompt takes alone."""
        if not self.demand.lighter_prompt_tokens:
            return inf
        lighter_s = costs.prompt_s(0, self.demand.lighter_prompt_tokens)
        return min(max(lighter_s, YIELDING_STEPS * costs.step_s), EFFICIENT_STEPS * costs.step_s)

    def handoff_s(self, prefill: PrefillOption[W], target: WorkerLoad) -> float:
        """Predict the time from the first token until `target` has the KV. Most of it moves during the prefill."""
        demand = self.demand
        quicker_s, slower_s = sorted((demand.publish_token_s, demand.load_token_s))
        lacking, computed = demand.tokens - demand.cached_on(target), prefill.tokens
        of_last_step_s = min(lacking, computed, self.token_budget) * slower_s + CHUNK_TOKENS * quicker_s
        loads_behind_s = lacking * demand.load_token_s - prefill.first_token_s
        return max(of_last_step_s, loads_behind_s, min(lacking, computed) * slower_s - prefill.work_s)

    def moving_pays(self, option: PrefillOption[W]) -> bool:
        """Tell whether a stream's KV is moved to this worker sooner than it is computed there."""
        demand = self.demand
        moving_s = option.tokens * max(demand.publish_token_s, demand.load_token_s)
        return moving_s < option.first_token_s + NOTICEABLE_S

    def staying(self, prefill: PrefillOption[W]) -> Home[W]:
        """Predict the streams on the worker that computes their KV."""
        worker, costs = prefill.worker, prefill.worker.costs_now
        streams = self._streams(worker, costs, handoff_s=None)
        limit_s = min(streams.limit_s, worker.peak_s)
        all_at_once_s = costs.decode_s(worker.rows + streams.rows, worker.context + streams.context)
        fits = (
            all_at_once_s <= limit_s or self._play(worker, costs, prefill.prompt, streams).longest_decode_s <= limit_s
        )
        return Home(worker, streams, fits)

    def handed_off(self, prefill: PrefillOption[W], worker: W, handoff_s: float, is_forced: bool) -> Home[W]:
        """Predict the streams on another worker than that of their prefill. If `is_forced`, they cannot stay."""
        costs = worker.costs_beside(sum([each.is_busy or each is prefill.worker for each in worker.neighbours]))
        near_share = near_handoff_tokens(self.token_budget) / prefill.tokens
        lead_s = prefill.first_token_s if near_share >= 1 else near_share * prefill.work_s
        streams = self._streams(worker, costs, handoff_s)
        streams = streams._replace(starts_s=self.now_s + prefill.first_token_s, lead_s=lead_s)
        if min(streams.limit_s, worker.limit_s) == inf:
            return Home(worker, streams, True)
        # Prompts would fill every step to the limit, but streams alone reach their peak only now and then.
        peak_s = self._limit_s(worker, handoff_s, awaited_steps=0.5)
        streams = streams._replace(leeway_s=max(0.0, peak_s - streams.limit_s) if peak_s < inf else 0.0)
        if not worker.prompts:
            step_s = costs.decode_s(worker.rows + streams.rows, worker.context + streams.context)
            streams = streams._replace(lasts_s=self.demand.output_tokens * min(step_s, streams.limit_s))
        if self._limit_s(worker, handoff_s) < streams.limit_s <= self._limit_s(worker, None) and not is_forced:
            return Home(worker, streams, False)  # The hand-off itself would break their objective.
        outlook = self._play(worker, costs, None, streams)
        fits = outlook.longest_decode_s <= min(streams.limit_s + streams.leeway_s, worker.peak_s)
        return Home(worker, streams, fits and not outlook.makes_late)

    def useful_shares(self, prefill: PrefillOption[W]) -> UsefulShares:
        worker = prefill.worker

        def share(costs: StepCosts, limit_s: float) -> float:
            longest_s = min(limit_s, costs.step_s + costs.prompt_s(0, self.token_budget))
            return 1 - costs.step_s / max(longest_s, LEAST_STEPS * costs.step_s)

        with_handoffs = share(worker.costs_shared, self._limit_s(worker, self.handoff_s(prefill, worker)))
        with_own_streams = share(worker.costs_alone, self._limit_s(worker, None))
        return UsefulShares(share(worker.costs_shared, inf), with_handoffs, with_own_streams)

    def _urgent_start_s(self, worker: WorkerLoad, costs: StepCosts) -> float:
        """Predict the wait for the step that is under way, and for the urgent prompts that are there already."""
        step_s = costs.decode_s(worker.rows, worker.context) if worker.is_busy else 0.0
        if worker.prompts:
            step_s = max(step_s, worker.limit_s if worker.limit_s < inf else YIELDING_STEPS * costs.step_s)
            step_s -= min(max(0.0, self.now_s - worker.progress_at_s), step_s / 2)
        urgent = [each for each in worker.prompts.values() if each.precedence.urgent]
        return step_s + sum([costs.prompt_s(each.start, each.end) for each in urgent])

    def _streams(self, worker: WorkerLoad, costs: StepCosts, handoff_s: float | None) -> Streams:
        demand = self.demand
        foreseen = demand.streams * min(demand.output_tokens, TYPICAL_OUTPUT_TOKENS) * 2 // 3
        context = demand.streams * demand.tokens + foreseen
        lone_s = costs.decode_s(demand.streams, context)
        limit_s = self._limit_s(worker, handoff_s)
        if step_limit_s(self.objectives, demand.output_tokens, slowdown=1.0, handoff_s=None) < lone_s:
            limit_s = lone_s + EFFICIENT_STEPS * costs.step_s  # No schedule meets it, so others do not pay for it.
        if worker.role == "prefill" and limit_s < inf:  # So some workers keep short steps for a lighter tenant.
            limit_s = min(limit_s, self.prompt_limit_s(costs))
        limit_s = max(limit_s, (LEAST_OWN_STEPS if demand.objectives.limits_gaps else LEAST_STEPS) * lone_s)
        return Streams(demand.streams, context, limit_s, demand.output_tokens * limit_s, foreseen=foreseen)

    def _limit_s(self, worker: WorkerLoad, handoff_s: float | None, awaited_steps: float = 1.0) -> float:
        slowdown = worker.measured.slowdown
        return step_limit_s(self.objectives, self.demand.output_tokens, slowdown, handoff_s, awaited_steps)

    def _play(self, worker: WorkerLoad, costs: StepCosts, prompt: QueuedPrompt | None, new: Streams | None) -> Outlook:
        least = self.token_budget if prompt and self.demand.precedence.urgent else self.min_slice(worker)
        return play(worker, costs, range(least, self.token_budget), self.now_s, prompt, new)
