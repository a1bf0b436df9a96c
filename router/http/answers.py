"""This module holds what completions and chats share when a reply is written out, whole or as events."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from msgspec import UNSET, UnsetType

from llm_engine.frontend.result import CompletionOutput
from llm_engine.frontend.tokenizer import Tokenizer
from llm_engine.spec.sampling import Token
from router.http import responses
from router.http.requests import GenerateBody, StreamOptions
from router.requests.reply import Reply

G = TypeVar("G", bound=GenerateBody)
LOWEST_LOGPROB = -9999.0  # JSON has no infinity, and OpenAI writes this


def finite(logprob: float | None) -> float:
    """Return a logprob that JSON can hold."""
    return LOWEST_LOGPROB if logprob is None else max(LOWEST_LOGPROB, logprob)


class AnswerWriter(ABC, Generic[G]):
    """A writer turns one reply into the bodies of one OpenAI route. A subclass gives the route's own shapes."""

    id_prefix: str

    def __init__(self, body: G, reply: Reply, tokenizer: Tokenizer, model: str) -> None:
        self._body, self._reply, self._tokenizer = body, reply, tokenizer
        self._id, self._created, self._model = self.id_prefix + reply.id, int(time.time()), model
        self._options = body.stream_options or StreamOptions()
        self._begun: set[int] = set()

    @abstractmethod
    def _whole(self, choices: Sequence[CompletionOutput]) -> responses.Answer: ...

    @abstractmethod
    def _event(self, delta: CompletionOutput | None, first: bool) -> responses.Answer:
        """Return a delta's event, or with no delta one without choices. `first` marks a choice's first event."""

    def whole(self, choices: Sequence[CompletionOutput]) -> responses.Answer:
        """Return the body of an answer that is not streamed."""
        answer = self._whole(choices)
        answer.usage = self._usage()
        return answer

    def event(self, delta: CompletionOutput) -> responses.Answer:
        """Return the server-sent event for one delta."""
        answer = self._event(delta, delta.index not in self._begun)
        self._begun.add(delta.index)
        if self._options.include_usage:
            answer.usage = self._usage() if self._options.continuous_usage_stats else None
        return answer

    def has_begun(self, index: int) -> bool:
        return index in self._begun

    def usage_event(self) -> responses.Answer | None:
        """Return the stream's last event, if the client asked for usage."""
        if not self._options.include_usage:
            return None
        answer = self._event(None, False)
        answer.usage = self._usage()
        return answer

    def _usage(self) -> responses.Usage:
        usage = self._reply.usage
        prompt, completion, cached = usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens
        return responses.Usage(prompt, completion, prompt + completion, responses.PromptTokensDetails(cached))

    def _complete(self, written: responses.Choice, part: CompletionOutput) -> None:
        """Fill in the fields that every kind of choice has."""
        if self._body.return_token_ids:
            written.token_ids = [token.id for token in part.tokens]
        if part.finish_reason:
            written.finish_reason, written.stop_reason = part.finish_reason, part.stop_reason
            written.route = self._reply.route(written.index)

    def _prompt_token_ids(self, index: int) -> list[int] | UnsetType:
        return self._reply.prompt(index).engine_request.prompt_token_ids if self._body.return_token_ids else UNSET

    def _prompt_logprobs(self, index: int) -> responses.PromptLogprobs | UnsetType:
        """Return the prompt's logprobs in vLLM's shape, if the client asked for them."""
        if self._body.prompt_logprobs is None:
            return UNSET
        return [None, *map(self._ranked, self._reply.prompt_logprobs(index))]

    def _ranked(self, token: Token) -> dict[int, responses.RankedLogprob]:
        name = self._tokenizer.token_text
        ranked = {token.id: responses.RankedLogprob(finite(token.logprob), None, name(token.id))}
        for rank, (token_id, logprob) in enumerate(token.top[: self._body.prompt_logprobs], 1):
            ranked[token_id] = responses.RankedLogprob(finite(logprob), rank, name(token_id))
        return ranked
