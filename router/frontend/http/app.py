"""The ASGI application checks each request's site and key, routes it, parses its body, and reports its errors."""

from functools import partial

from starlette.datastructures import Headers
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from llm_engine.spec.errors import RequestError
from router.frontend.access import Access
from router.frontend.body_budget import BodyBudget
from router.frontend.client_call import ExportTrace
from router.frontend.http.body import parse_body
from router.frontend.http.errors import OPENAI_ERRORS, NotFoundError
from router.frontend.http.exchange import Exchange
from router.frontend.http.handlers import Handlers
from router.frontend.http.messages.errors import ANTHROPIC_ERRORS
from router.frontend.http.operations import CONSOLE_OPERATIONS, OPERATIONS, Operation
from router.frontend.http.sites import Sites
from router.frontend.models import Models

PATHS = tuple(dict.fromkeys(operation.path for operation in OPERATIONS))


def build_app(
    handlers: Handlers,
    models: Models,
    access: Access,
    bodies: BodyBudget,
    sites: Sites,
    export_trace: ExportTrace | None,
) -> ASGIApp:
    async def refuse(error: RequestError, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer a request that reaches no endpoint, in the format of the API that it was meant for."""
        errors = ANTHROPIC_ERRORS if _without_v1(scope["path"]).startswith("/messages") else OPENAI_ERRORS
        exchange = Exchange(scope, receive, send, errors, bodies)
        exchange.call.record_rejection(error, models.router)
        await exchange.fail(error)

    async def not_found(scope: Scope, receive: Receive, send: Send) -> None:
        await refuse(_no_route(scope["path"]), scope, receive, send)

    by_path: dict[str, list[Operation]] = {}
    for operation in OPERATIONS + CONSOLE_OPERATIONS:
        by_path.setdefault(operation.path, []).append(operation)
    parts = handlers, models, access, bodies, export_trace
    routes = [Route(path, _PathApp(operations, *parts)) for path, operations in by_path.items()]
    routed = sites.with_cors(Router(routes, redirect_slashes=False, default=not_found))

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            sites.check(Headers(scope=scope))
        except RequestError as error:
            await refuse(error, scope, receive, send)
        else:
            await routed(scope, receive, send)

    return app


class _PathApp:
    """The ASGI application of one path, for all its methods."""

    def __init__(
        self,
        operations: list[Operation],
        handlers: Handlers,
        models: Models,
        access: Access,
        bodies: BodyBudget,
        export_trace: ExportTrace | None,
    ) -> None:
        self._handlers, self._models, self._access, self._bodies = handlers, models, access, bodies
        self._export_trace = export_trace
        self._operations = {operation.method: operation for operation in operations}
        self._errors = operations[0].errors
        if "GET" in self._operations:
            self._operations["HEAD"] = self._operations["GET"]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send, self._errors, self._bodies)
        try:
            if operation := self._operations.get(scope["method"]):
                with exchange.share, exchange.call.recording(self._models.router, self._export_trace):
                    await self._serve(exchange, operation)
            else:
                await self._refuse_method(exchange)
        except Exception as error:
            await exchange.fail(error)

    async def _serve(self, exchange: Exchange, operation: Operation) -> None:
        handler = getattr(self._handlers, operation.handler)
        if operation.needs_key:
            exchange.call.caller = self._access.check(*exchange.authorizations())
        if operation.body is None:
            await handler(exchange)
            return
        exchange.share.tenant = exchange.call.caller.tenant
        if operation.runs:
            exchange.call.begin(operation.runs, exchange.request.headers.items())
            exchange.call.check_room(self._models.router)
        body = parse_body(await exchange.read_body(), operation.body)
        async with self._models.open(self._models.find(body.model, exchange.call)) as inference:
            await exchange.until_hang_up(partial(handler, exchange, inference, body))

    async def _refuse_method(self, exchange: Exchange) -> None:
        method, allowed = exchange.request.method, ", ".join(self._operations)
        message = f"{method} is not offered on this route, which takes {allowed}"
        if method == "OPTIONS":
            message += "; to let a web page call the cluster, give its origin to --allowed-origins"
        error = RequestError("invalid_request", message)
        exchange.call.record_rejection(error, self._models.router)
        await exchange.respond(self._errors.describe(error)[1], 405, {"allow": allowed})


def _no_route(path: str) -> NotFoundError:
    """Say that a route is not offered or, if only the client's base URL is wrong, which route it meant."""
    bare = _without_v1(path)
    meant = next((known for known in PATHS if known in (bare, f"/v1{bare}")), None)
    remedy = f"check the base URL, since the route is {meant}" if meant else "/openapi.json lists those that are"
    return NotFoundError(f"the route {path!r:.200} is not offered; {remedy}")


def _without_v1(path: str) -> str:
    """Return a path without the `/v1` that a wrong base URL leaves out or doubles."""
    return "/" + "/".join(part for part in path.split("/") if part not in ("", "v1"))
