"""The HTTP and gRPC servers of one frontend, which start and stop together and share their models."""

from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from llm_engine.spec.errors import StartError
from router.frontend.access import Access
from router.frontend.admin import SupervisorClient
from router.frontend.body_budget import BodyBudget
from router.frontend.grpc.server import GrpcServer
from router.frontend.http.app import build_app
from router.frontend.http.handlers import Handlers
from router.frontend.http.metrics_app import MetricsApp
from router.frontend.http.server import HttpServer
from router.frontend.http.sites import Sites
from router.frontend.image_fetcher import ImageFetcher
from router.frontend.models import Models
from router.frontend.overview import Overview
from router.frontend.router_client import RouterClient
from router.frontend.settings import FrontendSettings
from router.frontend.stored_responses import StoredResponses

if TYPE_CHECKING:
    from router.frontend.tracing import Tracing


class Frontends:
    """Both servers, on the event loop of their `RouterClient`. The constructor and `start` raise StartError."""

    def __init__(self, settings: FrontendSettings, router: RouterClient, admin: SupervisorClient) -> None:
        self.http_port = self.grpc_port = self.metrics_port = 0
        self.models = Models(router, settings.share_cache, ImageFetcher(settings.allowed_media_domains, router))
        key_files = settings.api_key_file, settings.admin_key_file
        access = Access(settings.api_keys, settings.admin_keys, *key_files, lambda: router.catalog.tenants)
        self._stored = StoredResponses(Path(settings.responses_file) if settings.responses_file else None)
        bodies = BodyBudget(lambda: any(each.config.vision for each in router.catalog.deployments))
        self._handlers = Handlers(router, self._stored, Overview(router, admin))
        self._tracing = _start_tracing(settings.trace_exporters)
        export_trace = self._tracing.export if self._tracing else None
        app = build_app(self._handlers, self.models, access, bodies, Sites(settings), export_trace)
        self._http = HttpServer(app, settings, settings.http_port, "--http-port")
        self._metrics: HttpServer | None = None
        if settings.metrics_port is not None:
            self._metrics = HttpServer(MetricsApp(router, settings), settings, settings.metrics_port, "--metrics-port")
        self._grpc = GrpcServer(self.models, admin, access, bodies, settings, export_trace)
        self._started = AsyncExitStack()

    async def start(self) -> None:
        """Listen on all the ports, or on none if one fails."""
        async with AsyncExitStack() as started:
            started.callback(self.models.close)
            started.callback(self._stored.close)
            if self._tracing:
                started.push_async_callback(self._tracing.close)
            self.http_port = await self._http.start()
            started.push_async_callback(self._http.close)
            self.grpc_port = await self._grpc.start()
            started.push_async_callback(self._grpc.close)
            if self._metrics:
                self.metrics_port = await self._metrics.start()
                started.push_async_callback(self._metrics.close)
            self._grpc.health.serving = True
            self._started = started.pop_all()

    def fail_readiness(self) -> None:
        """Tell load balancers to send no more. What still arrives is served."""
        self._handlers.serving = False
        self._grpc.health.serving = False

    async def close(self) -> None:
        """End the streams that are still open. To let them finish, wait for the client to be idle first."""
        await self._started.aclose()


def _start_tracing(exporters: tuple[str, ...]) -> "Tracing | None":
    if not exporters:
        return None
    try:
        from router.frontend.tracing import Tracing  # The SDK reads some of its variables as it is imported.

        return Tracing(exporters)
    except (ValueError, OSError) as error:
        raise StartError(f"tracing cannot start: {str(error).rstrip('.')}; check the OTEL_* variables") from None
