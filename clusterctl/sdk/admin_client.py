"""The client of the gRPC `Admin` service, for the commands and `Cluster`."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

import grpc
from clusterctl_api.v1 import admin_pb2 as pb
from clusterctl_api.v1.admin_pb2_grpc import AdminStub

from clusterctl.launch.state import Endpoint
from clusterctl.launch.values import absolute_if_local, checked_model_flags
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

    def requests(self, tenant: str | None = None) -> dict[str, Any]:
        """Return the running and queued `requests`, the `slowest` that have ended, and `silent_frontends`."""
        request = wire.build(pb.ListRequestsRequest, tenant=tenant)
        return _fields(self._call(self._stub.ListRequests, request, READ_TIMEOUT_S))

    def cancel(self, request_id: str = "", tenant: str = "") -> dict[str, Any]:
        """Return the `ids` of the requests that were cancelled, and `silent_frontends`."""
        request = wire.build(pb.CancelRequestsRequest, id=request_id, tenant=tenant)
        return _fields(self._call(self._stub.CancelRequests, request, READ_TIMEOUT_S))

    def add_model(self, name: str, model: object, flags: Mapping[str, object]) -> dict[str, Any]:
        """Raises UsageError for a flag that is wrong in itself, as `update_model` does."""
        return _fields(self._call(self._stub.AddModel, _model_request(name, model, flags), CHANGE_TIMEOUT_S))

    def update_model(self, name: str, model: object, flags: Mapping[str, object]) -> dict[str, Any]:
        return _fields(self._call(self._stub.UpdateModel, _model_request(name, model, flags), CHANGE_TIMEOUT_S))

    def rollback_model(self, name: str) -> dict[str, Any]:
        return _fields(self._call(self._stub.RollbackModel, wire.build(pb.ModelName, name=name), CHANGE_TIMEOUT_S))

    def remove_model(self, name: str) -> None:
        self._call(self._stub.RemoveModel, wire.build(pb.ModelName, name=name), CHANGE_TIMEOUT_S)

    def models(self) -> list[dict[str, Any]]:
        return list(map(_fields, self._call(self._stub.ListModels, pb.ListModelsRequest(), READ_TIMEOUT_S).models))

    def reload(self) -> dict[str, list[str]]:
        return _fields(self._call(self._stub.Reload, pb.ReloadRequest(), CHANGE_TIMEOUT_S))

    def drain(self, worker_id: str) -> None:
        self._call(self._stub.Drain, pb.DrainRequest(worker=worker_id), CHANGE_TIMEOUT_S)

    def drain_node(self, node: str) -> list[str]:
        return list(self._call(self._stub.DrainNode, pb.DrainNodeRequest(node=node), CHANGE_TIMEOUT_S).workers)

    def scale(self, prefill: int | None, decode: int | None, model: str = "") -> dict[str, int]:
        try:
            request = pb.ScaleRequest(prefill=prefill, decode=decode)
        except (TypeError, ValueError):
            raise RequestError("invalid_request", "a pool's size must be a whole number, up to 128") from None
        request.MergeFrom(wire.build(pb.ScaleRequest, model=model))
        pools = self._call(self._stub.Scale, request, CHANGE_TIMEOUT_S)
        return {"prefill": pools.prefill, "decode": pools.decode}

    def cache_stats(self) -> dict[str, Any]:
        return _fields(self._call(self._stub.GetCacheStats, pb.GetCacheStatsRequest(), READ_TIMEOUT_S))

    def cache_prefix(self, action: PrefixAction, request: Request) -> pb.CachePrefixResponse:
        methods = {"warm": self._stub.WarmCache, "pin": self._stub.PinCache, "unpin": self._stub.UnpinCache}
        return self._call(methods[action], wire.prefix_request(request), CHANGE_TIMEOUT_S)

    def pins(self) -> list[dict[str, Any]]:
        return [_fields(pin) for pin in self._call(self._stub.ListPins, pb.ListPinsRequest(), READ_TIMEOUT_S).pins]

    def remove_pin(self, pin_id: str) -> int:
        return self._call(self._stub.RemovePin, pb.RemovePinRequest(id=pin_id), CHANGE_TIMEOUT_S).covered_tokens

    def clear_cache(self) -> None:
        self._call(self._stub.ClearCache, pb.ClearCacheRequest(), CHANGE_TIMEOUT_S)

    def add_adapter(self, name: str, source: str, model: str = "") -> dict[str, Any]:
        request = wire.build(pb.AddAdapterRequest, name=name, source=source, model=model)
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


def _model_request(name: str, model: object, flags: Mapping[str, object]) -> pb.ModelRequest:
    """Check the flags, and make their paths absolute, since the cluster runs in another folder."""
    values = checked_model_flags(flags if model is None else {**flags, "model": model}, Path.cwd())
    source = absolute_if_local(values.pop("model"), Path.cwd()) if "model" in values else ""
    return wire.build(pb.ModelRequest, name=name, model=source, flags_json=json.dumps(values))


def _fields(message: Any) -> dict[str, Any]:
    """Return a message's fields as a dict. Protobuf's own JSON would turn 64-bit counts into strings."""
    return {field.name: _value(message, field) for field in message.DESCRIPTOR.fields}


def _value(message: Any, field: Any) -> Any:
    value = getattr(message, field.name)
    if field.is_repeated:
        return list(map(_fields, value) if field.message_type else value)
    return None if field.has_presence and not message.HasField(field.name) else value
