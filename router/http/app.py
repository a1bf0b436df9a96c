"""The ASGI application routes each request, checks its key, parses its body, and reports its errors."""

from functools import partial

from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from llm_engine.spec.errors import RequestError
from router.access import Access
from router.http.errors import describe
from router.http.exchange import Exchange
from router.http.handlers import Handlers
from router.http.operations import OPERATIONS, Operation
from router.http.requests import parse_body
from router.requests.inference import Inference, logging_refusal


def build_app(handlers: Handlers, inference: Inference, access: Access) -> ASGIApp:
    routes = [Route(operation.path, _Endpoint(operation, handlers, inference, access)) for operation in OPERATIONS]
    return Router(routes, redirect_slashes=False, default=_not_found)


class _Endpoint:
    """An endpoint is the ASGI application of one route."""

    def __init__(self, operation: Operation, handlers: Handlers, inference: Inference, access: Access) -> None:
        self._operation, self._inference, self._access = operation, inference, access
        self._handler = getattr(handlers, operation.handler)
        self._methods = ("POST",) if operation.body else ("GET", "HEAD")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        try:
            await self._serve(exchange)
        except Exception as error:
            await exchange.fail(error)

    async def _serve(self, exchange: Exchange) -> None:
        operation = self._operation
        if exchange.request.method not in self._methods:
            _, error = describe(RequestError("invalid_request", f"this route takes {operation.method}"))
            await exchange.respond(error, 405, {"allow": ", ".join(self._methods)})
            return
        if operation.needs_key:
            self._access.check(exchange.request.headers.get("authorization"))
        if operation.body is None:
            await self._handler(exchange)
            return
        with logging_refusal(exchange.label):
            if operation.generates:
                self._inference.check_room()
            body = parse_body(await exchange.read_body(), operation.body)
            self._inference.check_model(body.model)
        await exchange.until_hang_up(partial(self._handler, exchange, body))


async def _not_found(scope: Scope, receive: Receive, send: Send) -> None:
    _, error = describe(
        RequestError("invalid_request", "there is no such route; OpenAI's begin with /v1, and /openapi.json lists all")
    )
    await Exchange(scope, receive, send).respond(error, 404)
