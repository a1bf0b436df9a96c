"""The errors that users see. Each says what happened and what to do."""

from math import ceil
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
REFUSALS: tuple[ErrorCode, ...] = ("overloaded", "rate_limited", "queue_timeout")
"""A request with one of these errors found no room, and may be sent again."""
OVER_OWN_LIMIT: tuple[ErrorCode, ...] = ("rate_limited", "request_too_large")
"""These say nothing of how well the cluster serves."""
MAX_RETRY_AFTER_S = 60
"""Older SDKs of OpenAI and Anthropic ignore a longer `Retry-After`, and OpenAI's newer ones give up above 120 s."""


class RequestError(Exception):
    """An error that refuses or ends one request. Each frontend maps `code` to a status of its own protocol."""

    def __init__(
        self, code: ErrorCode, message: str, param: str | None = None, retry_after_s: float | None = None
    ) -> None:
        """`retry_after_s` is how long the client should wait before it tries again, where that is known."""
        super().__init__(message)
        self.code, self.message, self.param, self.retry_after_s = code, message, param, retry_after_s

    @property
    def retry_after_header(self) -> str:
        """The wait in whole seconds, as `Retry-After` and gRPC's trailer give it."""
        return str(max(1, ceil(min(self.retry_after_s or 0, MAX_RETRY_AFTER_S))))


class StartError(Exception):
    """Something cannot start as configured. The message is one line: the cause and the remedy."""


class WeightsError(Exception):
    """New weights do not fit the model that is loaded. The message is one line: the cause and the remedy."""
