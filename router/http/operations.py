"""This is the table of routes, from which both the application and its OpenAPI document are made."""

from dataclasses import dataclass
from typing import Any

from router.http import requests, responses


@dataclass(frozen=True)
class Operation:
    """An operation describes one route. It takes POST if it has a body, and otherwise GET."""

    path: str
    handler: str  # a method of `Handlers`
    summary: str
    response: Any
    body: type[requests.Body] | None = None
    event: Any = None  # what it streams, if it can
    needs_key: bool = True

    @property
    def method(self) -> str:
        return "POST" if self.body else "GET"

    @property
    def generates(self) -> bool:
        return self.event is not None


OPERATIONS = (
    Operation(
        "/v1/chat/completions",
        "chat",
        "Answer a conversation",
        responses.ChatCompletion,
        requests.ChatRequest,
        responses.ChatCompletionChunk,
    ),
    Operation(
        "/v1/completions",
        "complete",
        "Continue one or more prompts",
        responses.Completion,
        requests.CompletionRequest,
        responses.Completion,
    ),
    Operation("/v1/models", "models", "List the names of the model", responses.ModelList),
    Operation("/v1/models/{model:path}", "model", "Describe the model", responses.Model),
    Operation("/tokenize", "tokenize", "Turn text or messages into ids", responses.Tokenized, requests.TokenizeRequest),
    Operation("/detokenize", "detokenize", "Turn ids into text", responses.Detokenized, requests.DetokenizeRequest),
    Operation("/metrics", "metrics", "Metrics for Prometheus", str),
    Operation("/live", "live", "Whether the router runs", responses.Liveness, needs_key=False),
    Operation("/ready", "ready", "Whether requests can be served", responses.Readiness, needs_key=False),
    Operation("/health", "ready", "The same as /ready", responses.Readiness, needs_key=False),
    Operation("/openapi.json", "openapi", "This document", dict[str, Any], needs_key=False),
)
