"""Turn the totals into the figures of the last few seconds. There is no I/O here, and no clock."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from router.dispatch.placement.load import WorkerLoad
from router.settings import Role
from router.stats.attainment import met_share
from router.stats.meters import Durations, Meters, Steps
from router.stats.recent import WINDOW_S, PoolLoad, Recent

TICK_S = 1.0


class _Mark(NamedTuple):
    """A copy of the totals at one tick."""

    at_s: float
    first_token: Durations
    token_gap: Durations
    steps: dict[Role, Steps]
    verdicts: Counter[str]


class Window:
    """The totals of the last tick less those of WINDOW_S before it, so that a token costs nothing more."""

    def __init__(self, meters: Meters, slots: int, blocks: int) -> None:
        """`slots` and `blocks` are those of one worker, unless it has reported its own."""
        self._meters, self._slots, self._blocks = meters, slots, blocks
        self._marks: deque[_Mark] = deque(maxlen=round(WINDOW_S / TICK_S) + 1)
        self._start = _Mark(0.0, Durations(), Durations(), {role: Steps() for role in meters.steps}, Counter())

    def tick(self, now_s: float, whole: Meters | None = None) -> None:
        """Take a copy of the totals, or of their sum over all processes. Call this every TICK_S."""
        meters = whole or self._meters
        steps = {role: replace(steps) for role, steps in meters.steps.items()}
        self._marks.append(
            _Mark(now_s, meters.first_token.copy(), meters.token_gap.copy(), steps, meters.verdicts.copy())
        )

    def clear(self) -> None:
        self._marks.clear()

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
            met_share(now.verdicts - then.verdicts),
        )

    def _pool(self, role: Role, workers: Sequence[WorkerLoad], then: _Mark, now: _Mark) -> PoolLoad:
        if not (pool := [worker for worker in workers if worker.role == role]):
            return PoolLoad(0, 0.0, 0.0, 0.0, 0.0)
        steps = now.steps[role]
        count = steps.count - then.steps[role].count
        busy_s = steps.total_s - then.steps[role].total_s
        fixed_s = count * self._meters.fastest_step_s if count else 0.0
        worker_s = len(pool) * max(TICK_S, now.at_s - then.at_s)
        prompts_s = steps.prompts_s - then.steps[role].prompts_s
        streams_s = steps.streams_s - then.steps[role].streams_s
        free = fmean(map(self._free_share, pool))
        return PoolLoad(
            len(pool),
            _share(busy_s / worker_s),
            _share((busy_s - fixed_s) / worker_s),
            _share(1 - free),
            fmean(worker.queued_s for worker in pool),
            _share(streams_s / (prompts_s + streams_s)) if streams_s else 0.0,
        )

    def _free_share(self, worker: WorkerLoad) -> float:
        """Return the lesser of a worker's free shares of slots and of blocks. An encoder has no blocks."""
        blocks = worker.total_blocks or self._blocks
        return min(worker.free_slots / self._slots, worker.free_blocks / blocks if blocks else 1.0)


def _share(value: float) -> float:
    """Clamp a share, since a step counts whole when it ends, and a migrating stream is placed even without room."""
    return round(min(1.0, max(0.0, value)), 3)
