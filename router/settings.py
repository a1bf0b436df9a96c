"""This module holds the settings that the dispatcher is given at start."""

from dataclasses import dataclass
from typing import Literal

Role = Literal["prefill", "decode"]


@dataclass(frozen=True)
class DispatchSettings:
    """These settings govern routing, queueing and deadlines. Most are flags of `clusterctl up`."""

    disaggregate: Literal["auto", "always", "never"] = "auto"
    routing: Literal["cache-aware", "least-loaded", "round-robin"] = "cache-aware"
    store_cache: bool = True  # whether chunks outlive their hand-off
    request_timeout_s: float = 3600.0
    queue_timeout_s: float = 120.0
    max_queued: int = 256
    worker_timeout_s: float = 10.0  # a worker that is silent for this long is given up on
    kv_shards: int = 1  # into how many ranges of KV heads a chunk is split, for tensor parallelism
    pins_file: str | None = None  # where pins outlive the router
