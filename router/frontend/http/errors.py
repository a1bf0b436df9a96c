"""The HTTP status and the body of each error. Routes use OpenAI's format unless their API has its own."""

import logging
import re

from msgspec import Struct

from llm_engine.spec.errors import ErrorCode, RequestError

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
    "rate_limited": 429,
    "queue_timeout": 429,
    "cancelled": 499,
    "shutting_down": 503,
    "unavailable": 503,
    "deadline_exceeded": 504,
}
TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ErrorDetail(Struct):
    """An error. `code` is stable, and `param` names the field at fault."""

    message: str
    type: str
    param: str | None
    code: ErrorCode


class ErrorBody(Struct):
    """The body of an error response."""

    error: ErrorDetail


class NotFoundError(RequestError):
    """The URL names no route, or no stored response."""

    def __init__(self, message: str) -> None:
        super().__init__("invalid_request", message)


def describe(error: Exception) -> tuple[int, ErrorBody]:
    """Return the status and the body for any exception. One that is not a RequestError is a bug, and is logged."""
    if not isinstance(error, RequestError):
        log.error("a request failed in the HTTP frontend", exc_info=error)
        error = RequestError("internal_error", "the router failed on this request; see `clusterctl logs`")
    status = 404 if isinstance(error, NotFoundError) else STATUSES.get(error.code, 500)
    kind = TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    # A message may quote the client, lone surrogates and all.
    message = error.message.encode(errors="replace").decode()
    return status, ErrorBody(ErrorDetail(message, kind, error.param, error.code))


def error_headers(error: Exception, status: int) -> dict[str, str]:
    if isinstance(error, RequestError) and status in (429, 503):
        return {"retry-after": error.retry_after_header}
    return {"www-authenticate": "Bearer"} if status == 401 else {}


class ErrorFormat:
    """OpenAI's way of writing errors. Another API subclasses it."""

    body: type = ErrorBody
    # Clients such as LiteLLM and LangChain search for these words, and then trim the prompt and try again.
    context_length_phrase = (
        "This model's maximum context length is {limit} tokens, and the request exceeds the context window"
    )
    # Our own message loses this part, which would repeat those words.
    redundant_part = re.compile(r" but the limit is \d+( tokens|, the answer included)")

    def describe(self, error: Exception) -> tuple[int, object]:
        return describe(error)

    def reword_context_length(self, error: RequestError, limit: int) -> RequestError:
        """Reword a context length error as this API's own servers word it."""
        # LiteLLM would take the 429 in "9,429 tokens" for a rate limit.
        cause = self.redundant_part.sub("", re.sub(r"(?<=\d),(?=\d)", "", error.message))
        return RequestError(error.code, f"{self.context_length_phrase.format(limit=limit)}: {cause}", error.param)


OPENAI_ERRORS = ErrorFormat()
