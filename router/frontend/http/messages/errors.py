"""Errors as Anthropic's clients expect them."""

import re
from typing import Literal

from msgspec import Struct

from router.frontend.http.errors import TYPES, ErrorDetail, ErrorFormat, describe

ANTHROPIC_TYPES = TYPES | {404: "not_found_error", 503: "overloaded_error", 504: "timeout_error"}


class MessagesError(Struct):
    """The body of an error of the Messages API, which is also the last event of a stream that fails."""

    error: ErrorDetail
    type: Literal["error"] = "error"


class AnthropicErrorFormat(ErrorFormat):
    """Anthropic's errors have other types than OpenAI's. They keep our `code` and `param`."""

    body = MessagesError
    context_length_phrase = "prompt is too long"
    redundant_part = re.compile("^prompt has ")

    def describe(self, error: Exception) -> tuple[int, MessagesError]:
        status, body = describe(error)
        body.error.type = ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
        return status, MessagesError(body.error)


ANTHROPIC_ERRORS = AnthropicErrorFormat()
