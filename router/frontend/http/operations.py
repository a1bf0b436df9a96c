"""The table of routes, from which both the application and its OpenAPI document are made."""

from dataclasses import dataclass
from typing import Any

from router.frontend.client_call import OperationName
from router.frontend.http import service
from router.frontend.http.body import Body
from router.frontend.http.errors import OPENAI_ERRORS, ErrorFormat
from router.frontend.http.messages.errors import ANTHROPIC_ERRORS
from router.frontend.http.messages.request import MessagesRequest
from router.frontend.http.messages.shapes import BlockEvent, MessageAnswer, MessageEvent, TokenCount
from router.frontend.http.openai.chat import ChatCompletion, ChatCompletionChunk, ChatRequest
from router.frontend.http.openai.completions import Completion, CompletionRequest
from router.frontend.http.openai.embeddings import EmbeddingList, EmbeddingsRequest
from router.frontend.http.rerank import RerankAnswer, RerankBody
from router.frontend.http.responses.request import ResponsesRequest
from router.frontend.http.responses.shapes import DeletedResponse, Response, ResponseEvent


@dataclass(frozen=True)
class Operation:
    """One route. It takes POST if it has a body, and otherwise GET or DELETE."""

    path: str
    handler: str  # a method of `Handlers`
    summary: str
    response: Any
    body: type[Body] | None = None
    events: tuple[type, ...] = ()  # what it streams, if it can
    runs: OperationName | None = None  # what it has the model do, if anything
    needs_key: bool = True
    deletes: bool = False
    errors: ErrorFormat = OPENAI_ERRORS

    @property
    def method(self) -> str:
        return "POST" if self.body else "DELETE" if self.deletes else "GET"


OPERATIONS = (
    Operation(
        "/v1/chat/completions",
        "chat",
        "Answer a conversation",
        ChatCompletion,
        ChatRequest,
        (ChatCompletionChunk,),
        runs="chat",
    ),
    Operation(
        "/v1/completions",
        "complete",
        "Continue one or more prompts",
        Completion,
        CompletionRequest,
        (Completion,),
        runs="text_completion",
    ),
    Operation(
        "/v1/embeddings", "embed", "Embed one or more inputs", EmbeddingList, EmbeddingsRequest, runs="embeddings"
    ),
    Operation("/v1/rerank", "rerank", "Sort documents by relevance", RerankAnswer, RerankBody, runs="rerank"),
    Operation(
        "/v1/responses",
        "create_response",
        "Respond to input",
        Response,
        ResponsesRequest,
        (ResponseEvent,),
        runs="chat",
    ),
    Operation("/v1/responses/{response_id}", "get_response", "Get a stored response", Response),
    Operation("/v1/responses/{response_id}", "delete_response", "Delete a response", DeletedResponse, deletes=True),
    Operation(
        "/v1/messages",
        "create_message",
        "Answer a conversation in Anthropic's format",
        MessageAnswer,
        MessagesRequest,
        (MessageEvent, BlockEvent),
        runs="chat",
        errors=ANTHROPIC_ERRORS,
    ),
    Operation(
        "/v1/messages/count_tokens",
        "count_tokens",
        "Count the tokens of a conversation in Anthropic's format",
        TokenCount,
        MessagesRequest,
        errors=ANTHROPIC_ERRORS,
    ),
    Operation("/v1/models", "models", "List the models and adapters", service.ModelList),
    Operation("/v1/models/{model:path}", "model", "Describe a model", service.Model),
    Operation("/tokenize", "tokenize", "Turn text or messages into ids", service.Tokenized, service.TokenizeRequest),
    Operation("/detokenize", "detokenize", "Turn ids into text", service.Detokenized, service.DetokenizeRequest),
    Operation("/metrics", "metrics", "Metrics for Prometheus", str),
    Operation("/live", "live", "Whether the router runs", service.Liveness, needs_key=False),
    Operation("/ready", "ready", "Whether requests can be served", service.Readiness, needs_key=False),
    Operation("/health", "ready", "The same as /ready", service.Readiness, needs_key=False),
    Operation("/openapi.json", "openapi", "This document", dict[str, Any], needs_key=False),
)
CONSOLE_OPERATIONS = (  # They are no part of the API, so the OpenAPI document leaves them out.
    Operation("/", "console_file", "The console", str, needs_key=False),
    Operation("/console/state", "console_state", "What the console shows", dict[str, Any]),
    Operation("/console/{name}", "console_file", "A file of the console", str, needs_key=False),
)
