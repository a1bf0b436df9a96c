"""A sample's route, which the routing process records and a frontend shows to its client."""

from dataclasses import dataclass, field
from typing import Literal

MAX_EVENTS = 64


@dataclass
class RouteEvent:
    """Something that interrupted a sample, on the named worker."""

    kind: Literal["migration", "preemption", "recompute"]
    worker: str
    cause: str


@dataclass
class Route:
    """Where one sample ran and what that cost. Users see these fields by name."""

    prefill_worker: str | None = None
    decode_worker: str | None = None
    disaggregated: bool = False
    reason: str = ""  # why the prompt was prefilled where it was
    cached_tokens: int = 0
    transferred_tokens: int = 0
    transferred_bytes: int = 0
    recomputed_tokens: int = 0
    queue_ms: float = 0.0
    prefill_ms: float = 0.0
    handoff_ms: float = 0.0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those drafted
    events: list[RouteEvent] = field(default_factory=list)
    system_fingerprint: str = ""  # of the weights, the adapter and the arithmetic
    image_workers: list[str] = field(default_factory=list)  # for each image that had to be encoded, where that was

    def add(self, event: RouteEvent) -> None:
        if len(self.events) < MAX_EVENTS:
            self.events.append(event)
