"""The errors that users see. Each says what happened and what to do."""

from typing import Literal

ErrorCode = Literal[
    "invalid_request",
    "context_length_exceeded",
    "request_too_large",
    "model_not_found",
    "invalid_api_key",
    "permission_denied",
    "overloaded",
    "rate_limited",  # by a limit of the tenant's own
    "queue_timeout",
    "shutting_down",
    "deadline_exceeded",
    "client_too_slow",
    "cancelled",
    "non_finite_logits",
    "grammar_failed",
    "request_kills_workers",
    "internal_error",
    "unavailable",  # raised by clients, when the cluster cannot be reached
]


class RequestError(Exception):
    """An error that refuses or ends one request. Each frontend maps `code` to a status of its own protocol."""

    def __init__(
        self, code: ErrorCode, message: str, param: str | None = None, retry_after_s: float | None = None
    ) -> None:
        """`retry_after_s` is how long the client should wait before it tries again, where that is known."""
        super().__init__(message)
        self.code, self.message, self.param, self.retry_after_s = code, message, param, retry_after_s


class StartError(Exception):
    """Something cannot start as configured. The message is one line: the cause and the remedy."""
