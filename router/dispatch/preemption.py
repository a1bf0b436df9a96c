"""A request with a right to more room than is free takes it from others, which wait in the queue and then resume."""

import asyncio
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TypeVar

from router.dispatch.state import DispatchContext, RequestState, SampleState
from router.dispatch.tenants.shares import Claim
from router.dispatch.tenants.victims import Holding, Room, choose_victims
from router.dispatch.worker import RemoteRequest

T = TypeVar("T")
MAX_WORKERS_TRIED = 4
SEARCH_PAUSE_S = 0.05
PAUSE_PER_HOLDING_S = 5e-5
"""A tenant pauses after a search in vain, for longer if searches are dear, so that they take little of the router."""


@dataclass(eq=False)
class _Seat(Holding):
    state: RequestState
    remote: RemoteRequest
    samples: list[SampleState]


class Preemptor:
    """It preempts only once the claimant has been placed, and no more streams than that took."""

    def __init__(self, context: DispatchContext, states: Collection[RequestState]) -> None:
        self._context, self._states = context, states

    def take_back(
        self, claim: Claim, blocks: int, lacks_room: Callable[[], bool], place: Callable[[], T | None]
    ) -> T | None:
        """Place one stream of a request by preemption, if it may. `lacks_room` must change nothing."""
        now_s = asyncio.get_running_loop().time()
        workers = self._context.registry.workers.values()
        if now_s < claim.tenant.next_search_s or not (workers and claim.has_rivals and lacks_room()):
            return None
        total = Room(len(workers) * self._context.config.max_num_seqs, sum(each.total_blocks for each in workers))
        seats = [seat for state in self._states for seat in self._seats_of(state)]
        for candidates in choose_victims(claim, Room(1, blocks), seats, total)[:MAX_WORKERS_TRIED]:
            if victims := _fewest(candidates, lacks_room):
                with _vacated(victims):
                    placed = place()
                if placed:
                    for victim in victims:
                        victim.state.preempt(victim.samples, _cause(victim.claim, claim))
                    return placed
        pause_s = PAUSE_PER_HOLDING_S * len(seats) * len(self._context.tenants.waiting)
        claim.tenant.next_search_s = now_s + max(SEARCH_PAUSE_S, pause_s)
        return None

    def _seats_of(self, state: RequestState) -> Iterator[_Seat]:
        """List what a request holds. Samples on one worker share their prompt's blocks, which count for the first."""
        peak_blocks, prompt_len = self._context.config.layout.peak_blocks, len(state.request.prompt_token_ids)
        by_remote: dict[RemoteRequest, list[SampleState]] = {}
        for sample in state.samples:
            if sample.seat:
                by_remote.setdefault(sample.seat, []).append(sample)
        for remote, seated in by_remote.items():
            for samples in [[each] for each in seated] if state.request.sampling.max_tokens > 1 else [seated]:
                sample, is_first = samples[0], samples[0] is seated[0]
                blocks = peak_blocks(max(prompt_len, len(sample.token_ids)) + 1)
                room = Room(1, blocks if is_first else blocks - peak_blocks(prompt_len) + 1)
                is_leaving = remote.asked_to_leave or remote.worker.lost
                can_yield = not is_leaving and (bool(sample.token_ids) or not is_first or state.can_restart)
                yield _Seat(state.claim, remote.worker, room, sample.seated_at_s, can_yield, state, remote, samples)


def _fewest(candidates: list[_Seat], lacks_room: Callable[[], bool]) -> list[_Seat]:
    """Return the first few candidates whose room suffices, or none if that of all does not."""

    def suffice(count: int) -> bool:
        with _vacated(candidates[:count]):
            return not lacks_room()

    if not suffice(len(candidates)):
        return []
    return candidates[: bisect_left(range(len(candidates)), True, lo=1, key=suffice)]


@contextmanager
def _vacated(victims: Sequence[_Seat]) -> Iterator[None]:
    """Make one worker's load look as if the victims had left it.

    It reports their blocks as free only later. So a lack of blocks that it has already is taken to be on its way out.
    """
    worker = victims[0].remote.worker
    blocks = sum(victim.room.blocks for victim in victims) - min(0, worker.free_blocks)
    with ExitStack() as stack:
        for remote, count in Counter(victim.remote for victim in victims).items():
            stack.enter_context(remote.without_slots(count))
        worker.free_blocks += blocks
        try:
            yield
        finally:
            worker.free_blocks -= blocks


def _cause(victim: Claim, claimant: Claim) -> str:
    """Say why a stream is preempted. Its client reads this, so it names no other tenant."""
    if victim.tenant is not claimant.tenant:
        return "another tenant took back its share"
    if victim.priority > claimant.priority:
        return "a request of a higher priority took its place"
    return "another fairness id took back its share"
