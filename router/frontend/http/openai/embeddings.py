"""OpenAI's /v1/embeddings: the request's body and the answer's records."""

import base64
from dataclasses import fields
from typing import Annotated, Literal

from msgspec import Meta, Struct

from llm_engine.text.request import EmbeddingRequest, split_inputs
from llm_engine.text.result import Usage
from router.frontend.embeddings import Embeddings
from router.frontend.http.body import Body
from router.frontend.http.openai.choices import PromptTokensDetails


class EmbeddingsRequest(Body, kw_only=True):
    """A request for the embeddings of one or more inputs, each a text or a list of token ids."""

    input: str | list[int | str | list[int]]
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    prompt_name: str | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    add_special_tokens: bool | None = None
    cache_salt: str = ""
    priority: int = 0
    user: str | None = None  # It does not change the answer.

    def request(self) -> EmbeddingRequest:
        shared = {each.name: getattr(self, each.name) for each in fields(EmbeddingRequest) if each.name != "inputs"}
        shared["model"] = self.model or ""
        return EmbeddingRequest(split_inputs(self.input), **shared)


class Embedding(Struct, kw_only=True):
    """The vector of one input: numbers, or little-endian float32 values in base64."""

    object: Literal["embedding"] = "embedding"
    index: int
    embedding: list[float] | str


class EmbeddingUsage(Struct):
    """The token count of all the inputs."""

    prompt_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class EmbeddingList(Struct, kw_only=True):
    """The embeddings, in the order of their inputs."""

    object: Literal["list"] = "list"
    data: list[Embedding]
    model: str
    usage: EmbeddingUsage
    system_fingerprint: str


def embedding_usage(usage: Usage) -> EmbeddingUsage:
    return EmbeddingUsage(usage.prompt_tokens, usage.prompt_tokens, PromptTokensDetails(usage.cached_tokens))


def embedding_list(answer: Embeddings, body: EmbeddingsRequest, model: str) -> EmbeddingList:
    as_text = body.encoding_format == "base64"
    data = [
        Embedding(index=index, embedding=base64.b64encode(vector.data).decode() if as_text else vector.tolist())
        for index, vector in enumerate(answer.vectors)
    ]
    usage = embedding_usage(answer.usage)
    return EmbeddingList(data=data, model=model, usage=usage, system_fingerprint=answer.system_fingerprint)
