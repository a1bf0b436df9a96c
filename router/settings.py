"""The settings that the dispatcher and the frontends are given."""

from dataclasses import dataclass, field
from typing import Literal

from llm_engine.spec.errors import RequestError
from llm_engine.spec.objectives import Objectives
from llm_engine.spec.request import EngineRequest

Role = Literal["prefill", "decode"]
Disaggregate = Literal["auto", "always", "never"]


@dataclass(frozen=True)
class TenantSettings:
    """One entry of the config file's `tenants`. None sets no limit."""

    weight: float = 1.0
    max_concurrency: int | None = None
    tokens_per_minute: int | None = None
    min_priority: int | None = None
    models: tuple[str, ...] | None = None  # the names of the models and adapters that it may use


@dataclass(frozen=True)
class CacheSettings:
    """How the stores, which all the models share, keep KV."""

    in_stores: bool = True  # whether chunks outlive their hand-off
    pins_file: str | None = None  # where pins outlive the router


@dataclass(frozen=True)
class ChatSettings:
    """How one model's chats are rendered and read."""

    template: str | None = None  # the template itself, not its path
    tool_call_parser: str = "auto"


@dataclass(frozen=True)
class DispatchSettings:
    """One model's settings of routing, queueing and deadlines. Most are flags of `clusterctl up`."""

    disaggregate: Disaggregate = "auto"
    routing: Literal["cache-aware", "least-loaded", "round-robin"] = "cache-aware"
    request_timeout_s: float = 3600.0
    queue_timeout_s: float = 120.0
    max_queued: int = 256
    worker_timeout_s: float = 10.0  # a worker that is silent for this long is given up on
    kv_shards: int = 1  # into how many ranges of KV heads a chunk is split, for tensor parallelism
    objectives: Objectives = field(default_factory=Objectives)  # those that the user gave

    def timeout_s(self, request: EngineRequest) -> float:
        """Return how long a request may take, by its own deadline and the cluster's."""
        return min(self.request_timeout_s, request.timeout_s or self.request_timeout_s)

    def deadline_error(self, request: EngineRequest) -> RequestError:
        return RequestError("deadline_exceeded", f"the request did not finish within {self.timeout_s(request):g} s")
