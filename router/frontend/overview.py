"""What a caller may see of the cluster, and do to its requests. The admin API and the console both come here."""

from typing import Any

import msgspec

from llm_engine.spec.errors import RequestError
from llm_engine.spec.request_ids import CALL_ID, SHORT_ID, call_id_of
from router import calls
from router.frontend import admin
from router.frontend.access import Caller
from router.frontend.router_client import RouterClient
from router.stats.requests import MAX_LISTED, Cancelled, RequestList, RequestQuery
from router.stats.tenants import describe_tenants
from router.stats.totals import sum_tenants


class Overview:
    """The cluster's status and its requests. Each method raises RequestError."""

    def __init__(self, router: RouterClient, supervisor: admin.SupervisorClient) -> None:
        self._router, self._supervisor = router, supervisor

    async def status(self, caller: Caller) -> dict[str, Any]:
        """Return `clusterctl status --json`."""
        # This waits for a routing process, so that its pid is read afterwards.
        work = await self._router.call(calls.GetStatus())
        processes = await self._supervisor.call(admin.DescribeProcesses())
        merged = admin.merge_status(processes, msgspec.to_builtins(work))
        meters = sum_tenants(self._router.board, caller.visible_tenant)
        return merged | {"tenants": describe_tenants(meters, self._router.catalog.tenants, caller.visible_tenant)}

    async def requests(self, caller: Caller, query: RequestQuery) -> RequestList:
        return await self._router.call(calls.ListRequests(query._replace(tenant=_within_rights(caller, query.tenant))))

    async def cancel(self, caller: Caller, request_id: str | None, tenant: str | None) -> Cancelled:
        if not (request_id or tenant):
            raise RequestError("invalid_request", "name the request to cancel, or the tenant", "id")
        tenant = _within_rights(caller, tenant)
        call_id = await self._find_call(request_id, tenant) if request_id else None
        return await self._router.call(calls.CancelRequests(call_id, tenant))

    async def _find_call(self, name: str, tenant: str | None) -> str:
        """Return the id of the call that a name stands for. A client's label, or the start of an id, must be unique."""
        call_id = call_id_of(name)
        if CALL_ID.fullmatch(call_id):
            return call_id
        active = (await self._router.call(calls.ListRequests(RequestQuery(tenant, MAX_LISTED, 0, 0)))).active
        is_short_id = SHORT_ID.fullmatch(call_id)
        named = (each for each in active if each.label == name or (is_short_id and each.id.startswith(call_id)))
        if len(ids := {call_id_of(each.id) for each in named}) > 1:
            message = f"{name!r:.80} stands for {len(ids):,} calls; give one's id, which `clusterctl requests` lists"
            raise RequestError("invalid_request", message, "id")
        return ids.pop() if ids else call_id


def _within_rights(caller: Caller, tenant: str | None) -> str | None:
    """Return whose requests a call is about. If it names no tenant, those are all that its caller may see."""
    if tenant and not caller.tenant:
        raise RequestError("invalid_request", "the cluster has no API keys, and so no tenants to choose from", "tenant")
    if caller.is_admin:
        return tenant
    if tenant not in (None, caller.tenant):
        message = "another tenant's requests need the admin key; set $CLUSTERCTL_ADMIN_KEY"
        raise RequestError("permission_denied", message, "tenant")
    return caller.tenant
