"""The `Admin` service shows the cluster and its requests, and changes its models, pools, cache and adapters."""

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
from router.frontend.models import Models
from router.frontend.overview import Overview
from router.stats.requests import MAX_LISTED, NUM_SLOWEST, RequestList, RequestQuery
from worker_link.rpc import CallError, Result, RpcCall


class AdminService(AdminServicer):
    """The implementation of `Admin`. A change runs to its end even if the caller hangs up, since half would do harm."""

    def __init__(self, models: Models, supervisor: admin.SupervisorClient, access: Access) -> None:
        self._models, self._router, self._supervisor, self._access = models, models.router, supervisor, access
        self._overview = Overview(models.router, supervisor)

    async def GetStatus(self, request: pb.GetStatusRequest, context: ServicerContext) -> pb.GetStatusResponse:
        async with guarded(context):
            status = await self._overview.status(self._access.check(metadata(context, "authorization")))
            return pb.GetStatusResponse(status_json=json.dumps(status))

    async def ListRequests(self, request: pb.ListRequestsRequest, context: ServicerContext) -> pb.ListRequestsResponse:
        async with guarded(context):
            caller = self._access.check(metadata(context, "authorization"))
            query = RequestQuery(request.tenant if request.HasField("tenant") else None, MAX_LISTED, 0, NUM_SLOWEST)
            return await asyncio.to_thread(_requests_response, await self._overview.requests(caller, query))

    async def CancelRequests(
        self, request: pb.CancelRequestsRequest, context: ServicerContext
    ) -> pb.CancelRequestsResponse:
        async with guarded(context):
            caller = self._access.check_holder(metadata(context, "authorization"))
            cancelled = await self._overview.cancel(caller, request.id or None, request.tenant or None)
            return pb.CancelRequestsResponse(**cancelled._asdict())

    async def AddModel(self, request: pb.ModelRequest, context: ServicerContext) -> pb.ServedModel:
        async with guarded(context, self._access.check_admin):
            return pb.ServedModel(**await self._change(admin.AddModel(request.name, request.model, request.flags_json)))

    async def UpdateModel(self, request: pb.ModelRequest, context: ServicerContext) -> pb.ServedModel:
        async with guarded(context, self._access.check_admin):
            call = admin.UpdateModel(request.name, request.model, request.flags_json)
            return pb.ServedModel(**await self._change(call))

    async def RollbackModel(self, request: pb.ModelName, context: ServicerContext) -> pb.ServedModel:
        async with guarded(context, self._access.check_admin):
            return pb.ServedModel(**await self._change(admin.RollBackModel(request.name), "name"))

    async def RemoveModel(self, request: pb.ModelName, context: ServicerContext) -> pb.RemoveModelResponse:
        async with guarded(context, self._access.check_admin):
            await self._change(admin.RemoveModel(request.name), "name")
            return pb.RemoveModelResponse()

    async def ListModels(self, request: pb.ListModelsRequest, context: ServicerContext) -> pb.ListModelsResponse:
        async with guarded(context, self._access.check):
            models = (await self._supervisor.call(admin.DescribeProcesses()))["models"]
            fields = pb.ServedModel.DESCRIPTOR.fields_by_name
            return pb.ListModelsResponse(models=[{name: model[name] for name in fields} for model in models])

    async def Reload(self, request: pb.ReloadRequest, context: ServicerContext) -> pb.ReloadResponse:
        async with guarded(context, self._access.check_admin):
            return pb.ReloadResponse(**(await self._change(admin.Reload()))._asdict())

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
            sizes = await self._change(admin.ScalePools(prefill, decode, request.model))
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
                owners = [each for each in self._router.catalog.current if each.config.weights_id == pin.weights_id]
                if owners:
                    async with self._models.open(owners[0]) as inference:
                        info.model = owners[0].name
                        info.start = inference.text.detokenize(pin.prefix.token_ids[:CHUNK_TOKENS])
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
            model, adapter = await self._change(admin.AddAdapter(request.name, request.source, request.model))
            return pb.AdapterInfo(**asdict(adapter), model=model)

    async def RemoveAdapter(
        self, request: pb.RemoveAdapterRequest, context: ServicerContext
    ) -> pb.RemoveAdapterResponse:
        async with guarded(context, self._access.check_admin):
            await self._change(admin.RemoveAdapter(request.name), "name")
            return pb.RemoveAdapterResponse()

    async def ListAdapters(self, request: pb.ListAdaptersRequest, context: ServicerContext) -> pb.ListAdaptersResponse:
        async with guarded(context, self._access.check_admin):
            served = ((each.name, adapter) for each in self._router.catalog.current for adapter in each.config.adapters)
            return pb.ListAdaptersResponse(adapters=[asdict(adapter) | {"model": model} for model, adapter in served])

    async def _on_prefix(
        self, action: type[calls.PrefixCall], request: pb.CachePrefixRequest
    ) -> pb.CachePrefixResponse:
        """Apply a cache action to a prefix's tokens, unless they are fewer than one chunk."""
        deployment, salt = self._router.catalog.find(request.model), request.cache_salt
        async with self._models.open(deployment) as inference:
            text = inference.text
            with text.models.resolving():
                adapter = text.models.adapter_id(request.model)
                token_ids = await asyncio.to_thread(lambda: stable_prefix(text, read_prompt(request, "prefix"), salt))
                call = action(token_ids, salt, adapter, deployment.id)
                covered = await self._router.call(call) if len(token_ids) >= CHUNK_TOKENS else 0
        return pb.CachePrefixResponse(prefix_tokens=len(token_ids), covered_tokens=covered)

    async def _change(self, call: RpcCall[Result], field: str | None = None) -> Result:
        """Have the supervisor make a change, shielded from cancellation. Its refusal becomes one of `field`."""
        try:
            return await asyncio.shield(self._supervisor.call(call))
        except CallError as error:
            raise RequestError("invalid_request", str(error), field) from None


def _requests_response(listed: RequestList) -> pb.ListRequestsResponse:
    active, slowest = msgspec.to_builtins(listed.active), msgspec.to_builtins(listed.slowest)
    return pb.ListRequestsResponse(
        requests=active,
        slowest=slowest,
        silent_frontends=listed.silent_frontends,
        held_back_inputs=listed.num_held_back,
    )
