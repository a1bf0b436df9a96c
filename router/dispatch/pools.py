"""Under `auto`, one pool lends workers to the other as the work requires. There is no I/O here, and no clock."""

from collections.abc import Sequence
from math import exp
from typing import NamedTuple

from router.dispatch.load import WorkerLoad

MEMORY_S = 3.0
"""Work counts for less by a factor of e after this long."""
BUSY_SHARE = 0.5
"""While neither pool needs more than this share of its time, each keeps its own workers."""
PACKING = 0.85
"""Streams come and go at random, so they fill only this share of the decode pool."""
COLOCATED_GAIN = 1.05
"""Two pools give shorter gaps and quicker first tokens, so they are given up only for this much more throughput."""


class UsefulShares(NamedTuple):
    """The share of a step that is not its fixed cost. A stricter limit on steps leaves less."""

    without_streams: float = 1.0
    with_own_streams: float = 1.0
    with_handoffs: float = 1.0


class PoolBalance:
    """The recent work on prompts and on streams, by which the workers are divided."""

    def __init__(self) -> None:
        self._prompts_s = self._streams_s = 0.0
        self._at_s: float | None = None
        self._shares = UsefulShares()

    def observe(self, prompts_s: float, streams_s: float) -> None:
        """Take the time that prompts and streams have added to a step."""
        self._prompts_s += prompts_s
        self._streams_s += streams_s

    def observe_shares(self, shares: UsefulShares) -> None:
        """Take what the objectives of a request that was placed leave of a step."""
        self._shares = UsefulShares(*(old + (new - old) / 8 for old, new in zip(self._shares, shares, strict=True)))

    def divide(self, workers: Sequence[WorkerLoad], now_s: float) -> None:
        """Set each worker's `works_as`. The same workers are lent each time, so that their streams can end."""
        kept = exp(((self._at_s or now_s) - now_s) / MEMORY_S)
        self._prompts_s, self._streams_s, self._at_s = kept * self._prompts_s, kept * self._streams_s, now_s
        prefill = sum(worker.role == "prefill" for worker in workers)
        if 0 < prefill < len(workers):
            prefill = self._prefill_workers(len(workers), prefill)
        for place, worker in enumerate(sorted(workers, key=lambda worker: (worker.role != "prefill", worker.bit))):
            worker.works_as = "prefill" if place < prefill else "decode"

    def _prefill_workers(self, workers: int, own: int) -> int:
        """Return the size of the prefill pool with which the recent work could grow most. With 0, all is colocated."""
        prompts, streams, shares = self._prompts_s / MEMORY_S, self._streams_s / MEMORY_S, self._shares
        for_streams = max(streams / shares.with_handoffs, 1e-9)
        if prompts / shares.without_streams <= BUSY_SHARE * own and for_streams <= BUSY_SHARE * (workers - own):
            return own

        def growth(prefill: int) -> float:
            if not prefill:
                return workers * shares.with_own_streams / (prompts + streams) / COLOCATED_GAIN
            decode = workers - prefill  # Prompts take whatever time its streams leave.
            useful = prefill * shares.without_streams + decode * shares.with_handoffs
            return min(useful / (prompts + streams), PACKING * decode / for_streams)

        return max(range(workers), key=growth)
