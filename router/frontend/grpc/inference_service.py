"""The `Inference` service generates, embeds, tokenizes and detokenizes over gRPC."""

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
from llm_engine.weights_id import weights_id
from router.frontend.access import Access
from router.frontend.client_call import ClientCall
from router.frontend.embeddings import Embeddings
from router.frontend.grpc.calls import guarded, metadata
from router.frontend.grpc.requests import read_embedding_request, read_prompt, read_request, read_resume
from router.frontend.inference import Inference
from router.frontend.reply import ReplyStream


class InferenceService(InferenceServicer):
    """The service `Inference`. Work that grows with a prompt runs on a thread, so it delays no stream."""

    def __init__(self, inference: Inference, access: Access) -> None:
        self._inference, self._access = inference, access

    async def Generate(self, request: pb.GenerateRequest, context: ServicerContext) -> None:
        async with self._call(context) as call:
            call.read_headers(context.invocation_metadata() or ())
            self._inference.check_room(call)
            self._inference.check_model(request.model)
            max_len = self._inference.config.max_model_len
            parsed, so_far = await asyncio.to_thread(lambda: (read_request(request), read_resume(request, max_len)))
            # At the deadline, or when the client cancels, gRPC cancels this task, and leaving the block ends the job.
            with await self._inference.start([parsed], call, context.time_remaining(), so_far) as reply:
                await self._stream(reply, context)

    async def Embed(self, request: pb.EmbedRequest, context: ServicerContext) -> pb.EmbedResponse:
        async with self._call(context) as call:
            call.read_headers(context.invocation_metadata() or ())
            self._inference.check_room(call)
            self._inference.check_model(request.model)
            parsed = await asyncio.to_thread(read_embedding_request, request)
            return await asyncio.to_thread(_embed_response, await self._inference.embed(parsed, call))

    async def Tokenize(self, request: pb.TokenizeRequest, context: ServicerContext) -> pb.TokenizeResponse:
        async with self._call(context) as call:
            prompt = await asyncio.to_thread(read_prompt, request, "prompt")
            special = request.add_special_tokens if request.HasField("add_special_tokens") else None
            return pb.TokenizeResponse(token_ids=await self._inference.tokenize(prompt, call, special))

    async def Detokenize(self, request: pb.DetokenizeRequest, context: ServicerContext) -> pb.DetokenizeResponse:
        async with self._call(context) as call:
            return pb.DetokenizeResponse(text=await self._inference.detokenize(request.token_ids, call))

    async def GetModel(self, request: pb.GetModelRequest, context: ServicerContext) -> pb.GetModelResponse:
        async with self._call(context):
            config = self._inference.config
            return pb.GetModelResponse(
                name=self._inference.model_names[0],
                max_model_len=config.max_model_len,
                vocab_size=config.vocab_size,
                dtype=config.layout.dtype,
                eos_token_ids=config.eos_token_ids,
                has_chat_template=self._inference.text.has_chat_template,
                embedding_dimensions=config.pooling.dimensions if config.pooling else 0,
            )

    @asynccontextmanager
    async def _call(self, context: ServicerContext) -> AsyncIterator[ClientCall]:
        """Check the call's key, and record a rejection before it becomes a status."""
        call = ClientCall(metadata(context, "x-request-id"))
        async with guarded(context):
            with call.recording_rejection(self._inference.router):
                call.caller = self._access.check(metadata(context, "authorization"))
                yield call

    async def _stream(self, reply: ReplyStream, context: ServicerContext) -> None:
        """Write a message for each delta. The first also has what a resume needs and the prompt's logprobs."""
        request, first = reply.prompts[0].engine_request, True
        sampling = request.sampling
        async for delta in reply:
            response = self._response(reply.id, delta)
            if first:
                response.weights_id = weights_id(self._inference.config, request.adapter)
            if first and sampling.seed != 2**64 - 1:  # Only a client gives that seed, and as -1 it would mean none.
                response.seed = ctypes.c_int64(sampling.seed).value  # The field is signed.
            if first and sampling.prompt_logprobs is not None:
                scored = [Token(request.prompt_token_ids[0]), *reply.prompt_logprobs(0)]
                await asyncio.to_thread(response.prompt_logprobs.extend, map(self._logprob, scored))
            first = False
            if delta.finish_reason:
                response.route.CopyFrom(pb.Route(**asdict(reply.route(delta.index))))
            if reply.complete:
                response.usage.CopyFrom(pb.Usage(**asdict(reply.usage)))
            await context.write(response)

    def _response(self, request_id: str, delta: CompletionOutput) -> pb.GenerateResponse:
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
                response.logprobs.append(self._logprob(token))
        return response

    def _logprob(self, token: Token) -> pb.TokenLogprob:
        return pb.TokenLogprob(
            token_id=token.id,
            text=self._inference.text.tokenizer.token_text(token.id),
            logprob=token.logprob,
            top=[self._logprob(Token(*other)) for other in token.top],
        )


def _embed_response(answer: Embeddings) -> pb.EmbedResponse:
    response = pb.EmbedResponse(request_id=answer.id, usage=pb.Usage(**asdict(answer.usage)))
    for vector, route in zip(answer.vectors, answer.routes, strict=True):
        response.embeddings.add(values=vector.tolist(), route=pb.Route(**asdict(route)))
    return response
