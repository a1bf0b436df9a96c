"""The reading of request messages: a few at a time, within the budget for bodies, and with a clear error."""

import asyncio
import inspect
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from llm_engine.spec.errors import RequestError
from router.frontend.access import Access
from router.frontend.body_budget import BODY_TIMEOUT_S, BodyBudget, BodyShare
from router.frontend.grpc.calls import abort, metadata

READS_AT_ONCE = 8
TICK_S = 0.1
TURN_TICKS = 10  # A turn is counted in ticks, so that a pause of the frontend is not held against the client.


class MessageReader(grpc.aio.ServerInterceptor):
    """An interceptor that makes every call a stream of bytes, so that gRPC reads nothing until it is asked.

    gRPC tells a message's size only once all of it is in memory. So few are read at once, while flow control holds the
    others back, and one that is slow is refused if another waits.
    """

    def __init__(self, bodies: BodyBudget, access: Access) -> None:
        self._bodies, self._access = bodies, access
        self._reading: set[asyncio.Event] = set()
        self._waiting: dict[asyncio.Event, None] = {}  # in order of arrival

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        if (handler := await continuation(handler_call_details)) is None:
            return None
        method = handler.unary_unary or handler.unary_stream or handler.stream_unary or handler.stream_stream
        malformed = f"the bytes are not a request of {handler_call_details.method}; check the client's stubs"

        async def receive(context: grpc.aio.ServicerContext, share: BodyShare) -> Any:
            try:
                if (data := await self._read(context)) is not grpc.aio.EOF:
                    share.check_size(len(data))
                    share.take(len(data))
                    return handler.request_deserializer(data)
                if not handler.request_streaming:
                    raise DecodeError
            except DecodeError:
                await abort(context, RequestError("invalid_request", malformed))
            except RequestError as error:
                await abort(context, error)
            return None

        async def receive_all(context: grpc.aio.ServicerContext, share: BodyShare) -> AsyncIterator[Any]:
            while (request := await receive(context, share)) is not None:
                yield request

        async def serve(_: object, context: grpc.aio.ServicerContext) -> Any:
            try:
                return await respond(context)
            except grpc.aio.AbortError as error:
                # gRPC keeps the error in a cycle, where its frames would hold the message until a full collection.
                error.__context__ = None
                raise error.with_traceback(None) from None

        async def respond(context: grpc.aio.ServicerContext) -> Any:
            with BodyShare(self._bodies, self._tenant(context)) as share:
                request = receive_all(context, share) if handler.request_streaming else await receive(context, share)
                answer = method(request, context)
                if not inspect.isasyncgen(answer):
                    return await answer
                async for response in answer:
                    await context.write(response)
                return None

        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(serve, response_serializer=handler.response_serializer)
        return grpc.stream_unary_rpc_method_handler(serve, response_serializer=handler.response_serializer)

    def _tenant(self, context: grpc.aio.ServicerContext) -> str:
        try:
            return self._access.check(metadata(context, "authorization")).tenant
        except RequestError:
            return ""  # The service refuses the call, if it needs a key.

    async def _read(self, context: grpc.aio.ServicerContext) -> Any:
        """Return the bytes of the call's next message, or EOF. Raise RequestError if they are too slow to come."""
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S), self._turn():
                reading, ticks = asyncio.ensure_future(context.read()), 0
                try:
                    while not reading.done():
                        if ticks >= TURN_TICKS and self._waiting:
                            raise RequestError("overloaded", "too many slow requests are being read; retry later")
                        await asyncio.wait([reading], timeout=TICK_S)
                        ticks += 1
                    return reading.result()
                finally:
                    reading.cancel()
        except TimeoutError:
            raise RequestError("client_too_slow", f"the message did not arrive within {BODY_TIMEOUT_S:.0f} s") from None

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        turn = asyncio.Event()
        self._waiting[turn] = None
        self._give_turns()
        try:
            await turn.wait()
            yield
        finally:
            self._waiting.pop(turn, None)
            self._reading.discard(turn)
            self._give_turns()

    def _give_turns(self) -> None:
        """Let the newest calls go first, so that a pile of idle ones delays another by one turn at most."""
        while self._waiting and len(self._reading) < READS_AT_ONCE:
            turn, _ = self._waiting.popitem()
            self._reading.add(turn)
            turn.set()
