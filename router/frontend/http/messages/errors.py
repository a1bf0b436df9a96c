"""This module writes errors as Anthropic's clients expect them."""

import re
from typing import Literal

from msgspec import Struct

from router.frontend.http.errors import TYPES, ErrorFormat, describe
from router.frontend.http.openai.shapes import ErrorDetail

ANTHROPIC_TYPES = TYPES | {404: "not_found_error", 503: "overloaded_error", 504: "timeout_error"}


class MessagesError(Struct):
    """Every error of the Messages API has this body, which is also a stream's last event if it fails."""

    error: ErrorDetail
    type: Literal["error"] = "error"


class AnthropicErrorFormat(ErrorFormat):
    """Anthropic's errors have other types than OpenAI's. They keep our `code` and `param`."""

    body = MessagesError
    overflow_words = "prompt is too long"
    said_already = re.compile("^prompt has ")

    def describe(self, error: Exception) -> tuple[int, MessagesError]:
        status, body = describe(error)
        body.error.type = ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
        return status, MessagesError(body.error)


ANTHROPIC_ERRORS = AnthropicErrorFormat()
