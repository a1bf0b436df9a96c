"""Compiled grammars, and which tokens each allows next. llguidance is imported when the first is compiled."""

from __future__ import annotations

import textwrap
import threading
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from llm_engine.spec.config import EngineConfig
from llm_engine.spec.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

CACHED_GRAMMARS = 128
# Masks are computed between steps, so a slow grammar delays every stream. It may use this much CPU time:
MASK_BURST_S = 0.5  # at once
MASK_TOKEN_S = 0.02  # for each token, in the long run


class Matcher:
    """A place in a grammar."""

    def __init__(self, matcher: LLMatcher, config: EngineConfig) -> None:
        self._matcher, self._config = matcher, config
        self._copying = threading.Lock()
        self._credit_s = MASK_BURST_S

    def after(self, token_ids: Sequence[int]) -> Matcher:
        """A matcher of its own, that has gone on by `token_ids`."""
        with self._copying:
            matcher = Matcher(self._matcher.deep_copy(), self._config)
        for token_id in token_ids:
            matcher.advance(token_id)
        return matcher

    def advance(self, token_id: int) -> None:
        if token_id not in self._config.eos_token_ids and not self._matcher.consume_token(token_id):
            raise self._failure()

    def allowed(self) -> NDArray[np.bool_]:
        """[vocab], with at least one token. The end tokens are allowed exactly when the text is complete."""
        started_s = time.thread_time()
        bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        self._credit_s = min(self._credit_s + MASK_TOKEN_S, MASK_BURST_S) - (time.thread_time() - started_s)
        if self._credit_s < 0:
            raise RequestError("grammar_failed", "the grammar takes too long for each token; simplify it")
        # `count` also bars the ids that the model has beyond its tokenizer's.
        allowed = np.unpackbits(bits, count=self._config.vocab_size, bitorder="little").view(bool)
        allowed[list(self._config.eos_token_ids)] = self._matcher.is_accepting()
        if self._matcher.is_error() or not allowed.any():
            raise self._failure()
        return allowed

    def _failure(self) -> RequestError:
        cause = self._matcher.get_error().partition("\n")[0]
        if not cause or cause.startswith("NoExtension"):
            cause = "no token can continue it"
        return RequestError("grammar_failed", f"the grammar cannot be followed ({cause}); simplify it")


class GrammarCompiler:
    """Thread-safe. `compile` keeps the grammars last used."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._tokenizer: LLTokenizer | None = None
        self._loading = threading.Lock()
        self.compile = lru_cache(CACHED_GRAMMARS)(self._compile)

    def tokenizer(self) -> LLTokenizer:
        from llguidance import LLTokenizer

        from llm_engine.frontend.tokenizer import tokenizer_json

        if not self._config.eos_token_ids:
            raise RequestError("invalid_request", "this model cannot follow a grammar: it has no end token")
        with self._loading:
            if self._tokenizer is None:
                try:
                    self._tokenizer = LLTokenizer(tokenizer_json(self._config), None, list(self._config.eos_token_ids))
                except ValueError as error:
                    raise RequestError("invalid_request", f"this model cannot follow a grammar: {error}") from None
            return self._tokenizer

    def _compile(self, grammar: str) -> Matcher:
        from llguidance import LLMatcher, LLParserLimits

        matcher = LLMatcher(self.tokenizer(), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if matcher.is_error():
            cause = textwrap.shorten(matcher.get_error(), 400)
            raise RequestError("invalid_request", f"the grammar is not valid or cannot be enforced: {cause}")
        return Matcher(matcher, self._config)
