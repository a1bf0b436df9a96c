"""The bodies that clients get. A field that is UNSET is left out."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from llm_engine.frontend.result import Finish
from llm_engine.spec.errors import ErrorCode
from router.requests.generation import Route


class PromptTokensDetails(Struct):
    cached_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class RankedLogprob(Struct):
    logprob: float
    rank: int | None  # null for a token that is not among the likeliest asked for
    decoded_token: str


PromptLogprobs = list[dict[int, RankedLogprob] | None]


class Choice(Struct, kw_only=True):
    index: int
    finish_reason: Finish | None = None
    stop_reason: str | int | UnsetType | None = UNSET
    token_ids: list[int] | UnsetType = UNSET
    route: Route | UnsetType = UNSET


class Answer(Struct, kw_only=True):
    id: str
    created: int
    model: str
    usage: Usage | UnsetType | None = UNSET


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Choice, kw_only=True):
    text: str
    logprobs: CompletionLogprobs | None = None
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET


class Completion(Answer, kw_only=True):
    object: Literal["text_completion"] = "text_completion"
    choices: list[CompletionChoice]


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    content: list[TokenLogprob]
    refusal: None = None


class FunctionCall(Struct):
    name: str | UnsetType
    arguments: str


class ToolCall(Struct):
    """In a stream, only the first delta of a call has its id, type and name."""

    function: FunctionCall
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET
    index: int | UnsetType = UNSET


class AssistantMessage(Struct):
    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType | None = UNSET
    reasoning: str | UnsetType | None = UNSET
    refusal: UnsetType | None = UNSET
    tool_calls: list[ToolCall] | UnsetType = UNSET


class ChatChoice(Choice, kw_only=True):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatChunkChoice(Choice, kw_only=True):
    delta: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatAnswer(Answer, kw_only=True):
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET


class ChatCompletion(ChatAnswer, kw_only=True):
    object: Literal["chat.completion"] = "chat.completion"
    choices: list[ChatChoice]


class ChatCompletionChunk(ChatAnswer, kw_only=True):
    object: Literal["chat.completion.chunk"] = "chat.completion.chunk"
    choices: list[ChatChunkChoice]


class Model(Struct):
    id: str
    created: int
    max_model_len: int
    object: Literal["model"] = "model"
    owned_by: str = "clusterctl"


class ModelList(Struct):
    data: list[Model]
    object: Literal["list"] = "list"


class Tokenized(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(Struct):
    prompt: str


class Liveness(Struct):
    status: Literal["live"] = "live"


class Readiness(Struct):
    status: Literal["ready", "degraded", "not_ready"]
    degraded: list[str]


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: ErrorCode


class ErrorBody(Struct):
    error: ErrorDetail
