"""The asyncio client of a running cluster."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import grpc
from clusterctl_api.v1 import inference_pb2 as pb
from clusterctl_api.v1.inference_pb2_grpc import InferenceStub

from clusterctl.launch.state import DEFAULT_NAME
from clusterctl.sdk import wire
from clusterctl.sdk.connection import Connection
from clusterctl.sdk.replies import Delta, Embeddings, ModelInfo, Ranking, Reply, join_deltas
from clusterctl.sdk.requests import Messages, Prompt, chat_request, embedding_request, prompt_request, rerank_request
from clusterctl.sdk.resume import Attempts, ResumableStream
from llm_engine.text.request import SamplingParams


class AsyncClient:
    """`Client` for asyncio, with the same arguments and methods. Cancelling a task cancels its request."""

    def __init__(
        self,
        address: str | None = None,
        *,
        name: str = DEFAULT_NAME,
        api_key: str | None = None,
        tls_cert: str | Path | None = None,
        timeout_s: float | None = None,
        max_retries: int = 2,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self._connection = Connection.find(name, address, api_key, tls_cert, headers)
        self._timeout_s, self._max_retries = timeout_s, max_retries

    # A channel belongs to the loop that opens it, and callers often make their client before their loop runs.
    @cached_property
    def _channel(self) -> grpc.aio.Channel:
        return self._connection.open_async()

    @cached_property
    def _stub(self) -> InferenceStub:
        return InferenceStub(self._channel)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Cancel the requests that are still running, and close the connection."""
        await self._channel.close()

    async def generate(self, prompt: Prompt, params: SamplingParams | None = None, **options: Any) -> Reply:
        """Continue text or token ids, with no chat template."""
        return join_deltas([delta async for delta in self.stream(prompt, params, **options)])

    async def chat(self, messages: Messages, params: SamplingParams | None = None, **options: Any) -> Reply:
        """Answer a conversation, through the model's chat template."""
        return join_deltas([delta async for delta in self.stream_chat(messages, params, **options)])

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Any
    ) -> AsyncGenerator[Delta, None]:
        """Stream the answer of `generate`. Closing or dropping the generator cancels the request."""
        return self._stream(wire.generate_request(prompt_request(prompt, params, options)))

    def stream_chat(
        self, messages: Messages, params: SamplingParams | None = None, **options: Any
    ) -> AsyncGenerator[Delta, None]:
        """Stream the answer of `chat`, a token at a time."""
        return self._stream(wire.generate_request(chat_request(messages, params, options)))

    async def embed(self, inputs: Prompt | Sequence[Prompt], **options: Any) -> Embeddings:
        """Return a vector for one input or for each of many, from an embedding model."""
        request = wire.embed_request(embedding_request(inputs, options))
        return wire.read_embeddings(await self._call(self._stub.Embed, request))

    async def rerank(self, query: str, documents: Sequence[str], **options: Any) -> Ranking:
        """Return the documents in the order of their relevance to the query, from a reranker."""
        request = wire.rerank_request(rerank_request(query, documents, options))
        return wire.read_ranking(await self._call(self._stub.Rerank, request), request)

    async def tokenize(self, prompt: str | Messages, *, model: str = "") -> list[int]:
        """Return the token ids that `generate` would run for text, or `chat` for messages."""
        return list((await self._call(self._stub.Tokenize, wire.tokenize_request(prompt, model))).token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, model: str = "") -> str:
        """Return the text of these token ids."""
        return (await self._call(self._stub.Detokenize, wire.detokenize_request(token_ids, model))).text

    async def model(self, name: str = "") -> ModelInfo:
        """Return the name and the limits of a served model, by default the first."""
        return wire.read_model(await self._call(self._stub.GetModel, wire.build(pb.GetModelRequest, model=name)))

    async def _stream(self, request: pb.GenerateRequest) -> AsyncGenerator[Delta, None]:
        stream = ResumableStream(self._connection, self._timeout_s, request, self._max_retries)
        while True:
            call = self._stub.Generate(stream.request, **stream.options)
            try:
                async for response in call:
                    yield stream.read(response)
                return
            except grpc.RpcError as failure:
                if stream.complete:
                    return
                wait_s = stream.failed(failure)
            finally:
                call.cancel()
            await asyncio.sleep(wait_s)

    async def _call(self, method: Callable[..., Any], request: object) -> Any:
        attempts = Attempts(self._connection, self._timeout_s, self._max_retries)
        while True:
            try:
                return await method(request, **attempts.options)
            except grpc.RpcError as failure:
                wait_s = attempts.failed(failure)
            await asyncio.sleep(wait_s)
