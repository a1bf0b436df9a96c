"""The handler of each HTTP route."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from llm_engine.spec.errors import RequestError
from llm_engine.text.request import Request
from llm_engine.weights_id import WEIGHTS_HEADER, weights_id
from router.calls import GetMetricsText
from router.frontend.http import service
from router.frontend.http.body import GenerateBody
from router.frontend.http.exchange import Exchange
from router.frontend.http.messages.request import MessagesRequest
from router.frontend.http.messages.shapes import TokenCount
from router.frontend.http.messages.writer import MessageWriter
from router.frontend.http.openai.chat import ChatRequest, ChatWriter
from router.frontend.http.openai.completions import CompletionRequest, CompletionWriter
from router.frontend.http.openai.embeddings import EmbeddingsRequest, embedding_list
from router.frontend.http.openapi import openapi_document
from router.frontend.http.responses.request import ResponsesRequest
from router.frontend.http.responses.shapes import DeletedResponse
from router.frontend.http.responses.store import ResponseStore
from router.frontend.http.responses.writer import ResponseWriter
from router.frontend.http.streaming import EventStream, Writer
from router.frontend.inference import Inference
from router.frontend.reply import ReplyStream
from router.frontend.router_client import RouterClient
from router.frontend.stored_responses import StoredResponses
from router.stats.metrics import CONTENT_TYPE, TenantMetrics


class Handlers:
    """One method for each route, which is called once the key has been checked and the body parsed."""

    def __init__(self, inference: Inference, router: RouterClient, stored: StoredResponses) -> None:
        self.serving = True
        self._inference, self._router = inference, router
        self._tokenizer = inference.text.tokenizer
        self._started_at = int(time.time())
        self._responses = ResponseStore(stored)

    async def chat(self, exchange: Exchange, body: ChatRequest) -> None:
        await self._generate(exchange, body, body.requests, partial(ChatWriter, body, self._tokenizer))

    async def complete(self, exchange: Exchange, body: CompletionRequest) -> None:
        await self._generate(exchange, body, body.requests, partial(CompletionWriter, body, self._tokenizer))

    async def embed(self, exchange: Exchange, body: EmbeddingsRequest) -> None:
        answer = await self._inference.embed(body.request(), exchange.call)
        exchange.headers.setdefault("x-request-id", answer.id)
        exchange.headers[WEIGHTS_HEADER] = weights_id(self._inference.config, answer.adapter)
        model = body.model or self._inference.model_names[0]
        await exchange.respond(await asyncio.to_thread(embedding_list, answer, body, model))

    async def create_response(self, exchange: Exchange, body: ResponsesRequest) -> None:
        tenant = exchange.call.caller.tenant
        conversation = await self._responses.conversation(tenant, body, exchange.share)
        store = partial(self._responses.put, tenant, conversation)
        make_writer = partial(ResponseWriter, body, store, conversation=conversation)
        await self._generate(exchange, body, partial(body.requests, conversation), make_writer)

    async def get_response(self, exchange: Exchange) -> None:
        response_id = exchange.request.path_params["response_id"]
        await exchange.respond(await self._responses.get(exchange.call.caller.tenant, response_id))

    async def delete_response(self, exchange: Exchange) -> None:
        response_id = exchange.request.path_params["response_id"]
        await self._responses.delete(exchange.call.caller.tenant, response_id)
        await exchange.respond(DeletedResponse(response_id))

    async def create_message(self, exchange: Exchange, body: MessagesRequest) -> None:
        await self._generate(exchange, body, body.requests, MessageWriter)

    async def count_tokens(self, exchange: Exchange, body: MessagesRequest) -> None:
        await exchange.respond(TokenCount(len(await self._inference.tokenize(body.chat(), exchange.call))))

    async def models(self, exchange: Exchange) -> None:
        names = (*self._inference.model_names, *self._inference.text.models.adapters)
        await exchange.respond(service.ModelList([self._model(name) for name in names]))

    async def model(self, exchange: Exchange) -> None:
        name = exchange.request.path_params["model"]
        self._inference.check_model(name)
        await (exchange.respond(self._model(name)) if name else self.models(exchange))

    async def tokenize(self, exchange: Exchange, body: service.TokenizeRequest) -> None:
        ids = await self._inference.tokenize(body.text_or_chat(), exchange.call, body.add_special_tokens)
        names = await asyncio.to_thread(list, map(self._tokenizer.token_text, ids)) if body.return_token_strs else None
        await exchange.respond(service.Tokenized(len(ids), self._inference.config.max_model_len, ids, names))

    async def detokenize(self, exchange: Exchange, body: service.DetokenizeRequest) -> None:
        await exchange.respond(service.Detokenized(await self._inference.detokenize(body.tokens, exchange.call)))

    async def metrics(self, exchange: Exchange) -> None:
        model_name = self._inference.model_names[0]
        text = await self._router.call(GetMetricsText(model_name, exchange.call.caller.tenant))
        tenants = self._router.totals.whole_tenants(exchange.call.caller.visible_tenant)
        text += await asyncio.to_thread(TenantMetrics(tenants, model_name).text)
        await exchange.respond_text(text, CONTENT_TYPE)

    async def live(self, exchange: Exchange) -> None:
        await exchange.respond(service.Liveness())

    async def ready(self, exchange: Exchange) -> None:
        degraded = self._router.degraded
        if self.serving and self._router.ready:
            await exchange.respond(service.Readiness("degraded" if degraded else "ready", degraded))
        else:
            await exchange.respond(service.Readiness("not_ready", degraded), 503)

    async def openapi(self, exchange: Exchange) -> None:
        await exchange.respond(openapi_document())

    def _model(self, name: str) -> service.Model:
        parent = None if name in self._inference.model_names else self._inference.model_names[0]
        return service.Model(name, self._started_at, self._inference.config.max_model_len, parent=parent)

    async def _generate(
        self,
        exchange: Exchange,
        body: GenerateBody,
        translate: Callable[[], Sequence[Request]],
        make_writer: Callable[[ReplyStream, str], Writer],
    ) -> None:
        """Submit the requests that a body translates into, and write the reply whole or as a stream."""
        requests = [replace(request, model=body.model or "") for request in translate()]
        try:
            reply = await self._inference.start(requests, exchange.call)
        except RequestError as error:
            if error.code == "context_length_exceeded":
                raise exchange.errors.reword_context_length(error, self._inference.config.max_model_len) from None
            raise
        with reply:
            exchange.headers.setdefault("x-request-id", reply.id)
            exchange.headers["request-id"] = reply.id  # Anthropic's clients read this one.
            adapter = reply.prompts[0].engine_request.adapter
            exchange.headers[WEIGHTS_HEADER] = weights_id(self._inference.config, adapter)
            writer = make_writer(reply, body.model or self._inference.model_names[0])
            if body.stream:
                await EventStream(exchange, reply, writer).run()
            else:
                answer = await writer.answer()
                await writer.commit()
                await exchange.respond(answer)
