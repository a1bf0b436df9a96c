"""The bodies and the events that clients of the Responses API receive."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from router.frontend.http.errors import ErrorDetail
from router.frontend.http.responses.items import Item, ItemPart
from router.frontend.http.responses.request import ReasoningOptions, ResponseToolChoice, TextOptions
from router.frontend.http.responses.tools import ResponseTool
from router.route import Route

Status = Literal["in_progress", "completed", "incomplete", "failed"]


class InputTokensDetails(Struct):
    """The number of input tokens that came from the prefix cache."""

    cached_tokens: int
    cache_write_tokens: int = 0


class OutputTokensDetails(Struct):
    """The number of output tokens up to the end of the reasoning."""

    reasoning_tokens: int


class ResponseUsage(Struct):
    """The token counts of a response."""

    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class IncompleteDetails(Struct):
    """Why a response was cut short."""

    reason: Literal["max_output_tokens"] = "max_output_tokens"


class ResponseError(Struct):
    """Why a response failed, in the few codes that OpenAI's clients know."""

    code: Literal["server_error", "rate_limit_exceeded", "invalid_prompt"]
    message: str


class Response(Struct, kw_only=True):
    """The model's response, with the settings of its request."""

    id: str
    object: Literal["response"] = "response"
    created_at: int
    model: str
    status: Status = "in_progress"
    output: list[Item] = []
    usage: ResponseUsage | None = None
    error: ResponseError | None = None
    incomplete_details: IncompleteDetails | None = None
    route: Route | UnsetType = UNSET
    system_fingerprint: str | UnsetType = UNSET
    instructions: str | None
    previous_response_id: str | None
    store: bool
    max_output_tokens: int | None
    temperature: float
    top_p: float
    tools: Sequence[ResponseTool]
    tool_choice: str | ResponseToolChoice
    parallel_tool_calls: bool
    text: TextOptions
    reasoning: ReasoningOptions
    truncation: Literal["disabled"] = "disabled"
    metadata: dict[str, Any]


class ResponseEvent(Struct, omit_defaults=True):
    """One event of a streamed response. Its type says which fields it has."""

    type: str
    sequence_number: int
    response: Response | None = None
    output_index: int | None = None
    item: Item | None = None
    item_id: str | None = None
    content_index: int | None = None
    part: ItemPart | None = None
    delta: str | None = None
    text: str | None = None
    logprobs: list[Any] | None = None
    name: str | None = None
    arguments: str | None = None
    input: str | None = None
    code: str | None = None
    message: str | None = None
    error: ErrorDetail | None = None


class DeletedResponse(Struct):
    """The confirmation that a stored response has been deleted."""

    id: str
    object: Literal["response"] = "response"
    deleted: Literal[True] = True
