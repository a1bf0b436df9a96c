"""Requests for reranking become engine requests here, and the engine's scores become the ranking."""

import struct
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from llm_engine.spec.errors import RequestError
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from llm_engine.text import limits, params
from llm_engine.text.pairs import Pairs
from llm_engine.text.processor import TextProcessor
from llm_engine.text.request import RerankRequest
from llm_engine.text.tasks import named_prompt, truncation_length, wrong_task

_MAX_COUNT = 2**31 - 1


class Scored(NamedTuple):
    """A document's place in its request, and its score."""

    document: int
    score: float


def prepare_pairs(text: TextProcessor, request: RerankRequest) -> list[EngineRequest]:
    """Return an engine request for each document, or raise RequestError. A pair that is too long is cut."""
    config = text.config
    if not (pooling := config.pooling) or text.pairs is None:
        raise wrong_task(text.models.names[0], config, "rerank")
    _check(request)
    adapter = text.models.adapter_id(request.model)
    max_tokens = truncation_length(config, request.truncate_prompt_tokens) or config.max_model_len
    prompt = named_prompt(pooling, request.prompt_name)
    query, *documents = (text.tokenizer.start_of(each, max_tokens) for each in (request.query, *request.documents))
    if pooling.lower_case:
        prompt, query, documents = prompt.lower(), query.lower(), [each.lower() for each in documents]
    new_request = partial(EngineRequest, cache_salt=request.cache_salt, priority=request.priority, adapter=adapter)
    prepared: list[EngineRequest] = []
    for pair in text.pairs.encode(Pairs(prompt, query, documents, max_tokens, request.max_tokens_per_doc)):
        token_ids = pair.token_ids
        while not config.is_encoder and token_ids and token_ids[-1] == pooling.pad_token_id:
            token_ids.pop()
        if not token_ids or max(token_ids) >= config.vocab_size:
            message = f"with document {len(prepared)}, the query gives no tokens or one that the model does not have"
            raise RequestError("invalid_request", message, "documents")
        pool_from = len(token_ids) - 1 if pooling.modes == ("lasttoken",) else 0
        prepared.append(
            new_request("", token_ids, Sampling(0), pool_from=pool_from, second_type_from=pair.second_type_from)
        )
    return prepared


def rank(scores: Sequence[bytes], top_n: int | None) -> list[Scored]:
    """Return the best documents first, from the engine's scores. Of two with one score, the earlier is first."""
    scored = [Scored(index, *struct.unpack("<f", score)) for index, score in enumerate(scores)]
    return sorted(scored, key=lambda each: -each.score)[:top_n]


def _check(request: RerankRequest) -> None:
    params.check_priority_and_salt(request)
    for name in ("top_n", "max_tokens_per_doc"):
        if (value := getattr(request, name)) is not None:
            params.checked_int(value, name, 1, _MAX_COUNT)
    if not (isinstance(request.query, str) and request.query):
        raise RequestError("invalid_request", "query must be a text, and not be empty", "query")
    limits.check_unicode(request.query, "query")
    if not request.documents:
        raise RequestError("invalid_request", "documents is empty; send at least one text", "documents")
    for document in request.documents:
        limits.check_unicode(document, "documents")
