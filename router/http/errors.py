"""This module writes errors as OpenAI's clients expect them."""

import logging

from llm_engine.spec.errors import ErrorCode, RequestError
from router.http.responses import ErrorBody, ErrorDetail

log = logging.getLogger(__name__)

STATUSES: dict[ErrorCode, int] = {
    "invalid_request": 400,
    "context_length_exceeded": 400,
    "grammar_failed": 400,
    "invalid_api_key": 401,
    "permission_denied": 403,
    "model_not_found": 404,
    "client_too_slow": 408,
    "request_too_large": 413,
    "overloaded": 429,
    "queue_timeout": 429,
    "cancelled": 499,
    "shutting_down": 503,
    "deadline_exceeded": 504,
}
TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}


def describe(error: Exception) -> tuple[int, ErrorBody]:
    """Return the status and the body for any exception. One that is not a RequestError is a bug, and is logged."""
    if not isinstance(error, RequestError):
        log.error("a request failed in the HTTP front", exc_info=error)
        error = RequestError("internal_error", "the router failed on this request; see `clusterctl logs`")
    status = STATUSES.get(error.code, 500)
    kind = TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    # A message may quote the client, lone surrogates and all.
    message = error.message.encode(errors="replace").decode()
    return status, ErrorBody(ErrorDetail(message, kind, error.param, error.code))
