"""This module defines the bodies that clients receive. A field that is UNSET is left out."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from llm_engine.spec.errors import ErrorCode
from llm_engine.text.result import Finish
from router.route import Route


class PromptTokensDetails(Struct):
    """This counts the prompt tokens that came from the prefix cache."""

    cached_tokens: int


class CompletionTokensDetails(Struct):
    """This counts the reasoning and, if the request has a prediction, the drafted tokens from every source."""

    reasoning_tokens: int
    accepted_prediction_tokens: int | UnsetType = UNSET
    rejected_prediction_tokens: int | UnsetType = UNSET


class Usage(Struct):
    """This counts the tokens of the request. Each prompt counts once, whatever n is."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


class RankedLogprob(Struct):
    """This scores one token at one position of the prompt."""

    logprob: float
    rank: int | None  # null for a token that is not among the likeliest asked for
    decoded_token: str


PromptLogprobs = list[dict[int, RankedLogprob] | None]


class Choice(Struct, kw_only=True):
    """Every kind of choice has these fields."""

    index: int
    finish_reason: Finish | Literal["function_call"] | None = None
    stop_reason: str | int | UnsetType | None = UNSET
    token_ids: list[int] | UnsetType = UNSET
    route: Route | UnsetType = UNSET


class Answer(Struct, kw_only=True):
    """Every answer and every event has these fields."""

    id: str
    created: int
    model: str
    usage: Usage | UnsetType | None = UNSET


class CompletionLogprobs(Struct):
    """Each of these lists has one entry for each token of the choice."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Choice, kw_only=True):
    """This is one sample of one prompt or, in a stream, what one token adds to it."""

    text: str
    logprobs: CompletionLogprobs | None = None
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET


class Completion(Answer, kw_only=True):
    """This is a whole completion, or one event of its stream."""

    object: Literal["text_completion"] = "text_completion"
    choices: list[CompletionChoice]


class TopLogprob(Struct):
    """This scores one of the likeliest tokens at a position."""

    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    """This scores a token of the answer, and lists its alternatives."""

    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    """This holds the logprobs of a chat choice's tokens."""

    content: list[TokenLogprob]
    refusal: None = None


class FunctionCall(Struct):
    """This names the function that the model calls, with its arguments as JSON text."""

    name: str | UnsetType
    arguments: str


class ToolCall(Struct):
    """This is a tool call. In a stream, only its first delta has the id, the type and the name."""

    function: FunctionCall
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET
    index: int | UnsetType = UNSET


class AssistantMessage(Struct):
    """This is the model's message or, in a stream, what one token adds to it."""

    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType | None = UNSET
    reasoning: str | UnsetType | None = UNSET
    refusal: UnsetType | None = UNSET
    tool_calls: list[ToolCall] | UnsetType = UNSET
    function_call: FunctionCall | UnsetType = UNSET  # in place of `tool_calls`, if the request had `functions`


class ChatChoice(Choice, kw_only=True):
    """This is one whole answer to the conversation."""

    message: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatChunkChoice(Choice, kw_only=True):
    """This is what one token adds to one answer."""

    delta: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatAnswer(Answer, kw_only=True):
    """A chat describes its prompt once, beside the choices."""

    prompt_logprobs: PromptLogprobs | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET


class ChatCompletion(ChatAnswer, kw_only=True):
    """This is a whole chat completion."""

    object: Literal["chat.completion"] = "chat.completion"
    choices: list[ChatChoice]


class ChatCompletionChunk(ChatAnswer, kw_only=True):
    """This is one event of a streamed chat completion."""

    object: Literal["chat.completion.chunk"] = "chat.completion.chunk"
    choices: list[ChatChunkChoice]


class Model(Struct):
    """This describes the model under one of its served names, or a LoRA adapter, whose `parent` is the model."""

    id: str
    created: int
    max_model_len: int
    object: Literal["model"] = "model"
    owned_by: str = "clusterctl"
    parent: str | None = None


class ModelList(Struct):
    """This lists the served names of the model, and then its adapters."""

    data: list[Model]
    object: Literal["list"] = "list"


class Tokenized(Struct):
    """This holds the token ids of a prompt."""

    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(Struct):
    """This holds the text of token ids."""

    prompt: str


class Liveness(Struct):
    """This says that the router runs."""

    status: Literal["live"] = "live"


class Readiness(Struct):
    """This says whether requests can be served, and lists what is degraded."""

    status: Literal["ready", "degraded", "not_ready"]
    degraded: list[str]


class ErrorDetail(Struct):
    """This describes an error. `code` is stable, and `param` names the field at fault."""

    message: str
    type: str
    param: str | None
    code: ErrorCode


class ErrorBody(Struct):
    """Every error has this body."""

    error: ErrorDetail
