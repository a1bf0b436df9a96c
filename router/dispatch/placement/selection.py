"""Which workers have room for a request, and their order by `--routing`."""

from collections.abc import Callable, Sequence
from heapq import nlargest
from operator import attrgetter
from typing import Any

from router.dispatch.placement.forecast import NOTICEABLE_S, Demand, PrefillOption, W
from router.dispatch.placement.load import WorkerLoad
from router.dispatch.placement.step_limits import TYPICAL_OUTPUT_TOKENS

CANDIDATES, CACHING_CANDIDATES = 4, 2
"""Times are predicted for this many workers by their load, and for this many more by what they cache."""


class WorkerSelection:
    """The part of the routing policy that looks at every worker, and so does little for each."""

    def __init__(self, routing: str, block_size: int) -> None:
        self._routing, self._block_size = routing, block_size

    def new_blocks(self, worker: WorkerLoad, demand: Demand) -> int:
        """Return how many KV blocks the request would take beyond those that the worker caches for it."""
        return demand.blocks - demand.cached_on(worker) // self._block_size

    def with_room(self, workers: Sequence[W], demand: Demand) -> list[W]:
        """Keep the workers in which the request fits. An idle one takes any, so that many samples can run at all."""
        slots, blocks = demand.slots, demand.blocks
        with_slots = [worker for worker in workers if slots <= worker.free_slots or not worker.requests]
        return [
            worker
            for worker in with_slots
            if blocks <= worker.free_blocks
            or self.new_blocks(worker, demand) <= worker.free_blocks
            or not worker.requests
        ]

    def for_prompt(self, workers: Sequence[W], demand: Demand) -> list[W]:
        """Pick the few workers on which the first token is worth predicting."""
        return self._shortlist(workers, demand, attrgetter("decode_s" if demand.precedence.urgent else "wait_s"))

    def for_streams(self, workers: Sequence[W], demand: Demand) -> list[W]:
        """Pick the few workers that suit the request's streams, with the best first."""

        def added_s(worker: WorkerLoad) -> float:
            load_s = (demand.tokens - demand.cached_on(worker)) * demand.load_token_s
            return load_s + _crowding_s(worker) + worker.queued_s

        return sorted(self._shortlist(workers, demand, attrgetter("decode_s")), key=self._key(added_s))

    def ranked(self, options: list[PrefillOption[W]], colocated: bool) -> list[PrefillOption[W]]:
        """Put the best first. If the streams stay where they are prefilled, the other streams there count too."""
        times_s = {each.worker: each.first_token_s + (_crowding_s(each.worker) if colocated else 0) for each in options}
        idle = [each for each in options if not each.worker.is_busy]
        for option in idle:  # Equal workers differ by the noise in their costs, which must not decide between them.
            soonest_s = min(each.first_token_s for each in idle if each.prompt.start == option.prompt.start)
            if option.first_token_s < soonest_s + NOTICEABLE_S:
                times_s[option.worker] = soonest_s
        key = self._key(times_s.__getitem__)
        return sorted(options, key=lambda option: key(option.worker))

    def _shortlist(self, workers: Sequence[W], demand: Demand, rough_s: Callable[[W], float]) -> list[W]:
        if self._routing != "cache-aware":
            return sorted(workers, key=self._key(rough_s))[:CANDIDATES]
        best = sorted(workers, key=rough_s)
        caching = nlargest(CACHING_CANDIDATES, best, key=demand.cached_on) if demand.cached else []
        return list(dict.fromkeys(best[:CANDIDATES] + caching))

    def _key(self, expected_s: Callable[[W], float]) -> Callable[[W], Any]:
        match self._routing:
            case "round-robin":
                return attrgetter("last_chosen")
            case "least-loaded":
                return lambda worker: (worker.queued_tokens + worker.rows, worker.last_chosen)
        return lambda worker: (expected_s(worker), -worker.free_blocks, worker.last_chosen, worker.bit)


def best_encoders(workers: Sequence[W]) -> list[W]:
    """Return the workers that an image may be encoded on, the least loaded first.

    Those without streams go before all others, and among either kind those of the prefill pool.
    """

    def rank(worker: WorkerLoad) -> tuple[bool, bool]:
        return any(owner not in worker.prompts for owner in worker.streams), worker.role != "prefill"

    best = min(map(rank, workers), default=None)
    return sorted((worker for worker in workers if rank(worker) == best), key=attrgetter("queued_tokens", "bit"))


def _crowding_s(worker: WorkerLoad) -> float:
    """Estimate the time that the worker's other streams would add to an answer."""
    return TYPICAL_OUTPUT_TOKENS / 2 * (worker.decode_s - worker.costs_alone.step_s)
