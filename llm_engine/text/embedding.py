"""Requests for embeddings become engine requests here, and the engine's vectors become the answer."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from llm_engine.config import EngineConfig
from llm_engine.spec.errors import RequestError
from llm_engine.spec.pooling import Pooling
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from llm_engine.text import limits, params
from llm_engine.text.pairs import common_suffix, cut_before
from llm_engine.text.processor import TextProcessor
from llm_engine.text.request import Chat, EmbeddingRequest
from llm_engine.text.tasks import named_prompt, truncation_length, wrong_task

Vector = NDArray[np.float32]


class EmbeddingProcessor:
    """Validates and tokenizes requests for embeddings. It refuses with RequestError."""

    def __init__(self, config: EngineConfig, text: TextProcessor) -> None:
        self._config, self._text = config, text

    @property
    def pooling(self) -> Pooling:
        if self._config.pooling is None or self._config.task != "embed":
            raise wrong_task(self._text.models.names[0], self._config, "embed")
        return self._config.pooling

    def prepare(self, request: EmbeddingRequest) -> list[EngineRequest]:
        """Return an engine request for each input."""
        pooling, prompt = self.pooling, named_prompt(self.pooling, request.prompt_name)
        if request.dimensions is not None:
            params.checked_int(request.dimensions, "dimensions", 1, pooling.dimensions)
        params.check_priority_and_salt(request)
        if not request.inputs:
            raise RequestError("invalid_request", "input is empty; send at least one text", "input")
        add_special = request.add_special_tokens is not False
        truncate_to = truncation_length(self._config, request.truncate_prompt_tokens)
        num_unpooled = 0 if pooling.include_prompt or not prompt else self._prompt_length(prompt, add_special)
        adapter = self._text.models.adapter_id(request.model)
        new_request = partial(EngineRequest, cache_salt=request.cache_salt, priority=request.priority, adapter=adapter)
        prepared = []
        for index, given in enumerate(request.inputs):
            try:
                token_ids = self._token_ids(given, prompt, add_special, truncate_to)
            except RequestError as error:
                raise RequestError(error.code, f"input {index}: {error}", "input") from None
            pool_from = len(token_ids) - 1
            if pooling.modes != ("lasttoken",):
                pool_from = min(num_unpooled, pool_from) if isinstance(given, str) else 0
            prepared.append(new_request("", token_ids, Sampling(max_tokens=0), pool_from=pool_from))
        return prepared

    def vector(self, embedding: bytes, dimensions: int | None) -> Vector:
        """Return the first `dimensions` values of an engine's vector, of length 1 again if the model normalizes."""
        whole = np.frombuffer(embedding, "<f4")
        vector = whole[: dimensions or self.pooling.dimensions].copy()
        if len(vector) < len(whole) and self.pooling.normalizes:
            vector /= max(np.sqrt(np.square(vector, dtype=np.float64).sum()), 1e-12)
        return vector

    def _token_ids(self, given: object, prompt: str, add_special: bool, truncate_to: int | None) -> list[int]:
        """Return the ids that run for an input. If it has more than `truncate_to`, the end of its text is cut off."""
        if not isinstance(given, str | Sequence | np.ndarray) or isinstance(given, bytes):
            raise RequestError("invalid_request", "each input must be a text or a list of token ids")
        if not len(given):
            raise RequestError("invalid_request", "it is empty; send some text, or at least one token")
        if not isinstance(given, str):
            return self._checked_ids(list(given[:truncate_to]))
        limits.check_unicode(given, "it")
        token_ids = self._encode(self._text.tokenizer.start_of(given, self._config.max_model_len), prompt, add_special)
        if truncate_to and len(token_ids) > truncate_to:
            # What follows every text stays, since a model that pools its last token expects an end token there.
            ending = common_suffix(self._encode("a", prompt, add_special), self._encode("1", prompt, add_special))
            token_ids = cut_before(ending, token_ids, truncate_to)
        return self._checked_ids(token_ids)

    def _checked_ids(self, token_ids: Sequence[int]) -> list[int]:
        if len(token_ids) > (limit := self._config.max_model_len):
            message = f"it has more than the limit of {limit:,} tokens; shorten it, or set truncate_prompt_tokens to -1"
            raise RequestError("context_length_exceeded", message)
        if not len(token_ids):
            raise RequestError("invalid_request", "it has no tokens; send some text")
        return params.checked_token_ids(token_ids, self._config, "input")

    def _encode(self, text: str, prompt: str, add_special: bool) -> list[int]:
        """Tokenize a text behind its prompt, as sentence-transformers does."""
        if self.pooling.lower_case:
            text, prompt = text.lower(), prompt.lower()
        if self.pooling.chat_template_kwargs is None:
            return self._text.tokenizer.encode(prompt + text, add_special)
        variables = dict(self.pooling.chat_template_kwargs)
        opens_answer = bool(variables.pop("add_generation_prompt", False))
        system = [{"role": "system", "content": prompt}] if prompt else []
        messages = [*system, {"role": "user", "content": text}]
        return self._text.tokenize(Chat(messages, template_kwargs=variables, add_generation_prompt=opens_answer))

    def _prompt_length(self, prompt: str, add_special: bool) -> int:
        """Count a prompt's tokens, without the end token that the tokenizer may add."""
        token_ids = self._encode("", prompt, add_special)
        has_end_token = token_ids and token_ids[-1] in self._text.tokenizer.special_ids
        return len(token_ids) - 1 if has_end_token else len(token_ids)


def longest_first_order(requests: Sequence[EngineRequest]) -> list[int]:
    """Return the order in which to run a call's inputs, so that those of one step are of like length."""
    return sorted(range(len(requests)), key=lambda place: -len(requests[place].prompt_token_ids))
