"""A reply streams the answer to one request as text: the deltas of all its choices, in the order that they come."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Self

from llm_engine.spec.errors import RequestError
from llm_engine.spec.sampling import Token
from llm_engine.text.detokenizer import ProcessedRequest
from llm_engine.text.processor import TextProcessor
from llm_engine.text.result import CompletionOutput, FinishedJson, Usage
from router.frontend.generation import AnswerSoFar, Generation
from router.route import Route

MERGED_DELTAS = 64  # beyond these, tokens wait in their generation, where the frontend sees a slow reader


class ReplyStream:
    """The deltas of an answer. Iterating raises RequestError if any prompt fails.

    Use it in a `with` block, since leaving cancels what is unfinished. A choice's index is prompt * n + sample.
    """

    def __init__(
        self,
        request_id: str,
        system_fingerprint: str,
        text: TextProcessor,
        prompts: Sequence[ProcessedRequest],
        generations: Sequence[Generation],
        validate: Callable[[ProcessedRequest, FinishedJson], Awaitable[None]],
    ) -> None:
        self.id, self.prompts, self.n = request_id, prompts, prompts[0].engine_request.n
        self.system_fingerprint = system_fingerprint
        self._generations, self._validate = generations, validate
        self._detokenizers = [text.detokenizer(self.prompt(index), index) for index in range(len(prompts) * self.n)]
        self._unfinished = len(self._detokenizers)
        self._completion_tokens = self._reasoning_tokens = 0
        self._merged: asyncio.Queue[CompletionOutput | Exception] = asyncio.Queue(MERGED_DELTAS)
        self._mergers = [asyncio.create_task(self._merge(p)) for p in range(len(prompts))] if len(prompts) > 1 else []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> CompletionOutput:
        if not self._unfinished:
            raise StopAsyncIteration
        delta = await (self._merged.get() if self._mergers else self._read(0))
        if isinstance(delta, Exception):
            raise delta
        self._completion_tokens += len(delta.tokens)
        self._reasoning_tokens += delta.reasoning_tokens
        self._unfinished -= delta.finish_reason is not None
        if not self._unfinished:
            self.close()  # The request is logged and counted before its client learns that it has ended.
        return delta

    def replay(self, so_far: AnswerSoFar) -> None:
        """Bring the detokenizers to where the client's stream broke off. Call this before the first delta is read."""
        for detokenizer, token_ids in zip(self._detokenizers, so_far.token_ids, strict=True):
            for token_id in token_ids:
                delta = detokenizer.decode(Token(token_id), None)
                self._completion_tokens += 1
                self._reasoning_tokens += delta.reasoning_tokens
        self._unfinished -= len(so_far.finished)

    async def choices(self) -> list[CompletionOutput]:
        """Read the whole reply, and return each choice's output."""
        choices = [CompletionOutput(index) for index in range(len(self._detokenizers))]
        async for delta in self:
            choices[delta.index].add(delta)
        return choices

    def close(self) -> None:
        for merger in self._mergers:
            merger.cancel()
        for generation in self._generations:
            generation.close()

    def prompt(self, index: int) -> ProcessedRequest:
        """Return the request that the choice `index` answers."""
        return self.prompts[index // self.n]

    def route(self, index: int) -> Route:
        """Return where a choice ran. That is final once the choice has finished."""
        return self._generations[index // self.n].routes[index % self.n]

    def prompt_logprobs(self, index: int) -> list[Token]:
        """Return the logprobs of a choice's prompt from its second token on, once the choice has had a delta."""
        return self._generations[index // self.n].prompt_logprobs

    @property
    def complete(self) -> bool:
        """Tell whether the last delta has been read."""
        return not self._unfinished

    @property
    def admitted(self) -> bool:
        """Tell whether every prompt has left the queue for a worker."""
        return all(generation.routes[0].prefill_worker for generation in self._generations)

    @property
    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=sum(len(prompt.engine_request.prompt_token_ids) for prompt in self.prompts),
            completion_tokens=self._completion_tokens,
            cached_tokens=sum(each.routes[0].cached_tokens or each.prefill_cached_tokens for each in self._generations),
            reasoning_tokens=self._reasoning_tokens,
        )

    @property
    def drafts(self) -> tuple[int, int]:
        """Return how many tokens have been drafted for all the choices, and how many of those were accepted."""
        routes = [route for generation in self._generations for route in generation.routes]
        return sum(route.drafted_tokens for route in routes), sum(route.accepted_tokens for route in routes)

    async def _read(self, prompt: int) -> CompletionOutput:
        """Detokenize a prompt's next token. Stop its sample at a stop string, and check any JSON that it finishes."""
        generation = self._generations[prompt]
        sample, token, finish_reason = await anext(generation)
        delta = self._detokenizers[prompt * self.n + sample].decode(token, finish_reason)
        if delta.finish_reason and not finish_reason:
            await generation.stop(sample)
        for finished in delta.unchecked:
            try:
                await self._validate(self.prompts[prompt], finished)
            except RequestError as error:
                generation.fail(error)
                generation.close()
                raise
        return delta

    async def _merge(self, prompt: int) -> None:
        """Forward one prompt's deltas, or its error, to the queue that all the prompts share."""
        try:
            while True:
                await self._merged.put(await self._read(prompt))
        except StopAsyncIteration:
            pass
        except Exception as error:  # the reader raises it
            await self._merged.put(error)
