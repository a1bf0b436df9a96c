"""This module sums up the last few seconds, for `status` and for autoscaling. It does no I/O, and has no clock."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal, NamedTuple

from router.dispatch.policy import WorkerLoad
from router.settings import Role
from router.stats.meters import Durations, Meters, Steps

TICK_S = 1.0
WINDOW_S = 10.0
SATURATED = 0.85
CROWDED = 0.7
"""At this decode load, a step takes over three times as long as it does for one stream."""


@dataclass(frozen=True)
class PoolLoad:
    """These figures are means over one pool's workers. Shares are from 0 to 1."""

    workers: int
    busy: float  # the share of the time spent in steps; one stream is enough to make it 1
    load: float  # the same without each step's fixed cost; at 1, larger batches give no more tokens
    full: float  # the share of slots or of KV blocks that is taken now, whichever is larger
    backlog_s: float  # how long the prompts that a worker has been given will take


@dataclass(frozen=True)
class Recent:
    """These figures cover the last WINDOW_S, and users see them by name. A time is None if nothing was timed."""

    first_token_p90_s: float | None
    token_gap_mean_s: float | None
    fastest_step_s: float | None  # since the cluster started
    queued: int  # requests that wait for room now
    store_leased: float  # the share of the stores that hand-offs hold now
    prefill: PoolLoad
    decode: PoolLoad
    token_gap_slow_s: float | None = None  # the mean of the slowest tenth of the gaps


@dataclass(frozen=True)
class Bottleneck:
    """A bottleneck is the part that holds the cluster back, if any does."""

    part: Literal["prefill", "decode", "store"] | None
    reason: str


def find_bottleneck(recent: Recent) -> Bottleneck:
    """Name the part that holds the cluster back. The first rule that applies decides."""
    prefill, decode = recent.prefill, recent.decode
    # Prompts that wait for prefill hold their decode slots and store space, so those fill up too: it goes first.
    if prefill.busy >= max(SATURATED, decode.load) and prefill.load >= 0.5:
        return Bottleneck(
            "prefill", f"it is {prefill.busy:.0%} busy, with {prefill.backlog_s:.1f} s of prompts a worker to do"
        )
    if recent.queued and prefill.full >= SATURATED > decode.full:  # requests for one token or none fill it
        return Bottleneck("prefill", f"{prefill.full:.0%} of its batch slots or KV blocks are taken")
    if recent.queued and recent.store_leased > decode.full:
        return Bottleneck("store", f"requests wait, and hand-offs hold {recent.store_leased:.0%} of it")
    if decode.full >= SATURATED or (recent.queued and decode.workers):
        return Bottleneck(
            "decode", f"{decode.full:.0%} of its batch slots or KV blocks are taken, and {recent.queued} wait"
        )
    if decode.load >= CROWDED:
        return Bottleneck("decode", f"its batches are large enough to take {decode.load:.0%} of its time")
    return Bottleneck(None, "requests wait for a worker to start" if recent.queued else "both pools have room")


class _Mark(NamedTuple):
    """A mark is a copy of the totals at one tick."""

    at_s: float
    first_token: Durations
    token_gap: Durations
    steps: dict[Role, Steps]


class Window:
    """The window subtracts the totals of WINDOW_S ago from those of the last tick, so it costs a token nothing."""

    def __init__(self, meters: Meters, slots: int, blocks: int) -> None:
        """`slots` and `blocks` are those of one worker, unless it has reported its own."""
        self._meters, self._slots, self._blocks = meters, slots, blocks
        self._marks: deque[_Mark] = deque(maxlen=round(WINDOW_S / TICK_S) + 1)
        self._start = _Mark(0.0, Durations(), Durations(), {role: Steps() for role in meters.steps})

    def tick(self, now_s: float, whole: Meters | None = None) -> None:
        """Take a copy of the totals, or of their sum over all processes. Call this every TICK_S."""
        meters = whole or self._meters
        steps = {role: replace(steps) for role, steps in meters.steps.items()}
        self._marks.append(_Mark(now_s, meters.first_token.copy(), meters.token_gap.copy(), steps))

    def read(self, workers: Sequence[WorkerLoad], queued: int, store_leased: float) -> Recent:
        """Combine the window's totals with the load that the workers have now."""
        meters = self._meters
        then, now = (self._marks[0], self._marks[-1]) if self._marks else (self._start, self._start)
        gaps = now.token_gap.since(then.token_gap)
        return Recent(
            now.first_token.since(then.first_token).p90_s(),
            gaps.mean_s(),
            meters.fastest_step_s if any(steps.count for steps in meters.steps.values()) else None,
            queued,
            store_leased,
            self._pool("prefill", workers, then, now),
            self._pool("decode", workers, then, now),
            gaps.slowest_tenth_mean_s(),
        )

    def _pool(self, role: Role, workers: Sequence[WorkerLoad], then: _Mark, now: _Mark) -> PoolLoad:
        if not (pool := [worker for worker in workers if worker.role == role]):
            return PoolLoad(0, 0.0, 0.0, 0.0, 0.0)
        steps = now.steps[role]
        count, busy_s = steps.count - then.steps[role].count, steps.total_s - then.steps[role].total_s
        fixed_s = count * self._meters.fastest_step_s if count else 0.0
        worker_s = len(pool) * max(TICK_S, now.at_s - then.at_s)
        free = fmean(min(w.free_slots / self._slots, w.free_blocks / (w.total_blocks or self._blocks)) for w in pool)
        return PoolLoad(
            len(pool),
            _share(busy_s / worker_s),
            _share((busy_s - fixed_s) / worker_s),
            _share(1 - free),
            fmean(worker.queued_tokens * worker.rates.token_s for worker in pool),
        )


def _share(value: float) -> float:
    """Clamp a share, since a step counts whole when it ends, and a migrating stream is placed even without room."""
    return round(min(1.0, max(0.0, value)), 3)
