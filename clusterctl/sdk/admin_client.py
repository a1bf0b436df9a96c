"""The client of the gRPC `Admin` service, for the commands and `Cluster`."""

import json
from collections.abc import Callable
from typing import Any, Literal, Self

import grpc
from clusterctl_api.v1 import admin_pb2 as pb
from clusterctl_api.v1.admin_pb2_grpc import AdminStub

from clusterctl.launch.state import Endpoint
from clusterctl.sdk import wire
from clusterctl.sdk.connection import Connection
from llm_engine.spec.errors import RequestError
from llm_engine.text.request import Request

PrefixAction = Literal["warm", "pin", "unpin"]
READ_TIMEOUT_S = 20.0
CHANGE_TIMEOUT_S = 3600.0


class AdminClient:
    """A client that shows and changes a cluster. Every method raises RequestError if its call fails."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._connection = Connection(endpoint)
        self._channel = self._connection.open()
        self._stub = AdminStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._channel.close()

    def status(self) -> dict[str, Any]:
        return json.loads(self._call(self._stub.GetStatus, pb.GetStatusRequest(), READ_TIMEOUT_S).status_json)

    def drain(self, worker_id: str) -> None:
        self._call(self._stub.Drain, pb.DrainRequest(worker=worker_id), CHANGE_TIMEOUT_S)

    def drain_node(self, node: str) -> list[str]:
        return list(self._call(self._stub.DrainNode, pb.DrainNodeRequest(node=node), CHANGE_TIMEOUT_S).workers)

    def scale(self, prefill: int | None, decode: int | None) -> dict[str, int]:
        try:
            request = pb.ScaleRequest(prefill=prefill, decode=decode)
        except (TypeError, ValueError):
            raise RequestError("invalid_request", "a pool's size must be a whole number, up to 128") from None
        pools = self._call(self._stub.Scale, request, CHANGE_TIMEOUT_S)
        return {"prefill": pools.prefill, "decode": pools.decode}

    def cache_stats(self) -> dict[str, Any]:
        stats = self._call(self._stub.GetCacheStats, pb.GetCacheStatsRequest(), READ_TIMEOUT_S)
        return _fields(stats) | {"stores": [_fields(store) for store in stats.stores]}

    def cache_prefix(self, action: PrefixAction, request: Request) -> pb.CachePrefixResponse:
        methods = {"warm": self._stub.WarmCache, "pin": self._stub.PinCache, "unpin": self._stub.UnpinCache}
        return self._call(methods[action], wire.prefix_request(request), CHANGE_TIMEOUT_S)

    def pins(self) -> list[dict[str, Any]]:
        return [_fields(pin) for pin in self._call(self._stub.ListPins, pb.ListPinsRequest(), READ_TIMEOUT_S).pins]

    def remove_pin(self, pin_id: str) -> int:
        return self._call(self._stub.RemovePin, pb.RemovePinRequest(id=pin_id), CHANGE_TIMEOUT_S).covered_tokens

    def clear_cache(self) -> None:
        self._call(self._stub.ClearCache, pb.ClearCacheRequest(), CHANGE_TIMEOUT_S)

    def add_adapter(self, name: str, source: str) -> dict[str, Any]:
        request = wire.build(pb.AddAdapterRequest, name=name, source=source)
        return _fields(self._call(self._stub.AddAdapter, request, CHANGE_TIMEOUT_S))

    def remove_adapter(self, name: str) -> None:
        self._call(self._stub.RemoveAdapter, wire.build(pb.RemoveAdapterRequest, name=name), CHANGE_TIMEOUT_S)

    def adapters(self) -> list[dict[str, Any]]:
        listed = self._call(self._stub.ListAdapters, pb.ListAdaptersRequest(), READ_TIMEOUT_S)
        return [_fields(each) for each in listed.adapters]

    def _call(self, method: Callable[..., Any], request: object, timeout_s: float) -> Any:
        try:
            return method(request, timeout=timeout_s, metadata=self._connection.metadata)
        except grpc.RpcError as failure:
            raise self._connection.explain(failure) from None


def _fields(message: Any) -> dict[str, Any]:
    """Return a message's fields as a dict. Protobuf's own JSON would turn 64-bit counts into strings."""
    return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
