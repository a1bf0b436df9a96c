"""The blocking Python client of a running cluster."""

import time
from collections.abc import Callable, Generator, Mapping, Sequence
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


class Client:
    """A gRPC client of a cluster. Threads may share one. A request that fails raises `RequestError`.

    If the frontend that serves a call dies, the call goes on with another, and a stream shows only a pause.

    Args:
        address: Connect to this HOST:PORT. The default is $CLUSTERCTL_ADDRESS, else this user's cluster `name`.
        api_key: Send this key. The default is the local cluster's or, with an address, the one in the environment.
        tls_cert: Use TLS, and trust this PEM file.
        timeout_s: Give each call this deadline. By default only the cluster's own applies.
        max_retries: Repeat a call this often if it is `rate_limited`, after the wait that the cluster names.
        headers: Send these with each call, such as `{"x-llm-d-slo-ttft-ms": "500"}`.
    """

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
        self._channel = self._connection.open()
        self._stub = InferenceStub(self._channel)
        self._timeout_s, self._max_retries = timeout_s, max_retries

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancel the requests that are still running, and close the connection."""
        self._channel.close()

    def generate(self, prompt: Prompt, params: SamplingParams | None = None, **options: Any) -> Reply:
        """Continue text or token ids, with no chat template.

        `options` are fields of `SamplingParams`, which win over `params`, and cache_salt, priority,
        add_special_tokens and model, which names a served model or a LoRA adapter.
        """
        return join_deltas(self.stream(prompt, params, **options))

    def chat(self, messages: Messages, params: SamplingParams | None = None, **options: Any) -> Reply:
        """Answer a conversation, through the model's chat template.

        `options` are those of `generate`, and tools, tool_choice, parallel_tool_calls, chat_template_kwargs,
        reasoning_effort, add_generation_prompt and continue_final_message, all as in the HTTP API.
        """
        return join_deltas(self.stream_chat(messages, params, **options))

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Any
    ) -> Generator[Delta, None, None]:
        """Stream the answer of `generate`. Closing or dropping the generator cancels the request."""
        return self._stream(wire.generate_request(prompt_request(prompt, params, options)))

    def stream_chat(
        self, messages: Messages, params: SamplingParams | None = None, **options: Any
    ) -> Generator[Delta, None, None]:
        """Stream the answer of `chat`, a token at a time."""
        return self._stream(wire.generate_request(chat_request(messages, params, options)))

    def embed(self, inputs: Prompt | Sequence[Prompt], **options: Any) -> Embeddings:
        """Return a vector for one input or for each of many, from an embedding model. An input is text or token ids.

        `options` are dimensions, prompt_name, truncate_prompt_tokens, add_special_tokens, model, cache_salt and
        priority, all as in the HTTP API.
        """
        request = wire.embed_request(embedding_request(inputs, options))
        return wire.read_embeddings(self._call(self._stub.Embed, request))

    def rerank(self, query: str, documents: Sequence[str], **options: Any) -> Ranking:
        """Return the documents in the order of their relevance to the query, from a reranker.

        `options` are top_n, max_tokens_per_doc, truncate_prompt_tokens, prompt_name, model, cache_salt and priority,
        all as in the HTTP API.
        """
        request = wire.rerank_request(rerank_request(query, documents, options))
        return wire.read_ranking(self._call(self._stub.Rerank, request), request)

    def tokenize(self, prompt: str | Messages, *, model: str = "") -> list[int]:
        """Return the token ids that `generate` would run for text, or `chat` for messages."""
        return list(self._call(self._stub.Tokenize, wire.tokenize_request(prompt, model)).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, model: str = "") -> str:
        """Return the text of these token ids."""
        return self._call(self._stub.Detokenize, wire.detokenize_request(token_ids, model)).text

    def model(self, name: str = "") -> ModelInfo:
        """Return the name and the limits of a served model, by default the first."""
        return wire.read_model(self._call(self._stub.GetModel, wire.build(pb.GetModelRequest, model=name)))

    def _stream(self, request: pb.GenerateRequest) -> Generator[Delta, None, None]:
        stream = ResumableStream(self._connection, self._timeout_s, request, self._max_retries)
        while True:
            call = self._stub.Generate(stream.request, **stream.options)
            try:
                for response in call:
                    yield stream.read(response)
                return
            except grpc.RpcError as failure:
                if stream.complete:
                    return
                wait_s = stream.failed(failure)
            finally:
                call.cancel()
            time.sleep(wait_s)

    def _call(self, method: Callable[..., Any], request: object) -> Any:
        attempts = Attempts(self._connection, self._timeout_s, self._max_retries)
        while True:
            try:
                return method(request, **attempts.options)
            except grpc.RpcError as failure:
                wait_s = attempts.failed(failure)
            time.sleep(wait_s)
