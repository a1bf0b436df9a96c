"""The ASGI application of `--metrics-port`, which serves `/metrics` without a key and names no tenant."""

from dataclasses import replace

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from llm_engine.spec.errors import RequestError
from router.calls import GetGatewayMetricsText
from router.frontend.http.sites import Sites
from router.frontend.router_client import RouterClient
from router.frontend.settings import FrontendSettings
from router.stats.metrics import CONTENT_TYPE


class MetricsApp:
    """It reads no body. What it refuses is neither counted nor logged, since anyone may send that."""

    def __init__(self, router: RouterClient, settings: FrontendSettings) -> None:
        self._router = router
        # The cluster's keys do not guard this port, so they are no reason to take any `Host`, or any web page.
        self._sites = Sites(replace(settings, api_keys=(), api_key_file=None, allowed_origins=()))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._answer(Request(scope))
        await response(scope, receive, send)

    async def _answer(self, request: Request) -> Response:
        try:
            self._sites.check(request.headers)
        except RequestError:
            return PlainTextResponse("this port answers no web page, and only a local Host or --allowed-hosts\n", 403)
        if request.scope["path"] != "/metrics":
            return PlainTextResponse("this port serves only /metrics; the API is on --http-port\n", 404)
        if request.method not in ("GET", "HEAD"):
            return PlainTextResponse("/metrics takes GET or HEAD\n", 405, {"allow": "GET, HEAD"})
        try:
            return Response(await self._router.call(GetGatewayMetricsText()), media_type=CONTENT_TYPE)
        except RequestError as error:
            return PlainTextResponse(f"{error.message}\n", 503)
