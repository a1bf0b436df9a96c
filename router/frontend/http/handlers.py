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
from router.catalog import Deployment
from router.frontend.embeddings import PooledAnswer
from router.frontend.http import service
from router.frontend.http.body import GenerateBody
from router.frontend.http.console import files
from router.frontend.http.console.state import console_state
from router.frontend.http.errors import NotFoundError
from router.frontend.http.exchange import Exchange
from router.frontend.http.messages.request import MessagesRequest
from router.frontend.http.messages.shapes import TokenCount
from router.frontend.http.messages.writer import MessageWriter
from router.frontend.http.openai.chat import ChatRequest, ChatWriter
from router.frontend.http.openai.completions import CompletionRequest, CompletionWriter
from router.frontend.http.openai.embeddings import EmbeddingsRequest, embedding_list
from router.frontend.http.openapi import openapi_document
from router.frontend.http.rerank import RerankBody, rerank_answer
from router.frontend.http.responses.request import ResponsesRequest
from router.frontend.http.responses.shapes import DeletedResponse
from router.frontend.http.responses.store import ResponseStore
from router.frontend.http.responses.writer import ResponseWriter
from router.frontend.http.streaming import EventStream, Writer
from router.frontend.inference import Inference
from router.frontend.overview import Overview
from router.frontend.reply import ReplyStream
from router.frontend.router_client import RouterClient
from router.frontend.stored_responses import StoredResponses
from router.stats.metrics import CONTENT_TYPE, TenantMetrics, metrics_text
from router.stats.totals import sum_tenants


class Handlers:
    """One method for each route, which is called once the key has been checked, the body parsed and its model found."""

    def __init__(self, router: RouterClient, stored: StoredResponses, overview: Overview) -> None:
        self.serving = True
        self._router, self._overview = router, overview
        self._started_at = int(time.time())
        self._responses = ResponseStore(stored)

    async def chat(self, exchange: Exchange, inference: Inference, body: ChatRequest) -> None:
        await _generate(exchange, inference, body, body.requests, partial(ChatWriter, body, inference.text.tokenizer))

    async def complete(self, exchange: Exchange, inference: Inference, body: CompletionRequest) -> None:
        make_writer = partial(CompletionWriter, body, inference.text.tokenizer)
        await _generate(exchange, inference, body, body.requests, make_writer)

    async def embed(self, exchange: Exchange, inference: Inference, body: EmbeddingsRequest) -> None:
        answer = await inference.embed(body.request(), exchange.call)
        _set_headers(exchange, inference, answer)
        model = body.model or inference.deployment.name
        await exchange.respond(await asyncio.to_thread(embedding_list, answer, body, model))

    async def rerank(self, exchange: Exchange, inference: Inference, body: RerankBody) -> None:
        answer = await inference.rerank(request := body.request(), exchange.call)
        _set_headers(exchange, inference, answer)
        model = body.model or inference.deployment.name
        await exchange.respond(rerank_answer(answer, request, body.return_documents, model))

    async def create_response(self, exchange: Exchange, inference: Inference, body: ResponsesRequest) -> None:
        tenant = exchange.call.caller.tenant
        conversation = await self._responses.conversation(tenant, body, exchange.share)
        store = partial(self._responses.put, tenant, conversation, inference.config.max_images)
        make_writer = partial(ResponseWriter, body, store, conversation=conversation)
        await _generate(exchange, inference, body, partial(body.requests, conversation), make_writer)

    async def get_response(self, exchange: Exchange) -> None:
        response_id = exchange.request.path_params["response_id"]
        await exchange.respond(await self._responses.get(exchange.call.caller.tenant, response_id))

    async def delete_response(self, exchange: Exchange) -> None:
        response_id = exchange.request.path_params["response_id"]
        await self._responses.delete(exchange.call.caller.tenant, response_id)
        await exchange.respond(DeletedResponse(response_id))

    async def create_message(self, exchange: Exchange, inference: Inference, body: MessagesRequest) -> None:
        await _generate(exchange, inference, body, body.requests, MessageWriter)

    async def count_tokens(self, exchange: Exchange, inference: Inference, body: MessagesRequest) -> None:
        await exchange.respond(TokenCount(len(await inference.tokenize(body.chat(), exchange.call))))

    async def models(self, exchange: Exchange) -> None:
        usable = self._router.catalog.usable(exchange.call.caller.tenant)
        await exchange.respond(service.ModelList([self._model(*each) for each in usable.items()]))

    async def model(self, exchange: Exchange) -> None:
        if name := exchange.request.path_params["model"]:
            await exchange.respond(self._model(name, self._router.catalog.find(name, exchange.call.caller.tenant)))
        else:
            await self.models(exchange)

    async def tokenize(self, exchange: Exchange, inference: Inference, body: service.TokenizeRequest) -> None:
        ids = await inference.tokenize(body.text_or_chat(), exchange.call, body.add_special_tokens)
        token_text = inference.text.tokenizer.token_text
        names = await asyncio.to_thread(list, map(token_text, ids)) if body.return_token_strs else None
        await exchange.respond(service.Tokenized(len(ids), inference.config.max_model_len, ids, names))

    async def detokenize(self, exchange: Exchange, inference: Inference, body: service.DetokenizeRequest) -> None:
        await exchange.respond(service.Detokenized(await inference.detokenize(body.tokens, exchange.call)))

    async def metrics(self, exchange: Exchange) -> None:
        router, caller = self._router, exchange.call.caller
        text = await router.call(GetMetricsText(caller.tenant))
        names = dict.fromkeys(deployment.name for deployment in router.catalog.deployments)
        tenants = [TenantMetrics(sum_tenants(router.board, caller.visible_tenant, name), name) for name in names]
        await exchange.respond_text(text + await asyncio.to_thread(metrics_text, tenants), CONTENT_TYPE)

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

    async def console_file(self, exchange: Exchange) -> None:
        if not (file := files.static_files().get(exchange.request.path_params.get("name", "index.html"))):
            raise NotFoundError("the console has no such file; its page is at /")
        exchange.headers |= files.HEADERS
        await exchange.respond_text(*file)

    async def console_state(self, exchange: Exchange) -> None:
        state = await console_state(self._overview, self._router.catalog, exchange.call.caller)
        await exchange.respond(state, headers={"cache-control": "no-store"})

    def _model(self, name: str, deployment: Deployment) -> service.Model:
        parent = None if name in deployment.names else deployment.name
        config = deployment.config
        model = service.Model(name, self._started_at, config.max_model_len, parent=parent)
        if config.vision:
            model.input_modalities, model.max_images = ("text", "image"), config.max_images
        return model


def _set_headers(exchange: Exchange, inference: Inference, answer: PooledAnswer) -> None:
    exchange.headers.setdefault("x-request-id", answer.id)
    exchange.headers[WEIGHTS_HEADER] = weights_id(inference.config, answer.adapter)


async def _generate(
    exchange: Exchange,
    inference: Inference,
    body: GenerateBody,
    translate: Callable[[], Sequence[Request]],
    make_writer: Callable[[ReplyStream, str], Writer],
) -> None:
    """Submit the requests that a body translates into, and write the reply whole or as a stream."""
    requests = [replace(request, model=body.model or "") for request in translate()]
    try:
        reply = await inference.start(requests, exchange.call)
    except RequestError as error:
        if error.code == "context_length_exceeded":
            raise exchange.errors.reword_context_length(error, inference.config.max_model_len) from None
        raise
    with reply:
        exchange.headers.setdefault("x-request-id", reply.id)
        exchange.headers["request-id"] = reply.id  # Anthropic's clients read this one.
        exchange.headers[WEIGHTS_HEADER] = weights_id(inference.config, reply.prompts[0].engine_request.adapter)
        writer = make_writer(reply, body.model or inference.deployment.name)
        if body.stream:
            await EventStream(exchange, reply, writer, lambda: inference.deployment.is_asleep).run()
        else:
            answer = await writer.answer()
            await writer.commit()
            await exchange.respond(answer)
