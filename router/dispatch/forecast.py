"""What one request needs, and the times that it can expect on each worker. There is no I/O here, and no clock."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Generic, NamedTuple, TypeVar

from llm_engine.cache.layout import CHUNK_TOKENS
from llm_engine.spec.costs import StepCosts
from llm_engine.spec.objectives import Objectives
from llm_engine.spec.precedence import Precedence
from router.dispatch.load import Streams, WorkerLoad
from router.dispatch.step_limits import EFFICIENT_STEPS, TYPICAL_OUTPUT_TOKENS, step_limit_s

NOTICEABLE_S = 0.05
"""A transfer leaves the worker free, so it is given up for computing only if it takes this much longer."""
LEAST_STEPS, LEAST_OWN_STEPS = 1.25, 2.0
"""No limit is below this many of its streams' lone steps, so that prompts go on. A request's own gets the second."""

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
    over_share: bool = False  # A lighter tenant is about, whose prompts must not wait for a long step of this one.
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
    start: int  # the first token to compute
    work_s: float  # of its own tokens
    queued_s: float  # of the tokens before them
    first_token_s: float


class Forecast:
    """The predictions for one request at one moment."""

    def __init__(self, demand: Demand, objectives: Objectives, min_slice: int, token_budget: int, now_s: float) -> None:
        """`objectives` are those that it is scheduled by, its own among them."""
        self.demand, self.objectives, self.now_s = demand, objectives, now_s
        self._slices = range(token_budget if demand.precedence.urgent else min_slice, token_budget)

    def prefill(self, worker: W, costs: StepCosts) -> PrefillOption[W]:
        """Predict the first token on a worker, from its own cache or from the stored prefix that is quickest."""
        demand, cached = self.demand, self.demand.cached_on(worker)
        queued_s = worker.work_before_s(demand.precedence, costs)
        best = self._prefill_from(worker, costs, queued_s, cached, load_tokens=0, load_s=0.0)
        for tokens, load_s in demand.stored:
            if tokens > max(cached, best.load_tokens):
                option = self._prefill_from(worker, costs, queued_s, tokens, tokens, load_s * (1 - cached / tokens))
                if option.first_token_s < best.first_token_s + NOTICEABLE_S:
                    best = option
        return best

    def handoff_s(self, prefill: PrefillOption[W], target: WorkerLoad) -> float:
        """Predict the time from the first token until `target` has the KV. Most of it moves during the prefill."""
        demand = self.demand
        quicker_s, slower_s = sorted((demand.publish_token_s, demand.load_token_s))
        lacking, computed = demand.tokens - demand.cached_on(target), demand.tokens - prefill.start
        of_last_step_s = min(lacking, computed, self._slices.stop) * slower_s + CHUNK_TOKENS * quicker_s
        behind_s = max(lacking * demand.load_token_s - prefill.first_token_s, computed * slower_s - prefill.work_s)
        return max(of_last_step_s, behind_s)

    def moving_pays(self, option: PrefillOption[W]) -> bool:
        """Tell whether a stream's KV is moved to this worker sooner than it is computed there."""
        demand = self.demand
        moving_s = (demand.tokens - option.start) * max(demand.publish_token_s, demand.load_token_s)
        return moving_s < option.first_token_s + NOTICEABLE_S

    def streams(self, worker: WorkerLoad, costs: StepCosts, starts_s: float, handoff_s: float | None) -> Streams:
        """Describe the request's streams on a worker. `handoff_s` is None if they are prefilled there."""
        demand = self.demand
        foreseen = demand.streams * min(demand.output_tokens, TYPICAL_OUTPUT_TOKENS) * 2 // 3
        context = demand.streams * demand.tokens + foreseen
        lone_s = costs.decode_s(demand.streams, context)
        limit_s = self.step_limit_s(worker, handoff_s)
        if self.step_limit_s(worker, None) < lone_s:  # No schedule meets its objective, so others do not pay for it.
            limit_s = lone_s + EFFICIENT_STEPS * costs.step_s
        limit_s = max(limit_s, (LEAST_OWN_STEPS if demand.objectives.limits_gaps else LEAST_STEPS) * lone_s)
        ends_s = max(starts_s, self.now_s) + demand.output_tokens * limit_s
        return Streams(demand.streams, context, limit_s, starts_s, ends_s, handoff_s is not None, foreseen)

    def step_limit_s(self, worker: WorkerLoad, handoff_s: float | None) -> float:
        return step_limit_s(self.objectives, self.demand.output_tokens, worker.measured.slowdown, handoff_s)

    def fits(self, worker: WorkerLoad, costs: StepCosts, streams: Streams) -> bool:
        """Tell whether the worker's steps, with these streams, stay within their limit and that of the others."""
        limit_s = min(streams.limit_s, worker.limit_s)
        return limit_s == inf or worker.longest_decode_s(streams, costs, self.now_s) <= limit_s

    def delays_prompts(self, worker: WorkerLoad, costs: StepCosts, streams: Streams) -> bool:
        """Tell whether these streams would make the last of the worker's timely prompts miss its TTFT."""
        timely = [each.precedence for each in worker.prompts.values() if each.is_timely]
        if not timely:
            return False
        last = max(timely, key=lambda precedence: precedence.due_s)
        work_s = worker.work_before_s(last, costs)
        return self.now_s + worker.compute_s(work_s, costs, self._slices, self.now_s, streams) > last.due_s

    def _prefill_from(
        self, worker: W, costs: StepCosts, queued_s: float, known: int, load_tokens: int, load_s: float
    ) -> PrefillOption[W]:
        start = min(known, self.demand.tokens - 1)  # The last token always is computed.
        work_s = costs.prompt_s(start, self.demand.tokens)
        first_token_s = worker.compute_s(queued_s + work_s, costs, self._slices, self.now_s)
        if load_s:  # The load goes on while the worker computes the prompts before it.
            first_token_s = max(first_token_s, load_s + first_token_s * work_s / (queued_s + work_s))
        return PrefillOption(worker, load_tokens, start, work_s, queued_s, first_token_s)
