"""This module turns a request for embeddings into engine requests, and the engine's vectors into the answer."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from llm_engine.config import EngineConfig
from llm_engine.spec.errors import RequestError
from llm_engine.spec.pooling import Pooling
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from llm_engine.text import limits, params
from llm_engine.text.processor import TextProcessor
from llm_engine.text.request import Chat, EmbeddingRequest

Vector = NDArray[np.float32]


class EmbeddingProcessor:
    """The processor validates and tokenizes requests for embeddings. It refuses with RequestError."""

    def __init__(self, config: EngineConfig, text: TextProcessor) -> None:
        self._config, self._text = config, text

    @property
    def pooling(self) -> Pooling:
        if self._config.pooling is None:
            message = (
                f"{self._config.model} generates text, and gives no embeddings; "
                "serve an embedding model, such as Qwen/Qwen3-Embedding-0.6B"
            )
            raise RequestError("invalid_request", message, "model")
        return self._config.pooling

    def prepare(self, request: EmbeddingRequest) -> list[EngineRequest]:
        """Return an engine request for each input."""
        pooling, prompt = self.pooling, self._prompt(request.prompt_name)
        if request.dimensions is not None:
            params.integer(request.dimensions, "dimensions", 1, pooling.dimensions)
        params.integer(request.priority, "priority", -limits.MAX_PRIORITY, limits.MAX_PRIORITY)
        limits.check_count(len(request.cache_salt), limits.MAX_LABEL_CHARS, "characters", "cache_salt")
        limits.check_unicode(request.cache_salt, "cache_salt")
        if not request.inputs:
            raise RequestError("invalid_request", "input is empty; send at least one text", "input")
        special, kept = request.add_special_tokens is not False, self._kept_tokens(request.truncate_prompt_tokens)
        unpooled = 0 if pooling.include_prompt or not prompt else self._prompt_length(prompt, special)
        adapter, prepared = self._text.models.adapter_id(request.model), []
        for place, given in enumerate(request.inputs):
            try:
                token_ids = self._token_ids(given, prompt, special, kept)
            except RequestError as error:
                raise RequestError(error.code, f"input {place}: {error}", "input") from None
            last = len(token_ids) - 1
            first_pooled = last if pooling.modes == ("lasttoken",) else unpooled if isinstance(given, str) else 0
            prepared.append(
                EngineRequest(
                    "",
                    token_ids,
                    Sampling(max_tokens=0),
                    cache_salt=request.cache_salt,
                    priority=request.priority,
                    adapter=adapter,
                    pool_from=min(first_pooled, last),
                )
            )
        return prepared

    def vector(self, embedding: bytes, dimensions: int | None) -> Vector:
        """Return the first `dimensions` values of an engine's vector, of length 1 again if the model normalizes."""
        whole = np.frombuffer(embedding, "<f4")
        vector = whole[: dimensions or self.pooling.dimensions].copy()
        if len(vector) < len(whole) and self.pooling.normalizes:
            vector /= max(np.sqrt(np.square(vector, dtype=np.float64).sum()), 1e-12)
        return vector

    def _token_ids(self, given: object, prompt: str, special: bool, kept: int | None) -> list[int]:
        """Return the ids that run for an input. If it has more than `kept`, the end of its text is cut off."""
        if not isinstance(given, str | Sequence | np.ndarray) or isinstance(given, bytes):
            raise RequestError("invalid_request", "each input must be a text or a list of token ids")
        if not len(given):
            raise RequestError("invalid_request", "it is empty; send some text, or at least one token")
        if not isinstance(given, str):
            return self._fitting(list(given[:kept]))
        limits.check_unicode(given, "it")
        # Only as much of a long text is tokenized as shows that it is too long.
        while self._text.tokenizer.surely_exceeds(half := given[: len(given) // 2], self._config.max_model_len):
            given = half
        token_ids = self._encode(given, prompt, special)
        if kept and len(token_ids) > kept:
            # What follows every text stays, since a model that pools its last token expects an end token there.
            backwards = zip(*(reversed(self._encode(text, prompt, special)) for text in "a1"), strict=False)
            ending = [ids[0] for ids in takewhile(lambda ids: ids[0] == ids[1], backwards)][:kept][::-1]
            token_ids = [*token_ids[: kept - len(ending)], *ending]
        return self._fitting(token_ids)

    def _fitting(self, token_ids: Sequence[int]) -> list[int]:
        if len(token_ids) > (limit := self._config.max_model_len):
            message = f"it has more than the limit of {limit:,} tokens; shorten it, or set truncate_prompt_tokens to -1"
            raise RequestError("context_length_exceeded", message)
        if not len(token_ids):
            raise RequestError("invalid_request", "it has no tokens; send some text")
        return params.token_ids(token_ids, self._config, "input")

    def _encode(self, text: str, prompt: str, special: bool) -> list[int]:
        """Tokenize a text behind its prompt, as sentence-transformers does."""
        if self.pooling.lower_case:
            text, prompt = text.lower(), prompt.lower()
        if self.pooling.chat_template_kwargs is None:
            return self._text.tokenizer.encode(prompt + text, special)
        variables = dict(self.pooling.chat_template_kwargs)
        opens_answer = bool(variables.pop("add_generation_prompt", False))
        messages = [{"role": "system", "content": prompt}] * bool(prompt) + [{"role": "user", "content": text}]
        return self._text.tokenize(Chat(messages, template_kwargs=variables, add_generation_prompt=opens_answer))

    def _prompt_length(self, prompt: str, special: bool) -> int:
        """Count a prompt's tokens, without the end token that the tokenizer may add."""
        token_ids = self._encode("", prompt, special)
        return len(token_ids) - (not self._text.tokenizer.special_ids.isdisjoint(token_ids[-1:]))

    def _kept_tokens(self, asked: int | None) -> int | None:
        """Return to how many tokens a longer input is cut, or None if it is refused."""
        longest = self._config.max_model_len
        if asked is None or asked == -1:
            return asked and longest
        return params.integer(asked, "truncate_prompt_tokens", 1, longest, "truncate_prompt_tokens, unless it is -1,")

    def _prompt(self, name: str | None) -> str:
        prompts = self.pooling.prompts
        if name is not None and name not in prompts:
            known = f"choose from {', '.join(prompts)}" if prompts else "it has none, so leave prompt_name out"
            raise RequestError("invalid_request", f"the model has no prompt {name!r:.80}; {known}", "prompt_name")
        return self.pooling.default_prompt if name is None else prompts[name]
