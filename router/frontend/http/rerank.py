"""/v1/rerank, as Cohere and Jina have it: the request's body and the answer's records."""

from dataclasses import fields
from typing import Annotated

from msgspec import Meta, Struct

from llm_engine.text.request import RerankRequest
from router.frontend.embeddings import Ranking
from router.frontend.http.body import Body
from router.frontend.http.openai.embeddings import EmbeddingUsage, embedding_usage


class Document(Struct):
    """A document as an object, whose other fields are not read."""

    text: str


class RerankBody(Body, kw_only=True):
    """A request to sort documents by their relevance to a query."""

    query: str
    documents: list[str | Document]
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool = False
    max_tokens_per_doc: Annotated[int, Meta(ge=1)] | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    prompt_name: str | None = None
    cache_salt: str = ""
    priority: int = 0

    def request(self) -> RerankRequest:
        shared = {each.name: getattr(self, each.name) for each in fields(RerankRequest)}
        shared["documents"] = [each if isinstance(each, str) else each.text for each in self.documents]
        shared["model"] = self.model or ""
        return RerankRequest(**shared)


class RerankResult(Struct, omit_defaults=True):
    """One document's place in the request, and its score."""

    index: int
    relevance_score: float
    document: Document | None = None


class RerankAnswer(Struct):
    """The documents, the most relevant first."""

    id: str
    model: str
    results: list[RerankResult]
    usage: EmbeddingUsage
    system_fingerprint: str


def rerank_answer(ranking: Ranking, request: RerankRequest, return_documents: bool, model: str) -> RerankAnswer:
    results = [
        RerankResult(index, score, Document(request.documents[index]) if return_documents else None)
        for index, score in ranking.results
    ]
    return RerankAnswer(ranking.id, model, results, embedding_usage(ranking.usage), ranking.system_fingerprint)
