"""Under `auto`, one pool lends workers to the other as the work requires. There is no I/O here, and no clock."""

from collections.abc import Sequence
from math import exp
from typing import NamedTuple

from router.dispatch.placement.load import WorkerLoad

MEMORY_S, MEMORY_REQUESTS = 3.0, 32
"""Work counts for less by a factor of e after this long. For the mix of work, this many requests must come too."""
BUSY_SHARE = 0.5
"""While neither pool needs more than this share of its time, each keeps its own workers."""
PACKING = 0.85
"""Streams come and go at random, so they fill only this share of the decode pool."""
COLOCATED_GAIN = 1.05
"""Two pools give shorter gaps and quicker first tokens, so they are given up only for this much more throughput."""
DIVIDED_CORES_GAIN = 1.2
"""On shared cores it is the other way round: each pool has only some cores for a prompt, and hand-offs take some."""


class UsefulShares(NamedTuple):
    """The share of a step that is not its fixed cost. A stricter limit on steps leaves less."""

    without_streams: float = 1.0
    with_handoffs: float = 1.0
    with_own_streams: float = 1.0  # and with all its host's cores


class _Work(NamedTuple):
    """The time that steps have spent beyond their fixed cost."""

    prompts_s: float = 0.0
    streams_s: float = 0.0

    def plus(self, other: "_Work", kept: float) -> "_Work":
        return _Work(kept * (self.prompts_s + other.prompts_s), kept * (self.streams_s + other.streams_s))


class PoolBalance:
    """The recent work on prompts and on streams, by which the workers are divided."""

    def __init__(self, has_objectives: bool) -> None:
        """Without objectives from the user, workers that share cores keep their pools, whose gaps are the shortest."""
        self._has_objectives = has_objectives
        self._recent = self._mix = _Work()
        self._new_prompts_s = self._new_streams_s = 0.0
        self._new_requests = self._requests = 0
        self._at_s: float | None = None
        self._shares = UsefulShares()

    def observe_step(self, worker: WorkerLoad, prompts_s: float, streams_s: float) -> None:
        """Take the time that prompts and streams have added to a step, as if no neighbour had lent it cores."""
        scale = worker.costs_shared.token_s / worker.costs_now.token_s if worker.shares_cores else 1.0
        self._new_prompts_s += scale * prompts_s
        self._new_streams_s += scale * streams_s

    def observe_request(self, shares: UsefulShares) -> None:
        """Take what the objectives of a request that was placed leave of a step."""
        self._new_requests += 1
        self._requests += 1
        weight = 1 / min(self._requests, MEMORY_REQUESTS)
        self._shares = UsefulShares(
            *(old + weight * (new - old) for old, new in zip(self._shares, shares, strict=True))
        )

    def divide(self, workers: Sequence[WorkerLoad], now_s: float) -> None:
        """Set each worker's `works_as` and `is_resting`. The same ones are lent each time, so their streams can end."""
        kept = exp(((self._at_s or now_s) - now_s) / MEMORY_S)
        new = _Work(self._new_prompts_s, self._new_streams_s)
        if self._new_requests >= MEMORY_REQUESTS and kept < 1:  # So many show the load, with no need of the past.
            self._recent = _Work().plus(new, kept / (1 - kept))
        else:
            self._recent = self._recent.plus(new, kept)
        self._mix = self._mix.plus(new, max(kept, exp(-self._new_requests / MEMORY_REQUESTS)))
        self._new_prompts_s = self._new_streams_s = 0.0
        self._new_requests, self._at_s = 0, now_s

        prefill = own = sum(worker.role == "prefill" for worker in workers)
        if 0 < own < len(workers):
            prefill = self._prefill_workers(workers, own)
        line = sorted(workers, key=lambda worker: (worker.role != "prefill", worker.bit))
        later: set[WorkerLoad] = set()
        for place, worker in reversed(list(enumerate(line))):
            worker.works_as = "prefill" if place < prefill else "decode"
            # Without a prefill pool, one worker with all of a host's cores reads the weights once for all streams.
            worker.is_resting = own > prefill == 0 and worker.shares_cores and not later.isdisjoint(worker.neighbours)
            later.add(worker)

    def _prefill_workers(self, workers: Sequence[WorkerLoad], own: int) -> int:
        """Return the size of the prefill pool with which the work could grow most. With 0, all is colocated."""
        count, shares, (prompts_s, streams_s) = len(workers), self._shares, self._mix
        shares_cores = any(worker.shares_cores for worker in workers)
        if shares_cores and self._has_objectives:
            if self._requests < MEMORY_REQUESTS // 2:
                return 0
        elif (
            self._recent.prompts_s / shares.without_streams <= BUSY_SHARE * MEMORY_S * own
            and self._recent.streams_s / shares.with_handoffs <= BUSY_SHARE * MEMORY_S * (count - own)
        ):
            return own
        streams_share = max(streams_s, 1e-9) / max(prompts_s + streams_s, 1e-9)

        def throughput(prefill: int) -> float:
            if not prefill:
                return count * shares.with_own_streams * (DIVIDED_CORES_GAIN if shares_cores else 1 / COLOCATED_GAIN)
            for_streams = (count - prefill) * shares.with_handoffs  # Prompts take whatever of it the streams leave.
            return min(prefill * shares.without_streams + for_streams, PACKING * for_streams / streams_share)

        return max(range(1 if shares_cores and not self._has_objectives else 0, count), key=throughput)
