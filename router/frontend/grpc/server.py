"""The gRPC server, which runs `grpc.aio` on its frontend's event loop."""

import grpc
from clusterctl_api.v1.admin_pb2_grpc import add_AdminServicer_to_server
from clusterctl_api.v1.inference_pb2_grpc import add_InferenceServicer_to_server
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from llm_engine.spec.errors import StartError
from llm_engine.text.limits import MAX_IMAGE_BODY_BYTES
from router.frontend.access import Access
from router.frontend.admin import SupervisorClient
from router.frontend.body_budget import BodyBudget
from router.frontend.client_call import ExportTrace
from router.frontend.grpc.admin_service import AdminService
from router.frontend.grpc.health import ADMIN, INFERENCE, HealthService
from router.frontend.grpc.inference_service import InferenceService
from router.frontend.grpc.reads import MessageReader
from router.frontend.models import Models
from router.frontend.settings import FrontendSettings
from router.frontend.tls import grpc_credentials, watch_certificate

CLOSE_GRACE_S = 2.0  # for clients to read the ends of streams that have finished
PENDING_CALLS = 2**14
"""gRPC cancels calls that pile up before we take them. It keeps this many beyond `--max-queued` for us to answer."""
OPTIONS = (
    ("grpc.max_receive_message_length", MAX_IMAGE_BODY_BYTES),
    ("grpc.http2.bdp_probe", 0),  # Otherwise a call may send megabytes before its turn to be read.
    ("grpc.server_max_unrequested_time_in_server", 600),  # seconds for which a call may be pending, not the usual 30
    ("grpc.keepalive_time_ms", 60_000),  # ends the requests of a client that vanished without closing
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),  # a queued request is silent, and its client may ping
)


class GrpcServer:
    """A `grpc.aio` server and its services."""

    def __init__(
        self,
        models: Models,
        admin: SupervisorClient,
        access: Access,
        bodies: BodyBudget,
        settings: FrontendSettings,
        export_trace: ExportTrace | None,
    ) -> None:
        self._settings, self._bodies, self._access = settings, bodies, access
        self._max_pending = PENDING_CALLS + sum(each.dispatch.max_queued for each in models.router.catalog.current)
        self._inference = InferenceService(models, access, bodies, export_trace)
        self._admin = AdminService(models, admin, access)
        self.health = HealthService(models.router)
        self._server: grpc.aio.Server | None = None

    async def start(self) -> int:
        """Listen, and return the port. Raise StartError if it cannot be had."""
        # gRPC shares a port by default, and then any other server on it would silently take some of the calls.
        shared = ("grpc.so_reuseport", int(self._settings.processes > 1))
        pending = [(f"grpc.server.max_pending_requests{limit}", self._max_pending) for limit in ("", "_hard_limit")]
        reader = MessageReader(self._bodies, self._access)
        server = grpc.aio.server(interceptors=[reader], options=(*OPTIONS, shared, *pending))
        add_InferenceServicer_to_server(self._inference, server)
        add_AdminServicer_to_server(self._admin, server)
        health_pb2_grpc.add_HealthServicer_to_server(self.health, server)
        reflection.enable_server_reflection((INFERENCE, ADMIN, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
        port = self._listen(server)
        await server.start()
        self._server = server
        return port

    async def close(self) -> None:
        self.health.close()
        if self._server:
            await self._server.stop(CLOSE_GRACE_S)

    def _listen(self, server: grpc.aio.Server) -> int:
        host, port = self._settings.host, self._settings.grpc_port
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        try:
            if certificate := watch_certificate(self._settings.tls_cert, self._settings.tls_key):
                return server.add_secure_port(address, grpc_credentials(certificate))
            return server.add_insecure_port(address)
        except RuntimeError:  # gRPC gives no cause
            message = f"cannot listen for gRPC on {address}; free the port or choose another with --grpc-port"
            raise StartError(message) from None
