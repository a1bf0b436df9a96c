"""Under `auto`, one pool lends workers to the other as the work requires. There is no I/O here, and no clock."""

from collections.abc import Sequence
from math import exp

from router.dispatch.load import WorkerLoad

MEMORY_S = 3.0
"""Work counts for less by a factor of e after this long."""
BUSY_SHARE = 0.5
"""While neither pool needs more than this share of its time, each keeps its own workers."""


class PoolBalance:
    """The recent work on prompts and on streams, by which the workers are divided."""

    def __init__(self) -> None:
        self._prompts_s = self._streams_s = 0.0
        self._at_s: float | None = None

    def observe(self, prompts_s: float, streams_s: float) -> None:
        """Take the time that prompts and streams have added to a step."""
        self._prompts_s += prompts_s
        self._streams_s += streams_s

    def divide(self, workers: Sequence[WorkerLoad], now_s: float) -> None:
        """Set each worker's `works_as`. The same workers are lent each time, so that their streams can end."""
        kept = exp(((self._at_s or now_s) - now_s) / MEMORY_S)
        self._prompts_s, self._streams_s, self._at_s = kept * self._prompts_s, kept * self._streams_s, now_s
        prefill = sum(worker.role == "prefill" for worker in workers)
        if 0 < prefill < len(workers):
            prefill = self._prefill_workers(workers, prefill)
        for place, worker in enumerate(sorted(workers, key=lambda worker: (worker.role != "prefill", worker.bit))):
            worker.works_as = "prefill" if place < prefill else "decode"

    def _prefill_workers(self, workers: Sequence[WorkerLoad], prefill: int) -> int:
        # A worker with streams spends part of each step on the fixed cost, and more of it under a stricter limit.
        shares = [max(0.2, 1 - each.costs_alone.step_s / each.limit_s) for each in workers if each.rows] or [1.0]
        for_streams = self._streams_s / MEMORY_S * len(shares) / sum(shares)
        for_prompts = self._prompts_s / MEMORY_S
        if for_prompts <= BUSY_SHARE * prefill and for_streams <= BUSY_SHARE * (len(workers) - prefill):
            return prefill
        return min(round(len(workers) * for_prompts / (for_prompts + for_streams)), len(workers) - 1)
