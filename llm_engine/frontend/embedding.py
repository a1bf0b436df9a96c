"""This module turns a request for embeddings into engine requests, and the engine's vectors into the answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm_engine.frontend import limits, params
from llm_engine.frontend.processor import TextProcessor
from llm_engine.spec.config import EngineConfig
from llm_engine.spec.errors import RequestError
from llm_engine.spec.pooling import Pooling
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling

Input = str | Sequence[int]
Vector = NDArray[np.float32]


@dataclass(frozen=True)
class EmbeddingRequest:
    """This asks for one vector for each input, which is a text or token ids. It has not been validated."""

    inputs: Sequence[Input]
    dimensions: int | None = None
    prompt_name: str | None = None  # one of the checkpoint's prompts, such as "query"
    truncate_prompt_tokens: int | None = None  # -1 is the model's length
    add_special_tokens: bool | None = None
    cache_salt: str = ""
    priority: int = 0
    model: str = ""  # as in `Request`


def split_inputs(given: Any) -> list[Input]:
    """Return the inputs in OpenAI's `input`, which is one text, one list of token ids, or a list of either."""
    if isinstance(given, str):
        return [given]
    items = list(given)
    return items if not items or isinstance(items[0], str | Sequence | np.ndarray) else [items]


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
        if request.dimensions is not None:
            params.integer(request.dimensions, "dimensions", 1, self.pooling.dimensions)
        prompt = self._prompt(request.prompt_name)
        params.integer(request.priority, "priority", -limits.MAX_PRIORITY, limits.MAX_PRIORITY)
        limits.check_count(len(request.cache_salt), limits.MAX_LABEL_CHARS, "characters", "cache_salt")
        limits.check_unicode(request.cache_salt, "cache_salt")
        if not request.inputs:
            raise RequestError("invalid_request", "input is empty; send at least one text", "input")
        adapter, prepared = self._text.models.adapter_id(request.model), []
        for each in request.inputs:
            token_ids = self._text.runnable_ids(
                prompt + each if isinstance(each, str) else each, request.add_special_tokens is not False, "input"
            )
            prepared.append(
                EngineRequest(
                    "",
                    token_ids,
                    Sampling(max_tokens=0),
                    cache_salt=request.cache_salt,
                    priority=request.priority,
                    adapter=adapter,
                    pool_from=len(token_ids) - 1 if self.pooling.modes == ("lasttoken",) else 0,
                )
            )
        return prepared

    def _prompt(self, name: str | None) -> str:
        prompts = self.pooling.prompts
        if name is not None and name not in prompts:
            known = f"choose from {', '.join(prompts)}" if prompts else "it has none, so leave prompt_name out"
            raise RequestError("invalid_request", f"the model has no prompt {name!r:.80}; {known}", "prompt_name")
        return self.pooling.default_prompt if name is None else prompts[name]

    def vector(self, embedding: bytes, dimensions: int | None) -> Vector:
        """Return the first `dimensions` values of an engine's vector, of length 1 again if the model normalizes."""
        vector = np.frombuffer(embedding, "<f4")[:dimensions].copy()
        if len(vector) < self.pooling.dimensions and self.pooling.normalizes:
            vector /= max(np.sqrt(np.square(vector, dtype=np.float64).sum()), 1e-12)
        return vector
