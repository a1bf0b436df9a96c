"""The `Inference` service generates, embeds, reranks, tokenizes and detokenizes over gRPC."""

import asyncio
import ctypes
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict

from clusterctl_api.v1 import inference_pb2 as pb
from clusterctl_api.v1.inference_pb2_grpc import InferenceServicer
from grpc.aio import ServicerContext

from llm_engine.spec.sampling import Token
from llm_engine.text.result import CompletionOutput
from llm_engine.text.tokenizer import Tokenizer
from llm_engine.weights_id import weights_id
from router.frontend.access import Access
from router.frontend.body_budget import BodyBudget, BodyShare
from router.frontend.client_call import ClientCall, ExportTrace, OperationName
from router.frontend.embeddings import Embeddings, Ranking
from router.frontend.grpc.calls import guarded, metadata
from router.frontend.grpc.requests import (
    read_embedding_request,
    read_prompt,
    read_request,
    read_rerank_request,
    read_resume,
)
from router.frontend.inference import Inference
from router.frontend.models import Models
from router.frontend.reply import ReplyStream


class InferenceService(InferenceServicer):
    """The service `Inference`. Work that grows with a prompt runs on a thread, so it delays no stream."""

    def __init__(self, models: Models, access: Access, bodies: BodyBudget, export_trace: ExportTrace | None) -> None:
        self._models, self._access, self._bodies, self._export_trace = models, access, bodies, export_trace

    async def Generate(self, request: pb.GenerateRequest, context: ServicerContext) -> None:
        resume = request.resume
        began_on = (resume.weights_id, resume.system_fingerprint) if resume.weights_id else None
        operation: OperationName = "chat" if request.HasField("chat") else "text_completion"
        async with self._call(context, request.model, operation, began_on) as (call, inference):
            max_len = inference.config.max_model_len
            parsed, so_far = await asyncio.to_thread(lambda: (read_request(request), read_resume(request, max_len)))
            # At the deadline, or when the client cancels, gRPC cancels this task, and leaving the block ends the job.
            with await inference.start([parsed], call, context.time_remaining(), so_far) as reply:
                await _stream(inference, reply, context)

    async def Embed(self, request: pb.EmbedRequest, context: ServicerContext) -> pb.EmbedResponse:
        async with self._call(context, request.model, "embeddings") as (call, inference):
            parsed = await asyncio.to_thread(read_embedding_request, request)
            return await asyncio.to_thread(_embed_response, await inference.embed(parsed, call))

    async def Rerank(self, request: pb.RerankRequest, context: ServicerContext) -> pb.RerankResponse:
        async with self._call(context, request.model, "rerank") as (call, inference):
            parsed = await asyncio.to_thread(read_rerank_request, request)
            return await asyncio.to_thread(_rerank_response, await inference.rerank(parsed, call))

    async def Tokenize(self, request: pb.TokenizeRequest, context: ServicerContext) -> pb.TokenizeResponse:
        async with self._call(context, request.model) as (call, inference):
            prompt = await asyncio.to_thread(read_prompt, request, "prompt")
            special = request.add_special_tokens if request.HasField("add_special_tokens") else None
            return pb.TokenizeResponse(token_ids=await inference.tokenize(prompt, call, special))

    async def Detokenize(self, request: pb.DetokenizeRequest, context: ServicerContext) -> pb.DetokenizeResponse:
        async with self._call(context, request.model) as (call, inference):
            return pb.DetokenizeResponse(text=await inference.detokenize(request.token_ids, call))

    async def GetModel(self, request: pb.GetModelRequest, context: ServicerContext) -> pb.GetModelResponse:
        async with self._call(context, request.model) as (_, inference):
            config = inference.config
            return pb.GetModelResponse(
                name=inference.deployment.name,
                max_model_len=config.max_model_len,
                vocab_size=config.vocab_size,
                dtype=config.layout.dtype,
                eos_token_ids=config.eos_token_ids,
                has_chat_template=inference.text.has_chat_template,
                embedding_dimensions=config.pooling.dimensions if config.pooling and config.task == "embed" else 0,
                task=config.task,
                max_images=config.max_images,
            )

    @asynccontextmanager
    async def _call(
        self,
        context: ServicerContext,
        model: str,
        operation: OperationName | None = None,
        began_on: tuple[str, str] | None = None,
    ) -> AsyncIterator[tuple[ClientCall, Inference]]:
        """Check the call's key, open its model, and record a rejection before it becomes a status."""
        call, models = ClientCall(metadata(context, "x-request-id"), BodyShare(self._bodies)), self._models
        async with guarded(context):
            with call.share, call.recording(models.router, self._export_trace):
                call.caller = self._access.check(metadata(context, "authorization"))
                call.share.tenant = call.caller.tenant
                if operation:
                    call.begin(operation, context.invocation_metadata() or ())
                deployment = models.find(model, call, began_on)
                if operation:
                    call.check_room(models.router)
                async with models.open(deployment) as inference:
                    yield call, inference


async def _stream(inference: Inference, reply: ReplyStream, context: ServicerContext) -> None:
    """Write a message for each delta. The first also has what a resume needs and the prompt's logprobs."""
    request, first = reply.prompts[0].engine_request, True
    sampling, tokenizer = request.sampling, inference.text.tokenizer
    async for delta in reply:
        response = _response(tokenizer, reply.id, delta)
        if first:
            response.weights_id = weights_id(inference.config, request.adapter)
            response.system_fingerprint = reply.system_fingerprint
        if first and sampling.seed != 2**64 - 1:  # Only a client gives that seed, and as -1 it would mean none.
            response.seed = ctypes.c_int64(sampling.seed).value  # The field is signed.
        if first and sampling.prompt_logprobs is not None:
            scored = [Token(request.prompt_token_ids[0]), *reply.prompt_logprobs(0)]
            await asyncio.to_thread(response.prompt_logprobs.extend, (_logprob(tokenizer, each) for each in scored))
        first = False
        if delta.finish_reason:
            response.route.CopyFrom(pb.Route(**asdict(reply.route(delta.index))))
        if reply.complete:
            response.usage.CopyFrom(pb.Usage(**asdict(reply.usage)))
        await context.write(response)


def _response(tokenizer: Tokenizer, request_id: str, delta: CompletionOutput) -> pb.GenerateResponse:
    response = pb.GenerateResponse(
        request_id=request_id,
        index=delta.index,
        text=delta.text,
        reasoning=delta.reasoning,
        finish_reason=delta.finish_reason,
        stop_string=delta.stop_reason if isinstance(delta.stop_reason, str) else None,
        stop_token_id=delta.stop_reason if isinstance(delta.stop_reason, int) else None,
    )
    for piece in delta.tool_calls:
        response.tool_calls.add(index=piece.index, id=piece.id, name=piece.name, arguments_json=piece.arguments)
    for token in delta.tokens:
        response.token_ids.append(token.id)
        if token.logprob is not None:
            response.logprobs.append(_logprob(tokenizer, token))
    return response


def _logprob(tokenizer: Tokenizer, token: Token) -> pb.TokenLogprob:
    return pb.TokenLogprob(
        token_id=token.id,
        text=tokenizer.token_text(token.id),
        logprob=token.logprob,
        top=[_logprob(tokenizer, Token(*other)) for other in token.top],
    )


def _embed_response(answer: Embeddings) -> pb.EmbedResponse:
    response = pb.EmbedResponse(request_id=answer.id, usage=pb.Usage(**asdict(answer.usage)))
    response.system_fingerprint = answer.system_fingerprint
    for vector, route in zip(answer.vectors, answer.routes, strict=True):
        response.embeddings.add(values=vector.tolist(), route=pb.Route(**asdict(route)))
    return response


def _rerank_response(answer: Ranking) -> pb.RerankResponse:
    response = pb.RerankResponse(request_id=answer.id, usage=pb.Usage(**asdict(answer.usage)))
    response.system_fingerprint = answer.system_fingerprint
    for index, score in answer.results:
        response.results.add(index=index, relevance_score=score, route=pb.Route(**asdict(answer.routes[index])))
    return response
