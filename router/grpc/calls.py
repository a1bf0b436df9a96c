"""Every gRPC call goes through this module, which checks its key and gives it a status if it fails."""

import asyncio
import inspect
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import quote

import grpc
from clusterctl_api.v1 import trailers
from google.protobuf.message import DecodeError
from grpc import StatusCode

from llm_engine.spec.errors import ErrorCode, RequestError

log = logging.getLogger(__name__)

STATUS_CODES: dict[ErrorCode, StatusCode] = {
    "invalid_request": StatusCode.INVALID_ARGUMENT,
    "context_length_exceeded": StatusCode.INVALID_ARGUMENT,
    "grammar_failed": StatusCode.INVALID_ARGUMENT,
    "request_too_large": StatusCode.RESOURCE_EXHAUSTED,
    "model_not_found": StatusCode.NOT_FOUND,
    "invalid_api_key": StatusCode.UNAUTHENTICATED,
    "permission_denied": StatusCode.PERMISSION_DENIED,
    "overloaded": StatusCode.RESOURCE_EXHAUSTED,
    "queue_timeout": StatusCode.RESOURCE_EXHAUSTED,
    "shutting_down": StatusCode.UNAVAILABLE,
    "unavailable": StatusCode.UNAVAILABLE,
    "deadline_exceeded": StatusCode.DEADLINE_EXCEEDED,
    "client_too_slow": StatusCode.ABORTED,
    "cancelled": StatusCode.CANCELLED,
    "non_finite_logits": StatusCode.INTERNAL,
    "request_kills_workers": StatusCode.INTERNAL,
    "internal_error": StatusCode.INTERNAL,
}
RETRYABLE = ("overloaded", "queue_timeout", "shutting_down")
RETRY_AFTER_S = 1
# Clients drop trailers of over 8 KiB, status and all, and percent-encoding can triple a message.
MAX_MESSAGE_BYTES = 1500


def metadata(context: grpc.aio.ServicerContext, name: str) -> str | None:
    """Return the value of one entry of the call's metadata, or None."""
    return next((value for key, value in context.invocation_metadata() or () if key == name), None)


@asynccontextmanager
async def guarded(
    context: grpc.aio.ServicerContext, check_key: Callable[[str | None], object] | None = None
) -> AsyncIterator[None]:
    """Check the call's key, and turn whatever the block raises into a status with our trailers."""
    try:
        if check_key:
            check_key(metadata(context, "authorization"))
        yield
    except RequestError as error:
        await _abort(context, error)
    except grpc.aio.InternalError:
        # A write to a client that has gone fails just before gRPC would cancel the task. It is the same ending.
        raise asyncio.CancelledError from None
    except Exception:
        log.exception("a gRPC call failed")
        await _abort(context, RequestError("internal_error", "the router failed; see `clusterctl logs router`"))


class MalformedMessages(grpc.aio.ServerInterceptor):
    """This interceptor refuses bytes that are not the method's request message, as an `invalid_request`.

    gRPC itself would answer UNKNOWN and log a traceback. A deserializer cannot set a status, so here the handler is
    given the bytes, and parses them.
    """

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        if (handler := await continuation(handler_call_details)) is None:
            return None
        kind = "_".join(
            "stream" if each else "unary" for each in (handler.request_streaming, handler.response_streaming)
        )
        method = getattr(handler, kind)

        async def parse(data: bytes, context: grpc.aio.ServicerContext) -> Any:
            try:
                return handler.request_deserializer(data)
            except DecodeError:
                message = f"the bytes are not a request of {handler_call_details.method}; check the client's stubs"
                await _abort(context, RequestError("invalid_request", message))

        async def serve(data: Any, context: grpc.aio.ServicerContext) -> Any:
            if handler.request_streaming:
                answer = method((await parse(each, context) async for each in data), context)
            else:
                answer = method(await parse(data, context), context)
            if not inspect.isasyncgen(answer):
                return await answer
            async for response in answer:
                await context.write(response)
            return None

        return handler._replace(request_deserializer=None, **{kind: serve})


async def _abort(context: grpc.aio.ServicerContext, error: RequestError) -> None:
    trailing: list[tuple[str, str]] = [(trailers.ERROR_CODE, error.code)]
    if error.param:
        trailing.append((trailers.ERROR_PARAM, quote(error.param, safe="[]", errors="replace")[:200]))
    if error.code in RETRYABLE:
        trailing.append((trailers.RETRY_AFTER, str(RETRY_AFTER_S)))
    message = error.message.encode(errors="replace")[:MAX_MESSAGE_BYTES].decode(errors="ignore")
    await context.abort(STATUS_CODES[error.code], message, tuple(trailing))
