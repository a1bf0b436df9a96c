"""This module holds what completions and chats share when a reply is written out, whole or as events."""

import asyncio
import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from msgspec import UNSET, UnsetType

from llm_engine.spec.sampling import Token
from llm_engine.text.result import CompletionOutput
from llm_engine.text.tokenizer import Tokenizer
from router.frontend.http.errors import describe
from router.frontend.http.openai import shapes as responses
from router.frontend.http.openai.requests import ChoicesBody, StreamOptions
from router.frontend.http.streaming import Writer, encode
from router.frontend.reply import ReplyStream

G = TypeVar("G", bound=ChoicesBody)
DONE = b"data: [DONE]\n\n"
LOWEST_LOGPROB = -9999.0  # JSON has no infinity, and OpenAI writes this


def finite(logprob: float | None) -> float:
    """Return a logprob that JSON can hold."""
    return LOWEST_LOGPROB if logprob is None else max(LOWEST_LOGPROB, logprob)


def _framed(event: object) -> bytes:
    return b"data: %b\n\n" % encode(event)


class AnswerWriter(Writer, Generic[G]):
    """This writer turns a reply into OpenAI's list of choices. A subclass gives the route's own shapes."""

    id_prefix: str

    def __init__(self, body: G, tokenizer: Tokenizer, reply: ReplyStream, model: str) -> None:
        self._body, self._reply, self._tokenizer = body, reply, tokenizer
        self._id, self._created, self._model = self.id_prefix + reply.id, int(time.time()), model
        self._options = body.stream_options or StreamOptions()
        self._begun: set[int] = set()
        # Writing out the scores of a whole prompt or answer is too slow for the event loop.
        params = reply.prompt(0).request.params
        self._scores_prompt, self._scores_answer = params.prompt_logprobs is not None, params.logprobs is not None

    @abstractmethod
    def _whole(self, choices: Sequence[CompletionOutput]) -> responses.Answer: ...

    @abstractmethod
    def _event(self, delta: CompletionOutput | None, first: bool) -> responses.Answer:
        """Return a delta's event, or with no delta one without choices. `first` marks a choice's first event."""

    async def answer(self) -> responses.Answer:
        choices = await self._reply.choices()
        slow = self._scores_prompt or self._scores_answer
        answer = await asyncio.to_thread(self._whole, choices) if slow else self._whole(choices)
        answer.usage = self._usage()
        return answer

    def events(self, delta: CompletionOutput) -> bytes:
        answer = self._event(delta, delta.index not in self._begun)
        self._begun.add(delta.index)
        if self._options.include_usage:
            answer.usage = self._usage() if self._options.continuous_usage_stats else None
        return _framed(answer)

    def is_slow(self, delta: CompletionOutput) -> bool:
        return self._scores_prompt and delta.index not in self._begun

    def closing(self) -> bytes:
        if not self._options.include_usage:
            return DONE
        answer = self._event(None, False)
        answer.usage = self._usage()
        return _framed(answer) + DONE

    def failure(self, error: Exception) -> bytes:
        return _framed(describe(error)[1]) + DONE

    def _usage(self) -> responses.Usage:
        usage = self._reply.usage
        prompt, completion, cached = usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens
        details = responses.CompletionTokensDetails(usage.reasoning_tokens)
        if self._body.prediction:
            drafted, accepted = self._reply.drafts
            details.accepted_prediction_tokens, details.rejected_prediction_tokens = accepted, drafted - accepted
        return responses.Usage(prompt, completion, prompt + completion, responses.PromptTokensDetails(cached), details)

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
