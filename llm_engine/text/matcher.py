"""Compiled grammars, and which tokens each allows next. llguidance is imported when the first is compiled."""

from __future__ import annotations

import threading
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


class Matcher:
    """A place in a grammar."""

    def __init__(self, matcher: LLMatcher, config: EngineConfig) -> None:
        self._matcher, self._config = matcher, config
        self._copying = threading.Lock()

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
        bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        allowed = np.unpackbits(bits, count=self._config.vocab_size, bitorder="little").view(bool)
        allowed[list(self._config.eos_token_ids)] = self._matcher.is_accepting()
        if self._matcher.is_error() or not allowed.any():
            raise self._failure()
        return allowed

    def _failure(self) -> RequestError:
        cause = self._matcher.get_error().partition("\n")[0] or "no token can continue it"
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

        from llm_engine.text.tokenizer import tokenizer_json

        with self._loading:
            if self._tokenizer is None:
                self._tokenizer = LLTokenizer(
                    tokenizer_json(self._config), self._config.vocab_size, list(self._config.eos_token_ids)
                )
            return self._tokenizer

    def _compile(self, grammar: str) -> Matcher:
        from llguidance import LLMatcher, LLParserLimits

        matcher = LLMatcher(self.tokenizer(), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if matcher.is_error():
            raise RequestError("invalid_request", f"the grammar is not valid: {matcher.get_error()}")
        return Matcher(matcher, self._config)
