"""The `Admin` service reports the cluster's status, and changes its pools, its prefix cache and its adapters."""

import asyncio
import json
from dataclasses import asdict

import msgspec
from clusterctl_api.v1 import admin_pb2 as pb
from clusterctl_api.v1.admin_pb2_grpc import AdminServicer
from grpc.aio import ServicerContext

from llm_engine.cache.layout import CHUNK_TOKENS
from llm_engine.spec.errors import RequestError
from router import calls
from router.frontend import admin
from router.frontend.access import Access
from router.frontend.grpc.calls import guarded, metadata
from router.frontend.grpc.prefixes import stable_prefix
from router.frontend.grpc.requests import read_prompt
from router.frontend.inference import Inference
from router.frontend.router_client import RouterClient
from router.stats.tenants import describe_tenants
from worker_link.rpc import CallError, Result, RpcCall


class AdminService(AdminServicer):
    """The implementation of `Admin`. A change runs to its end even if the caller hangs up, since half would do harm."""

    def __init__(
        self, inference: Inference, router: RouterClient, supervisor: admin.SupervisorClient, access: Access
    ) -> None:
        self._text, self._router, self._supervisor, self._access = inference.text, router, supervisor, access
        self._weights_id = inference.config.weights_id

    async def GetStatus(self, request: pb.GetStatusRequest, context: ServicerContext) -> pb.GetStatusResponse:
        async with guarded(context):
            only = self._access.check(metadata(context, "authorization")).visible_tenant
            # This waits for a routing process, so that its pid is read afterwards.
            status, degraded = await self._router.call(calls.GetStatus())
            processes = await self._supervisor.call(admin.DescribeProcesses())
            merged = admin.merge_status(processes, msgspec.to_builtins(status) | {"degraded": degraded})
            meters = self._router.totals.whole_tenants(only)
            merged["tenants"] = describe_tenants(meters, self._router.settings.tenants, only)
            return pb.GetStatusResponse(status_json=json.dumps(merged))

    async def Drain(self, request: pb.DrainRequest, context: ServicerContext) -> pb.DrainResponse:
        async with guarded(context, self._access.check_admin):
            await self._change(admin.DrainWorker(request.worker), "worker")
            return pb.DrainResponse()

    async def DrainNode(self, request: pb.DrainNodeRequest, context: ServicerContext) -> pb.DrainNodeResponse:
        async with guarded(context, self._access.check_admin):
            return pb.DrainNodeResponse(workers=await self._change(admin.DrainNode(request.node), "node"))

    async def Scale(self, request: pb.ScaleRequest, context: ServicerContext) -> pb.ScaleResponse:
        async with guarded(context, self._access.check_admin):
            prefill = request.prefill if request.HasField("prefill") else None
            decode = request.decode if request.HasField("decode") else None
            sizes = await self._change(admin.ScalePools(prefill, decode))
            return pb.ScaleResponse(prefill=sizes["prefill"], decode=sizes["decode"])

    async def GetCacheStats(
        self, request: pb.GetCacheStatsRequest, context: ServicerContext
    ) -> pb.GetCacheStatsResponse:
        async with guarded(context, self._access.check):
            return pb.GetCacheStatsResponse(**msgspec.to_builtins(await self._router.call(calls.GetCacheStats())))

    async def WarmCache(self, request: pb.CachePrefixRequest, context: ServicerContext) -> pb.CachePrefixResponse:
        async with guarded(context, self._access.check_admin):
            return await self._on_prefix(calls.WarmPrefix, request)

    async def PinCache(self, request: pb.CachePrefixRequest, context: ServicerContext) -> pb.CachePrefixResponse:
        async with guarded(context, self._access.check_admin):
            return await self._on_prefix(calls.PinPrefix, request)

    async def UnpinCache(self, request: pb.CachePrefixRequest, context: ServicerContext) -> pb.CachePrefixResponse:
        async with guarded(context, self._access.check_admin):
            return await self._on_prefix(calls.UnpinPrefix, request)

    async def ListPins(self, request: pb.ListPinsRequest, context: ServicerContext) -> pb.ListPinsResponse:
        async with guarded(context, self._access.check_admin):
            response = pb.ListPinsResponse()
            for pin in await self._router.call(calls.ListPins()):
                info = response.pins.add(id=pin.id, tokens=len(pin.prefix.token_ids), in_force=pin.in_force)
                info.cache_salt, info.adapter_id = pin.prefix.cache_salt, pin.prefix.adapter
                if pin.weights_id == self._weights_id:
                    info.start = self._text.detokenize(pin.prefix.token_ids[:CHUNK_TOKENS])
            return response

    async def RemovePin(self, request: pb.RemovePinRequest, context: ServicerContext) -> pb.CachePrefixResponse:
        async with guarded(context, self._access.check_admin):
            if not (tokens := await self._router.call(calls.RemovePin(request.id))):
                message = f"there is no pin {request.id!r:.80}; `clusterctl cache pins` lists them"
                raise RequestError("invalid_request", message, "id")
            return pb.CachePrefixResponse(prefix_tokens=tokens, covered_tokens=tokens)

    async def ClearCache(self, request: pb.ClearCacheRequest, context: ServicerContext) -> pb.ClearCacheResponse:
        async with guarded(context, self._access.check_admin):
            await self._router.call(calls.ClearAllCaches())
            return pb.ClearCacheResponse()

    async def AddAdapter(self, request: pb.AddAdapterRequest, context: ServicerContext) -> pb.AdapterInfo:
        async with guarded(context, self._access.check_admin):
            return pb.AdapterInfo(**asdict(await self._change(admin.AddAdapter(request.name, request.source))))

    async def RemoveAdapter(
        self, request: pb.RemoveAdapterRequest, context: ServicerContext
    ) -> pb.RemoveAdapterResponse:
        async with guarded(context, self._access.check_admin):
            await self._change(admin.RemoveAdapter(request.name), "name")
            return pb.RemoveAdapterResponse()

    async def ListAdapters(self, request: pb.ListAdaptersRequest, context: ServicerContext) -> pb.ListAdaptersResponse:
        async with guarded(context, self._access.check_admin):
            adapters = self._text.models.adapters.values()
            return pb.ListAdaptersResponse(adapters=[pb.AdapterInfo(**asdict(each)) for each in adapters])

    async def _on_prefix(
        self, action: type[calls.PrefixCall], request: pb.CachePrefixRequest
    ) -> pb.CachePrefixResponse:
        """Apply a cache action to a prefix's tokens, unless they are fewer than one chunk."""
        with self._text.models.resolving():
            salt, adapter = request.cache_salt, self._text.models.adapter_id(request.model)
            token_ids = await asyncio.to_thread(lambda: stable_prefix(self._text, read_prompt(request, "prefix"), salt))
            call = action(token_ids, salt, adapter)
            covered = await self._router.call(call) if len(token_ids) >= CHUNK_TOKENS else 0
        return pb.CachePrefixResponse(prefix_tokens=len(token_ids), covered_tokens=covered)

    async def _change(self, call: RpcCall[Result], field: str | None = None) -> Result:
        """Have the supervisor make a change, shielded from cancellation. Its refusal becomes one of `field`."""
        try:
            return await asyncio.shield(self._supervisor.call(call))
        except CallError as error:
            raise RequestError("invalid_request", str(error), field) from None
