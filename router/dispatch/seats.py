"""A request's samples, the batch slots that they hold, and what their tenant is charged for those."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Protocol

from llm_engine.cache.layout import KVLayout
from llm_engine.spec.request import EngineRequest
from router.dispatch.kv.transfer_plan import ChunkNames
from router.dispatch.placement.load import Streams
from router.dispatch.placement.step_limits import TYPICAL_OUTPUT_TOKENS
from router.dispatch.tenants.shares import Claim, Holding
from router.dispatch.worker import RemoteRequest


class SeatOwner(Protocol):
    """The request that a seat belongs to."""

    request: EngineRequest
    claim: Claim

    @property
    def can_restart(self) -> bool: ...

    def preempt(self, seat: "Seat", cause: str) -> None: ...


@dataclass(eq=False)
class SampleState:
    """One of the request's `n` answers. Each migrates by itself."""

    index: int
    token_ids: list[int] = field(default_factory=list)  # from its first token on: the prompt, then the output heard of
    names: ChunkNames | None = None
    seat: "Seat | None" = None  # its batch slot, from its placement on
    remote: RemoteRequest | None = None  # where it decodes
    preempted: bool = False  # It has given up its seat, and must wait for room to get another.
    waiting: asyncio.Task[None] | None = None  # the task that waits for that room
    charged_tokens: int = 0  # the output that its tenant has been charged for
    finished: bool = False
    isolated_until: int = 0  # as a suspect, it shares no step until it has this many tokens

    def is_seated_at(self, remote: RemoteRequest) -> bool:
        return self.seat is not None and self.seat.remote is remote


@dataclass(eq=False)
class Seat(Holding):
    """The batch slot of one sample, or of all the samples of a request that ends with its prefill."""

    owner: SeatOwner
    remote: RemoteRequest
    samples: list[SampleState]
    has_prompt: bool  # The samples on one worker share their prompt's blocks, which count for the first.

    @property
    def can_yield(self) -> bool:
        if self.remote.asked_to_leave or self.remote.worker.lost:
            return False
        return bool(self.samples[0].token_ids) or not self.has_prompt or self.owner.can_restart


class Seating:
    """The giver and taker of seats. It keeps the workers' load and the tenants' holdings in step."""

    def __init__(self, layout: KVLayout, on_free: Callable[[], None]) -> None:
        self._peak_blocks, self._on_free = lru_cache(4096)(layout.peak_blocks), on_free

    def seat(
        self, owner: SeatOwner, samples: list[SampleState], remote: RemoteRequest, streams: Streams | None
    ) -> None:
        """Give samples their batch slots on a worker. Without streams, they take one slot in all."""
        remote.charge(slots=streams.rows if streams else 1)
        remote.charge_streams(streams)
        now_s = asyncio.get_running_loop().time()
        for place, sharing in enumerate([[sample] for sample in samples] if streams else [samples]):
            seat = Seat(owner.claim, now_s, owner, remote, sharing, has_prompt=place == 0)
            for sample in sharing:
                self.unseat(sample)
                sample.seat, sample.preempted = seat, False
            self.count(seat)
            if sharing[0].finished:  # It has met a stop string while it moved.
                self.unseat(sharing[0])

    def count(self, seat: Seat) -> None:
        """Tell the tenant of a seat's blocks, and of the output that is likely still to come."""
        request = seat.owner.request
        prompt_len = len(request.prompt_token_ids)
        length = max(prompt_len, len(seat.samples[0].token_ids))
        blocks = self._peak_blocks(length + 1) - (0 if seat.has_prompt else self._peak_blocks(prompt_len) - 1)
        tokens_left = prompt_len + request.sampling.max_tokens - length
        seat.claim.hold(seat, blocks, min(tokens_left, TYPICAL_OUTPUT_TOKENS))

    def unseat(self, sample: SampleState) -> None:
        if seat := sample.seat:
            for sharing in seat.samples:
                sharing.seat = None
            seat.claim.release(seat)
            seat.remote.free_slot()
            self._on_free()
