"""The ASGI application routes each request, checks its key, parses its body, and reports its errors."""

from functools import partial

from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from llm_engine.spec.errors import RequestError
from router.access import Access
from router.http.errors import OPENAI_ERRORS, NotFoundError
from router.http.exchange import Exchange
from router.http.handlers import Handlers
from router.http.messages_api.errors import ANTHROPIC_ERRORS
from router.http.operations import OPERATIONS, Operation
from router.http.requests import parse_body
from router.requests.inference import Inference

PATHS = tuple(dict.fromkeys(operation.path for operation in OPERATIONS))


def build_app(handlers: Handlers, inference: Inference, access: Access) -> ASGIApp:
    routes = [Route(path, _Endpoint(path, handlers, inference, access)) for path in PATHS]
    return Router(routes, redirect_slashes=False, default=partial(_not_found, inference))


class _Endpoint:
    """An endpoint is the ASGI application of one path."""

    def __init__(self, path: str, handlers: Handlers, inference: Inference, access: Access) -> None:
        self._handlers, self._inference, self._access = handlers, inference, access
        self._operations = {operation.method: operation for operation in OPERATIONS if operation.path == path}
        self._errors = next(iter(self._operations.values())).errors
        if "GET" in self._operations:
            self._operations["HEAD"] = self._operations["GET"]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send, self._errors)
        try:
            if operation := self._operations.get(scope["method"]):
                with exchange.call.recording_rejection(self._inference.totals):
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
        if operation.generates:
            self._inference.check_room()
        body = parse_body(await exchange.read_body(), operation.body)
        self._inference.check_model(body.model)
        await exchange.until_hang_up(partial(handler, exchange, body))

    async def _refuse_method(self, exchange: Exchange) -> None:
        method, allowed = exchange.request.method, ", ".join(self._operations)
        message = f"{method} is not offered on this route, which takes {allowed}"
        if method == "OPTIONS":
            message += "; to let a web page call the cluster, give its origin to --allowed-origins"
        exchange.call.record_rejection(error := RequestError("invalid_request", message), self._inference.totals)
        await exchange.respond(self._errors.describe(error)[1], 405, {"allow": allowed})


async def _not_found(inference: Inference, scope: Scope, receive: Receive, send: Send) -> None:
    """Say that a route is not offered or, if only the client's base URL is wrong, which route it meant."""
    path = scope["path"]
    tail = "/" + "/".join(part for part in path.split("/") if part not in ("", "v1"))
    meant = next((known for known in PATHS if known in (tail, f"/v1{tail}")), None)
    remedy = f"check the base URL, since the route is {meant}" if meant else "/openapi.json lists those that are"
    errors = ANTHROPIC_ERRORS if tail.startswith("/messages") else OPENAI_ERRORS
    error = NotFoundError(f"the route {path!r:.200} is not offered; {remedy}")
    exchange = Exchange(scope, receive, send, errors)
    exchange.call.record_rejection(error, inference.totals)
    await exchange.fail(error)
