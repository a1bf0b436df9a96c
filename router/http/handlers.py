"""The handlers do the work of each HTTP route."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from router.http import responses
from router.http.answers import AnswerWriter
from router.http.chat import ChatWriter
from router.http.completions import CompletionWriter
from router.http.exchange import Exchange
from router.http.openapi import openapi_document
from router.http.requests import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from router.requests.dispatcher import Dispatcher
from router.requests.inference import Inference, logging_refusal
from router.stats.metrics import CONTENT_TYPE, Metrics


class Handlers:
    """This class has one method for each route. It is called once the key has been checked and the body parsed."""

    def __init__(self, inference: Inference, dispatcher: Dispatcher) -> None:
        self.serving = True
        self._inference, self._dispatcher = inference, dispatcher
        self._tokenizer = inference.text.tokenizer
        self._started_at = int(time.time())

    async def chat(self, exchange: Exchange, body: ChatRequest) -> None:
        await self._generate(exchange, body, ChatWriter)

    async def complete(self, exchange: Exchange, body: CompletionRequest) -> None:
        await self._generate(exchange, body, CompletionWriter)

    async def models(self, exchange: Exchange) -> None:
        await exchange.respond(responses.ModelList([self._model(name) for name in self._inference.model_names]))

    async def model(self, exchange: Exchange) -> None:
        name = exchange.request.path_params["model"]
        self._inference.check_model(name)
        await (exchange.respond(self._model(name)) if name else self.models(exchange))

    async def tokenize(self, exchange: Exchange, body: TokenizeRequest) -> None:
        ids = await self._inference.tokenize(body.subject(), body.add_special_tokens)
        names = await asyncio.to_thread(list, map(self._tokenizer.token_text, ids)) if body.return_token_strs else None
        await exchange.respond(responses.Tokenized(len(ids), self._inference.config.max_model_len, ids, names))

    async def detokenize(self, exchange: Exchange, body: DetokenizeRequest) -> None:
        await exchange.respond(responses.Detokenized(await self._inference.detokenize(body.tokens)))

    async def metrics(self, exchange: Exchange) -> None:
        await exchange.respond_text(Metrics(self._dispatcher, self._inference.model_names[0]).text(), CONTENT_TYPE)

    async def live(self, exchange: Exchange) -> None:
        await exchange.respond(responses.Liveness())

    async def ready(self, exchange: Exchange) -> None:
        degraded = self._dispatcher.degraded
        if self.serving and self._dispatcher.ready:
            await exchange.respond(responses.Readiness("degraded" if degraded else "ready", degraded))
        else:
            await exchange.respond(responses.Readiness("not_ready", degraded), 503)

    async def openapi(self, exchange: Exchange) -> None:
        await exchange.respond(openapi_document())

    def _model(self, name: str) -> responses.Model:
        return responses.Model(name, self._started_at, self._inference.config.max_model_len)

    async def _generate(
        self, exchange: Exchange, body: ChatRequest | CompletionRequest, writer_type: Callable[..., AnswerWriter[Any]]
    ) -> None:
        """Submit a body's requests, and write the reply whole or as a stream."""
        with logging_refusal(exchange.label):
            requests = body.requests()
        with await self._inference.start(requests, exchange.label) as reply:
            exchange.headers.setdefault("x-request-id", reply.id)
            writer = writer_type(body, reply, self._tokenizer, body.model or self._inference.model_names[0])
            # Writing out the scores of a whole prompt or answer is too slow for the event loop.
            params = requests[0].params
            scores_prompt = params.prompt_logprobs is not None
            if not body.stream:
                choices = await reply.choices()
                slow = scores_prompt or params.logprobs is not None
                await exchange.respond(
                    await asyncio.to_thread(writer.whole, choices) if slow else writer.whole(choices)
                )
                return
            async for delta in reply:
                slow = scores_prompt and not writer.has_begun(delta.index)
                await exchange.send_event(await asyncio.to_thread(writer.event, delta) if slow else writer.event(delta))
            if usage := writer.usage_event():
                await exchange.send_event(usage)
            await exchange.end_stream()
