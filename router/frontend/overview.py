"""What a caller may see of the cluster, and do to its requests. The admin API and the console both come here."""

from typing import Any

import msgspec

from llm_engine.spec.errors import RequestError
from llm_engine.spec.request_ids import bare_id
from router import calls
from router.frontend import admin
from router.frontend.access import Caller
from router.frontend.router_client import RouterClient
from router.stats.requests import Cancelled, RequestList, RequestQuery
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
        call = calls.CancelRequests(request_id and bare_id(request_id), _within_rights(caller, tenant))
        return await self._router.call(call)


def _within_rights(caller: Caller, tenant: str | None) -> str | None:
    """Return whose requests a call is about. If it names no tenant, those are all that its caller may see."""
    if caller.is_admin:
        return tenant
    if tenant not in (None, caller.tenant):
        message = "another tenant's requests need the admin key; set $CLUSTERCTL_ADMIN_KEY"
        raise RequestError("permission_denied", message, "tenant")
    return caller.tenant
