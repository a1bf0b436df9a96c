"""What the router has given one worker, and the times that follow from that and from the worker's measured costs."""

from bisect import insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from heapq import merge
from math import inf
from typing import NamedTuple

from llm_engine.spec.costs import StepCosts, WorkerCosts
from llm_engine.spec.precedence import Precedence
from router.settings import Role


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
    starts_s: float = -inf  # This is predicted while their prompt is computed, and -inf once they have started.
    ends_s: float = inf  # if they use all their `max_tokens`
    lead_s: float = 0.0  # Before a hand-off, their limit holds for this long already.
    foreseen: int = 0  # the part of `context` that they have yet to generate

    def started(self, now_s: float) -> "Streams":
        return (
            self if self.starts_s == -inf else self._replace(starts_s=-inf, ends_s=self.ends_s + now_s - self.starts_s)
        )

    def grown(self, tokens: int) -> "Streams":
        unforeseen = max(0, tokens - self.foreseen)
        return self._replace(context=self.context + unforeseen, foreseen=max(0, self.foreseen - tokens))

    def without_one(self) -> "Streams | None":
        rows = self.rows - 1
        return self._replace(rows=rows, context=self.context * rows // self.rows) if rows else None


class _Change(NamedTuple):
    """What comes or goes at a time."""

    at_s: float
    rows: int
    context: int
    limits: int  # requests that limit the steps


@dataclass(eq=False)
class WorkerLoad:
    """One worker's room, its prompts and its streams."""

    role: Role
    bit: int  # its mark in the prefix index
    free_slots: int  # of its batch, which has `max_num_seqs`
    free_blocks: int
    requests: int = 0
    last_chosen: int = 0  # counts up over all the workers
    total_blocks: int = 0  # the size of its own pool, where that is known
    measured: WorkerCosts = field(default_factory=lambda: WorkerCosts({1: StepCosts()}))
    neighbours: list["WorkerLoad"] = field(default_factory=list, repr=False)  # the others that share its host's cores

    def __post_init__(self) -> None:
        self.works_as = self.role  # Under `auto` a pool may lend it to the other.
        self.prompts: dict[object, QueuedPrompt] = {}  # by owner
        self.queued_tokens = self.rows = self.context = 0  # sums over its prompts and its streams
        self._streams: dict[object, Streams] = {}
        self._changes: list[_Change] = []  # sorted
        self._started = _Change(-inf, 0, 0, 0)  # the sums over the streams that have started
        self.progress_at_s = inf  # when it last told how far its prompts are, or was given its first
        self.set_costs(self.measured)
        self.is_measured = False  # Until it reports, its costs are a guess.

    @property
    def is_busy(self) -> bool:
        return bool(self.prompts or self._started.rows)

    @property
    def costs_now(self) -> StepCosts:
        """The costs with the cores that its busy neighbours leave it."""
        return self.measured.beside(sum([each.is_busy for each in self.neighbours]))

    def set_costs(self, measured: WorkerCosts) -> None:
        self.measured, self.costs_alone = measured, measured.beside(0)
        self.is_measured = True
        self._summarize()

    def set_prompt(self, owner: object, prompt: QueuedPrompt | None) -> None:
        if old := self.prompts.pop(owner, None):
            self.queued_tokens -= old.end - old.start
        if prompt:
            self.prompts[owner] = prompt
            self.queued_tokens += prompt.end - prompt.start
        self._summarize()

    def set_streams(self, owner: object, streams: Streams | None) -> None:
        if old := self._streams.pop(owner, None):
            self._count(old, -1)
            for change in _changes_of(old):
                self._changes.remove(change)
        if streams:
            self._streams[owner] = streams
            self._count(streams, 1)
            for change in _changes_of(streams):
                insort(self._changes, change)
        self._summarize()

    def work_before_s(self, precedence: Precedence, costs: StepCosts) -> float:
        """Return the time of the prompt tokens that it would compute before a new prompt's."""
        before = [each for each in self.prompts.values() if not precedence.goes_before(each.precedence)]
        return sum([costs.prompt_s(each.start, each.end) for each in before])

    def compute_s(
        self, work_s: float, costs: StepCosts, slices: range, now_s: float, added: Streams | None = None
    ) -> float:
        """Predict how long it takes over this much prompt work, while its streams start and end.

        A step has as many prompt tokens as fit in the streams' limit, within the bounds of `slices`.
        """
        limit_s = min(self.limit_s, added.limit_s) if added else self.limit_s
        least_s, most_s = slices.start * costs.token_s, slices.stop * costs.token_s
        at_s, decode_s = now_s, costs.step_s
        for until_s, rows, context, limits in self._periods(now_s, added):
            decode_s = costs.decode_s(rows, context)
            slice_s = max(least_s, min(limit_s - decode_s, most_s)) if limits else most_s
            speed = slice_s / (slice_s + decode_s)
            if work_s <= speed * (until_s - at_s):
                at_s += work_s / speed
                break
            work_s -= speed * (until_s - at_s)
            at_s = until_s
        return at_s - now_s + decode_s  # The last step is rarely full.

    def longest_decode_s(self, added: Streams, costs: StepCosts, now_s: float) -> float:
        """Predict the longest step, without prompts and drafts, in the life of new streams."""
        longest_s, unstarted_rows, rows_before = 0.0, self.rows - self._started.rows, self._started.rows
        for until_s, rows, context, _ in self._periods(now_s):
            unstarted_rows -= max(0, rows - rows_before)
            rows_before = rows
            if until_s > added.starts_s:
                longest_s = max(longest_s, costs.decode_s(rows + added.rows, context + added.context))
                if until_s > added.ends_s or unstarted_rows <= 0:
                    break
        return longest_s

    def _periods(self, now_s: float, added: Streams | None = None) -> Iterator[tuple[float, int, int, int]]:
        """Yield the end of each period from now on, with the sums of the changes before it."""
        _, rows, context, limits = self._started
        for change in merge(self._changes, _changes_of(added)) if added else self._changes:
            if change.at_s > now_s:
                yield change.at_s, rows, context, limits
            elif change.rows < 0:
                continue  # It should have ended, so its end is unknown.
            rows += change.rows
            context += change.context
            limits += change.limits
        yield inf, rows, context, limits

    def _count(self, streams: Streams, sign: int) -> None:
        self.rows += sign * streams.rows
        self.context += sign * streams.context
        if streams.starts_s == -inf:
            _, rows, context, limits = self._started
            self._started = _Change(-inf, rows + sign * streams.rows, context + sign * streams.context, limits + sign)

    def _summarize(self) -> None:
        """Keep the rough figures by which the few workers are picked whose times are worth predicting."""
        costs = self.costs_alone
        self.limit_s = min([each.limit_s for each in self._streams.values()], default=inf)
        self.decode_s = costs.decode_s(self.rows, self.context)
        self.queued_s = self.queued_tokens * costs.token_s
        spare_share = max(0.01, 1 - self.decode_s / self.limit_s)
        self.wait_s = (self.queued_s + 10 * self.decode_s) / spare_share


def _changes_of(streams: Streams) -> list[_Change]:
    rows, context, starts_s = streams.rows, streams.context, streams.starts_s
    end = _Change(streams.ends_s, -rows, -context, -1)
    if starts_s == -inf:
        return [end]
    return [_Change(starts_s - streams.lead_s, 0, 0, 1), _Change(starts_s, rows, context, 0), end]
