"""What the router has given one worker, and what that worker has measured of its own costs."""

from dataclasses import dataclass, field
from math import inf
from operator import attrgetter
from typing import NamedTuple

from llm_engine.spec.costs import StepCosts, WorkerCosts
from llm_engine.spec.precedence import Precedence
from router.settings import Role

_IS_BUSY = attrgetter("is_busy")


class QueuedPrompt(NamedTuple):
    """The positions of a prompt that a worker has yet to compute."""

    start: int
    end: int
    precedence: Precedence
    is_timely: bool = False  # It was predicted to meet its TTFT, so no new stream may slow it beyond that.


class Streams(NamedTuple):
    """The samples of one request that decode on a worker, or soon will."""

    rows: int
    context: int  # their tokens together
    limit_s: float = inf  # the longest step that meets their objective
    lasts_s: float = inf  # if they use all their `max_tokens`
    starts_s: float = -inf  # the time at which they started, or at which their hand-off is expected
    lead_s: float | None = None  # Their limit holds for this long before a hand-off. None once they have started.
    foreseen: int = 0  # the part of `context` that they have yet to generate
    leeway_s: float = 0.0  # Other streams, unlike prompts, may take a step this far beyond their limit.

    def started(self, now_s: float) -> "Streams":
        return self._replace(starts_s=now_s, lead_s=None)

    def grown(self, tokens: int) -> "Streams":
        unforeseen = max(0, tokens - self.foreseen)
        return self._replace(context=self.context + unforeseen, foreseen=max(0, self.foreseen - tokens))

    def without_one(self) -> "Streams | None":
        rows = self.rows - 1
        return self._replace(rows=rows, context=self.context * rows // self.rows) if rows else None


@dataclass(eq=False)
class WorkerLoad:
    """One worker's room, its prompts and its streams. Streams whose owner has a prompt here start after that."""

    role: Role
    bit: int  # its mark in the prefix index
    free_slots: int  # of its batch, which has `max_num_seqs`
    free_blocks: int
    requests: int = 0
    last_chosen: int = 0  # counts up over all the workers
    total_blocks: int = 0  # the size of its own pool, where that is known
    neighbours: list["WorkerLoad"] = field(default_factory=list, repr=False)  # the others on its host's CPU

    def __post_init__(self) -> None:
        self.works_as = self.role  # Under `auto` a pool may lend it to the other.
        self.is_resting = False  # It leaves its cores to a neighbour, and takes only what that has no room for.
        self.prompts: dict[object, QueuedPrompt] = {}  # by owner
        self.streams: dict[object, Streams] = {}
        self.queued_tokens = self.rows = self.context = 0  # sums over those
        self.is_busy = False  # It has some of either.
        self.limit_s = self.peak_s = inf  # the least of its streams' limits, without their leeway and with it
        self.progress_at_s = inf  # when it last told how far its prompts are, or was given its first
        self.set_costs(WorkerCosts({1: StepCosts()}))
        self.is_measured = False

    @property
    def costs_now(self) -> StepCosts:
        """The costs with the cores that its busy neighbours leave it."""
        return self.costs_beside(sum(map(_IS_BUSY, self.neighbours)))

    @property
    def costs_shared(self) -> StepCosts:
        """The costs while all its neighbours are busy."""
        return self.costs_beside(len(self.neighbours))

    @property
    def shares_cores(self) -> bool:
        return self.measured.max_threads * (1 + len(self.neighbours)) > self.measured.host_cores > 1

    @property
    def is_host_idle(self) -> bool:
        return not (self.is_busy or any(map(_IS_BUSY, self.neighbours)))

    def costs_beside(self, busy_neighbours: int) -> StepCosts:
        if busy_neighbours not in self._costs_beside:
            self._costs_beside[busy_neighbours] = self.measured.beside(busy_neighbours)
        return self._costs_beside[busy_neighbours]

    def set_costs(self, measured: WorkerCosts) -> None:
        self.measured, self.costs_alone, self.is_measured = measured, measured.beside(0), True
        self._costs_beside: dict[int, StepCosts] = {}
        self._summarize()

    def set_prompt(self, owner: object, prompt: QueuedPrompt | None) -> None:
        if old := self.prompts.pop(owner, None):
            self.queued_tokens -= old.end - old.start
        if prompt:
            self.prompts[owner] = prompt
            self.queued_tokens += prompt.end - prompt.start
        self._summarize()

    def set_streams(self, owner: object, streams: Streams | None) -> None:
        if old := self.streams.pop(owner, None):
            self.rows -= old.rows
            self.context -= old.context
        if streams:
            self.streams[owner] = streams
            self.rows += streams.rows
            self.context += streams.context
        if old and not (streams and (streams.limit_s, streams.leeway_s) == (old.limit_s, old.leeway_s)):
            self._find_limits()
        elif streams:
            self.limit_s = min(self.limit_s, streams.limit_s)
            self.peak_s = min(self.peak_s, streams.limit_s + streams.leeway_s)
        self._summarize()

    def _find_limits(self) -> None:
        self.limit_s = min([each.limit_s for each in self.streams.values()], default=inf)
        self.peak_s = min([each.limit_s + each.leeway_s for each in self.streams.values()], default=inf)

    def _summarize(self) -> None:
        """Keep the rough figures by which the few workers are picked whose times are worth predicting."""
        costs = self.costs_alone
        self.is_busy = bool(self.prompts or self.streams)
        self.decode_s = costs.decode_s(self.rows, self.context)
        self.queued_s = self.queued_tokens * costs.token_s
        spare_share = max(0.1, 1 - self.decode_s / self.limit_s)
        self.wait_s = (self.queued_s + 10 * self.decode_s) / spare_share
