"""What the dispatcher is told at start."""

from dataclasses import dataclass
from typing import Literal

Role = Literal["prefill", "decode"]


@dataclass(frozen=True)
class DispatchSettings:
    disaggregate: Literal["auto", "always", "never"] = "auto"
    routing: Literal["cache-aware", "least-loaded", "round-robin"] = "cache-aware"
    store_cache: bool = True  # whether chunks outlive their hand-off
    request_timeout_s: float = 3600.0
    queue_timeout_s: float = 120.0
    max_queued: int = 256
    worker_timeout_s: float = 10.0  # a worker that is silent for this long is given up on
    kv_shards: int = 1
    pins_file: str | None = None  # where pins outlive the router
