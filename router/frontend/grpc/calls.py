"""What every gRPC call shares: the check of its key, and the status that it gets if it fails."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from urllib.parse import quote

import grpc
from clusterctl_api.v1 import trailers
from grpc import StatusCode

from llm_engine.spec.errors import REFUSALS, ErrorCode, RequestError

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
    "rate_limited": StatusCode.RESOURCE_EXHAUSTED,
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
RETRYABLE = (*REFUSALS, "shutting_down", "unavailable")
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
        await abort(context, error)
    except grpc.aio.InternalError:
        # A write to a client that has gone fails just before gRPC would cancel the task. It is the same ending.
        raise asyncio.CancelledError from None
    except Exception:
        log.exception("a gRPC call failed")
        await abort(context, RequestError("internal_error", "the router failed; see `clusterctl logs router`"))


async def abort(context: grpc.aio.ServicerContext, error: RequestError) -> None:
    trailing: list[tuple[str, str]] = [(trailers.ERROR_CODE, error.code)]
    if error.param:
        trailing.append((trailers.ERROR_PARAM, quote(error.param, safe="[]", errors="replace")[:200]))
    if error.code in RETRYABLE:
        trailing.append((trailers.RETRY_AFTER, error.retry_after_header))
    message = error.message.encode(errors="replace")[:MAX_MESSAGE_BYTES].decode(errors="ignore")
    await context.abort(STATUS_CODES[error.code], message, tuple(trailing))
