"""One HTTP request and its response."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from llm_engine.spec.errors import RequestError
from router.frontend.body_budget import BODY_TIMEOUT_S, BodyBudget, BodyShare
from router.frontend.client_call import ClientCall
from router.frontend.http.errors import ErrorFormat, error_headers

STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
encode = msgspec.json.Encoder().encode


class Exchange:
    """One request: it reads the body within the limits, notices a hang-up, and sends JSON or events."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, errors: ErrorFormat, bodies: BodyBudget) -> None:
        self.request, self.errors = Request(scope, receive), errors
        self.share = BodyShare(bodies)
        self.call = ClientCall(self.request.headers.get("x-request-id"), self.share)
        self.headers = {"x-request-id": self.call.label} if self.call.label else {}  # sent with any response
        self._send = send

    def authorizations(self) -> list[str | None]:
        """Return each `authorization` value on offer. Anthropic's clients send `x-api-key`, and some send both."""
        headers = self.request.headers
        key = headers.get("x-api-key")
        return [headers.get("authorization"), key and f"Bearer {key}"]

    async def read_body(self) -> bytes:
        declared, body = int(self.request.headers.get("content-length", 0)), bytearray()
        self.share.check_size(declared)
        self.share.check(declared)
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S):
                async for piece in self.request.stream():
                    self.share.check_size(len(body) + len(piece))
                    self.share.take(len(piece))
                    body += piece
        except TimeoutError:
            raise RequestError("client_too_slow", f"the body did not arrive within {BODY_TIMEOUT_S:.0f} s") from None
        except ClientDisconnect:
            raise RequestError("cancelled", "the client hung up") from None
        return bytes(body)

    async def until_hang_up(self, answer: Callable[[], Awaitable[None]]) -> None:
        """Run `answer`, and cancel it wherever it waits if the client goes away. The body must have been read."""
        answering = asyncio.ensure_future(answer())
        # Once the body is read, the only message left is the one that says the exchange is over.
        listening = asyncio.ensure_future(self.request.receive())
        try:
            await asyncio.wait((answering, listening), return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            listening.cancel()
            del answering  # its error's traceback holds this frame

    async def respond(self, body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> None:
        response = Response(encode(body), status, {**self.headers, **(headers or {})}, "application/json")
        await response(self.request.scope, self.request.receive, self._send)

    async def respond_text(self, body: bytes, content_type: str) -> None:
        await Response(body, 200, self.headers, content_type)(self.request.scope, self.request.receive, self._send)

    async def start_stream(self) -> None:
        headers = [(name.encode(), text.encode("latin-1")) for name, text in (STREAM_HEADERS | self.headers).items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def send_events(self, events: bytes, more: bool = True) -> None:
        await self._send({"type": "http.response.body", "body": events, "more_body": more})

    async def fail(self, error: Exception) -> None:
        """Answer with the error's status. A stream that has begun reports its own errors."""
        status, body = self.errors.describe(error)
        await self.respond(body, status, error_headers(error, status))
