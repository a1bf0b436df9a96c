"""The calls that a frontend makes to the routing process. It repeats one whose process dies, so each is idempotent."""

from typing import NamedTuple

from router.stats.requests import Cancelled, RequestList, RequestQuery
from router.stats.status import CacheStats, ClusterStatus
from worker_link.rpc import RpcCall


class Ping(RpcCall[None], frozen=True):
    """Do nothing. The answer shows that the process's event loop turns."""


class GetStatus(RpcCall[ClusterStatus], frozen=True):
    """Return the routing process's part of the status."""


class GetMetricsText(RpcCall[bytes], frozen=True):
    """Return the series of the whole cluster, which name no tenant, and how many of the caller's requests wait."""

    tenant: str


class GetGatewayMetricsText(RpcCall[bytes], frozen=True):
    """Return the series of the whole cluster for the metrics port, at a cost that suits many calls a second."""


class GetCacheStats(RpcCall[CacheStats], frozen=True):
    """Return how often the prefix cache was hit, and where."""


class ListRequests(RpcCall[RequestList], frozen=True):
    """The routing process makes this call and the next to every frontend, and joins their answers."""

    query: RequestQuery


class CancelRequests(RpcCall[Cancelled], frozen=True):
    """End the running and queued requests that have both this id and this tenant. None stands for any."""

    id: str | None  # of a call, which may have several prompts
    tenant: str | None


class PrefixCall(RpcCall[int], frozen=True):
    """A call on a prompt's prefix. It returns how many of the tokens it has covered."""

    token_ids: list[int]
    cache_salt: str = ""
    adapter: str = ""
    deployment: str = ""


class WarmPrefix(PrefixCall, frozen=True): ...


class PinPrefix(PrefixCall, frozen=True): ...


class UnpinPrefix(PrefixCall, frozen=True): ...


class ListedPin(NamedTuple):
    id: str
    weights_id: str
    prefix: PrefixCall
    in_force: bool


class ListPins(RpcCall[list[ListedPin]], frozen=True):
    """Return the saved pins, oldest first."""


class RemovePin(RpcCall[int], frozen=True):
    pin_id: str


class ClearAllCaches(RpcCall[None], frozen=True):
    """Empty every worker's prefix cache and every store, pins too."""
