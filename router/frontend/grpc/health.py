"""Standard gRPC health checks, answered from what the routing process has last announced."""

import asyncio
from collections.abc import AsyncIterator

import grpc
from grpc_health.v1 import health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from router.frontend.router_client import RouterClient

INFERENCE = "clusterctl.v1.Inference"
ADMIN = "clusterctl.v1.Admin"
# The protocol has no state between serving and not, so "nothing is degraded" is a service of its own.
INTACT = "intact"
WATCH_INTERVAL_S = 0.2


class HealthService(health_pb2_grpc.HealthServicer):
    """The service `grpc.health.v1.Health`."""

    def __init__(self, router: RouterClient) -> None:
        self.serving = False
        self._router = router
        self._closed = False

    def close(self) -> None:
        """End the watches, which would hold up the server's stop."""
        self._closed = True

    async def Check(self, request: HealthCheckRequest, context: grpc.aio.ServicerContext) -> HealthCheckResponse:
        response = self._state(request.service)
        if response.status == HealthCheckResponse.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, f'ask for "", {INFERENCE}, {ADMIN} or {INTACT}')
        return response

    async def Watch(
        self, request: HealthCheckRequest, context: grpc.aio.ServicerContext
    ) -> AsyncIterator[HealthCheckResponse]:
        last_sent = None
        while not self._closed:
            if (state := self._state(request.service)) != last_sent:
                last_sent = state
                yield state
            await asyncio.sleep(WATCH_INTERVAL_S)

    def _state(self, service: str) -> HealthCheckResponse:
        ready = self.serving and self._router.ready
        healthy = {"": ready, INFERENCE: ready, ADMIN: True, INTACT: ready and not self._router.degraded}
        if service not in healthy:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="SERVING" if healthy[service] else "NOT_SERVING")
