"""The `Admin` service reports the cluster's status, and changes its pools, its prefix cache and its adapters."""

import asyncio
import json
from collections.abc import Awaitable
from dataclasses import asdict
from typing import TypeVar

import msgspec
from clusterctl_api.v1 import admin_pb2 as pb
from clusterctl_api.v1.admin_pb2_grpc import AdminServicer
from grpc.aio import ServicerContext

from llm_engine.cache.layout import CHUNK_TOKENS
from llm_engine.spec.errors import RequestError
from router.admin import Admin
from router.dispatch.kv.pins import Pin
from router.frontend.access import Access
from router.frontend.grpc.calls import guarded
from router.frontend.grpc.prefixes import stable_prefix
from router.frontend.grpc.requests import read_prompt
from router.frontend.inference import Inference
from router.frontend.router_client import RouterClient

T = TypeVar("T")


class AdminService(AdminServicer):
    """This class implements `Admin`. A change runs to its end even if the caller hangs up, since half would do harm."""

    def __init__(self, inference: Inference, router: RouterClient, admin: Admin, access: Access) -> None:
        self._text, self._router, self._admin, self._access = inference.text, router, admin, access
        self._weights_id = inference.config.weights_id

    async def GetStatus(self, request: pb.GetStatusRequest, context: ServicerContext) -> pb.GetStatusResponse:
        async with guarded(context, self._access.check):
            return pb.GetStatusResponse(status_json=json.dumps(await self._admin.status()))

    async def Drain(self, request: pb.DrainRequest, context: ServicerContext) -> pb.DrainResponse:
        async with guarded(context, self._access.check_admin):
            await _change(self._admin.drain(request.worker), "worker")
            return pb.DrainResponse()

    async def DrainNode(self, request: pb.DrainNodeRequest, context: ServicerContext) -> pb.DrainNodeResponse:
        async with guarded(context, self._access.check_admin):
            return pb.DrainNodeResponse(workers=await _change(self._admin.drain_node(request.node), "node"))

    async def Scale(self, request: pb.ScaleRequest, context: ServicerContext) -> pb.ScaleResponse:
        async with guarded(context, self._access.check_admin):
            prefill = request.prefill if request.HasField("prefill") else None
            decode = request.decode if request.HasField("decode") else None
            return pb.ScaleResponse(**await _change(self._admin.scale(prefill, decode)))

    async def GetCacheStats(
        self, request: pb.GetCacheStatsRequest, context: ServicerContext
    ) -> pb.GetCacheStatsResponse:
        async with guarded(context, self._access.check):
            return pb.GetCacheStatsResponse(**await self._router.call("cache_stats"))

    async def WarmCache(self, request: pb.CachePrefixRequest, context: ServicerContext) -> pb.CachePrefixResponse:
        async with guarded(context, self._access.check_admin):
            return await self._on_prefix("warm", request)

    async def PinCache(self, request: pb.CachePrefixRequest, context: ServicerContext) -> pb.CachePrefixResponse:
        async with guarded(context, self._access.check_admin):
            return await self._on_prefix("pin", request)

    async def UnpinCache(self, request: pb.CachePrefixRequest, context: ServicerContext) -> pb.CachePrefixResponse:
        async with guarded(context, self._access.check_admin):
            return await self._on_prefix("unpin", request)

    async def ListPins(self, request: pb.ListPinsRequest, context: ServicerContext) -> pb.ListPinsResponse:
        async with guarded(context, self._access.check_admin):
            response = pb.ListPinsResponse()
            for pin, in_force in msgspec.convert(await self._router.call("pins"), list[tuple[Pin, bool]]):
                info = response.pins.add(id=pin.id, tokens=len(pin.token_ids), in_force=in_force)
                info.cache_salt, info.adapter_id = pin.cache_salt, pin.adapter
                if pin.weights_id == self._weights_id:
                    info.start = self._text.detokenize(pin.token_ids[:CHUNK_TOKENS])
            return response

    async def RemovePin(self, request: pb.RemovePinRequest, context: ServicerContext) -> pb.CachePrefixResponse:
        async with guarded(context, self._access.check_admin):
            if not (tokens := await self._router.call("remove_pin", request.id)):
                message = f"there is no pin {request.id!r:.80}; `clusterctl cache pins` lists them"
                raise RequestError("invalid_request", message, "id")
            return pb.CachePrefixResponse(prefix_tokens=tokens, covered_tokens=tokens)

    async def ClearCache(self, request: pb.ClearCacheRequest, context: ServicerContext) -> pb.ClearCacheResponse:
        async with guarded(context, self._access.check_admin):
            await self._router.call("clear_cache")
            return pb.ClearCacheResponse()

    async def AddAdapter(self, request: pb.AddAdapterRequest, context: ServicerContext) -> pb.AdapterInfo:
        async with guarded(context, self._access.check_admin):
            return pb.AdapterInfo(**await _change(self._admin.add_adapter(request.name, request.source)))

    async def RemoveAdapter(
        self, request: pb.RemoveAdapterRequest, context: ServicerContext
    ) -> pb.RemoveAdapterResponse:
        async with guarded(context, self._access.check_admin):
            await _change(self._admin.remove_adapter(request.name), "name")
            return pb.RemoveAdapterResponse()

    async def ListAdapters(self, request: pb.ListAdaptersRequest, context: ServicerContext) -> pb.ListAdaptersResponse:
        async with guarded(context, self._access.check_admin):
            adapters = self._text.models.adapters.values()
            return pb.ListAdaptersResponse(adapters=[pb.AdapterInfo(**asdict(each)) for each in adapters])

    async def _on_prefix(self, action: str, request: pb.CachePrefixRequest) -> pb.CachePrefixResponse:
        """Apply a cache action to a prefix's tokens, unless they are fewer than one chunk."""
        with self._text.models.resolving():
            salt, adapter = request.cache_salt, self._text.models.adapter_id(request.model)
            token_ids = await asyncio.to_thread(lambda: stable_prefix(self._text, read_prompt(request, "prefix"), salt))
            covered = await self._router.call(action, token_ids, salt, adapter) if len(token_ids) >= CHUNK_TOKENS else 0
        return pb.CachePrefixResponse(prefix_tokens=len(token_ids), covered_tokens=covered)


async def _change(change: Awaitable[T], field: str | None = None) -> T:
    """Await a change, shielded from cancellation. Its ValueError becomes a refusal of `field`."""
    try:
        return await asyncio.shield(change)
    except ValueError as error:
        raise RequestError("invalid_request", str(error), field) from None
