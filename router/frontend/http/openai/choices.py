"""What completions and chats share: both answer with a list of choices. An UNSET field is left out of an answer."""

import asyncio
import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from msgspec import UNSET, Struct, UnsetType

from llm_engine.spec.errors import RequestError
from llm_engine.spec.sampling import Token
from llm_engine.text.request import Prompt, Request, StructuredOutputs
from llm_engine.text.result import CompletionOutput, Finish
from llm_engine.text.tokenizer import Tokenizer
from router.frontend.http.body import CHOICE_PARAMETERS, GenerateBody, with_sampling_fields
from router.frontend.http.errors import describe
from router.frontend.http.exchange import encode
from router.frontend.http.streaming import Writer
from router.frontend.reply import ReplyStream
from router.route import Route

G = TypeVar("G", bound="ChoicesBody")
DONE = b"data: [DONE]\n\n"
LOWEST_LOGPROB = -9999.0  # JSON has no infinity, and OpenAI writes this


class StreamOptions(Struct):
    """Whether a stream reports token usage."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(Struct):
    """The JSON schema that the answer must fit."""

    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # the schema is always enforced


class ResponseFormat(Struct, forbid_unknown_fields=True):
    """The answer's format: plain text, any JSON object, or JSON that fits a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


if TYPE_CHECKING:
    LogprobsBody = GenerateBody
else:
    LogprobsBody = with_sampling_fields(GenerateBody, CHOICE_PARAMETERS)


class ChoicesBody(LogprobsBody, kw_only=True):
    """The request fields that completions and chats share."""

    add_special_tokens: bool | None = None
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    prediction: dict[str, Any] | str | None = None

    def _requests(self, prompts: list[Prompt], **overrides: Any) -> list[Request]:
        """Return a request for each prompt."""
        structured_outputs = self._structured_outputs(self._format(), "response_format")
        params = self._params(**overrides, structured_outputs=structured_outputs)
        shared = params, self.add_special_tokens, self.cache_salt, self.priority
        return [Request(prompt, *shared, prediction=self.prediction or "") for prompt in prompts]

    def _format(self) -> StructuredOutputs | None:
        response_format = self.response_format
        if response_format is None or response_format.type == "text":
            return None
        if (response_format.type == "json_schema") != (response_format.json_schema is not None):
            message = "response_format must hold json_schema if, and only if, that is its type"
            raise RequestError("invalid_request", message, "response_format.json_schema")
        if response_format.json_schema:
            return StructuredOutputs(json=response_format.json_schema.schema)
        return StructuredOutputs(json_object=True)


class PromptTokensDetails(Struct):
    """The number of prompt tokens that came from the prefix cache."""

    cached_tokens: int


class CompletionTokensDetails(Struct):
    """The reasoning tokens and, if the request has a prediction, the drafted tokens from every source."""

    reasoning_tokens: int
    accepted_prediction_tokens: int | UnsetType = UNSET
    rejected_prediction_tokens: int | UnsetType = UNSET


class Usage(Struct):
    """The token counts of a request. Each prompt counts once, whatever n is."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


class RankedLogprob(Struct):
    """The logprob of one token at one position of the prompt."""

    logprob: float
    rank: int | None  # null for a token that is not among the likeliest asked for
    decoded_token: str


PromptLogprobs = list[dict[int, RankedLogprob] | None]


class Choice(Struct, kw_only=True):
    """The fields of every kind of choice."""

    index: int
    finish_reason: Finish | Literal["function_call"] | None = None
    stop_reason: str | int | UnsetType | None = UNSET
    token_ids: list[int] | UnsetType = UNSET
    route: Route | UnsetType = UNSET


class Answer(Struct, kw_only=True):
    """The fields of every answer and of every event of a stream."""

    id: str
    created: int
    model: str
    system_fingerprint: str
    usage: Usage | UnsetType | None = UNSET


def finite(logprob: float | None) -> float:
    """Return a logprob that JSON can hold."""
    return LOWEST_LOGPROB if logprob is None else max(LOWEST_LOGPROB, logprob)


def _data_event(event: object) -> bytes:
    return b"data: %b\n\n" % encode(event)


class AnswerWriter(Writer, Generic[G]):
    """A writer of OpenAI's list of choices. A subclass gives the route's own records."""

    id_prefix: str

    def __init__(self, body: G, tokenizer: Tokenizer, reply: ReplyStream, model: str) -> None:
        self._body, self._reply, self._tokenizer = body, reply, tokenizer
        self._header: dict[str, Any] = {"id": self.id_prefix + reply.id, "created": int(time.time()), "model": model}
        self._header["system_fingerprint"] = reply.system_fingerprint
        self._options = body.stream_options or StreamOptions()
        self._params = reply.prompt(0).request.params
        self._begun: set[int] = set()  # the choices that have had an event

    @abstractmethod
    def _whole(self, choices: Sequence[CompletionOutput]) -> Answer: ...

    @abstractmethod
    def _event(self, delta: CompletionOutput | None, first: bool) -> Answer:
        """Return a delta's event, or with no delta one without choices. `first` marks a choice's first event."""

    async def answer(self) -> Answer:
        choices = await self._reply.choices()
        # Writing out the logprobs of a whole prompt or answer is too slow for the event loop.
        is_slow = self._params.prompt_logprobs is not None or self._params.logprobs is not None
        answer = await asyncio.to_thread(self._whole, choices) if is_slow else self._whole(choices)
        answer.usage = self._usage()
        return answer

    def events(self, delta: CompletionOutput) -> bytes:
        answer = self._event(delta, delta.index not in self._begun)
        self._begun.add(delta.index)
        if self._options.include_usage:
            answer.usage = self._usage() if self._options.continuous_usage_stats else None
        return _data_event(answer)

    def is_slow(self, delta: CompletionOutput) -> bool:
        return self._params.prompt_logprobs is not None and delta.index not in self._begun

    def closing(self) -> bytes:
        if not self._options.include_usage:
            return DONE
        answer = self._event(None, False)
        answer.usage = self._usage()
        return _data_event(answer) + DONE

    def failure(self, error: Exception) -> bytes:
        return _data_event(describe(error)[1]) + DONE

    def _usage(self) -> Usage:
        usage = self._reply.usage
        prompt, completion = usage.prompt_tokens, usage.completion_tokens
        details = CompletionTokensDetails(usage.reasoning_tokens)
        if self._body.prediction:
            drafted, accepted = self._reply.drafts
            details.accepted_prediction_tokens, details.rejected_prediction_tokens = accepted, drafted - accepted
        return Usage(prompt, completion, prompt + completion, PromptTokensDetails(usage.cached_tokens), details)

    def _fill_choice(self, choice: Choice, output: CompletionOutput) -> None:
        """Fill in the fields that every kind of choice has."""
        if self._body.return_token_ids:
            choice.token_ids = [token.id for token in output.tokens]
        if output.finish_reason:
            choice.finish_reason, choice.stop_reason = output.finish_reason, output.stop_reason
            choice.route = self._reply.route(choice.index)

    def _prompt_token_ids(self, index: int) -> list[int] | UnsetType:
        return self._reply.prompt(index).engine_request.prompt_token_ids if self._body.return_token_ids else UNSET

    def _prompt_logprobs(self, index: int) -> PromptLogprobs | UnsetType:
        """Return the prompt's logprobs in vLLM's shape, if the client asked for them."""
        if self._body.prompt_logprobs is None:
            return UNSET
        return [None, *map(self._ranked, self._reply.prompt_logprobs(index))]

    def _ranked(self, token: Token) -> dict[int, RankedLogprob]:
        token_text = self._tokenizer.token_text
        ranked = {token.id: RankedLogprob(finite(token.logprob), None, token_text(token.id))}
        for rank, (token_id, logprob) in enumerate(token.top[: self._body.prompt_logprobs], 1):
            ranked[token_id] = RankedLogprob(finite(logprob), rank, token_text(token_id))
        return ranked
