"""This module compiles grammars and computes their token masks. It imports llguidance when it first needs it."""

from __future__ import annotations

import copy
import json
import textwrap
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import numpy as np

from llm_engine.frontend.grammar.bounds import Allowed, Bounds
from llm_engine.frontend.grammar.build import Grammar
from llm_engine.frontend.grammar.text_matcher import TextMatcher
from llm_engine.spec.config import EngineConfig
from llm_engine.spec.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

CACHED_GRAMMARS = 32
# The budget is counted in the parser's Earley items and not in time, so a grammar fails at the same token on any host.
REQUEST_ITEMS = 400_000  # The samples of a request share these for each token.
SAMPLE_ITEMS = 50_000  # One sample may use no more than this, which is llguidance's default.
DRAFT_CPU_S = 0.01  # The masks of one draft end here, so that a slow grammar's next mask is not held up.


class Compiled(NamedTuple):
    """This is a grammar with llguidance's matcher at its start."""

    grammar: Grammar
    start: LLMatcher
    is_fallback: bool


class GrammarCompiler:
    """The compiler keeps the model's vocabulary in llguidance's form, and the grammars that were last used."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.compile = lru_cache(CACHED_GRAMMARS)(self._compile)

    @cached_property
    def tokenizer(self) -> LLTokenizer:
        """Load the vocabulary. llguidance holds the GIL throughout, which takes half a second or more."""
        from llguidance import LLTokenizer

        from llm_engine.frontend.tokenizer import tokenizer_json

        if not self.config.eos_token_ids:
            raise RequestError("invalid_request", "this model cannot follow a grammar: it has no end token")
        try:
            return LLTokenizer(tokenizer_json(self.config), None, list(self.config.eos_token_ids))
        except ValueError as error:
            raise RequestError("invalid_request", f"this model cannot follow a grammar: {error}") from None

    def _compile(self, text: str, max_items: int) -> Compiled:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(step_max_items=max_items, verbose_errors=False)
        grammar = msgspec.convert(json.loads(text), Grammar)
        for parts in filter(None, (grammar.grammars, grammar.fallback)):
            matcher = LLMatcher(self.tokenizer, json.dumps({"grammars": parts}), log_level=0, limits=limits)
            if not matcher.is_error():
                start = TextMatcher(matcher, grammar.text, self.tokenizer) if grammar.text else matcher
                return Compiled(grammar, start, parts is grammar.fallback)
        cause = textwrap.shorten(matcher.get_error(), 400)
        raise RequestError("invalid_request", f"the grammar is not valid or cannot be enforced: {cause}")


class GrammarMatcher:
    """A matcher follows the `n` samples of one request through its grammar. Its methods raise RequestError."""

    def __init__(self, compiler: GrammarCompiler, grammar: str, n: int = 1) -> None:
        self._config, self._tokenizer = compiler.config, compiler.tokenizer
        self._max_items = min(SAMPLE_ITEMS, REQUEST_ITEMS // n)
        self._grammar, self._start, self.is_fallback = compiler.compile(grammar, self._max_items)
        self._samples: dict[int, tuple[LLMatcher, Bounds]] = {}
        self._only_tokens: dict[int, int | None] = {}  # for each sample: the token that its last mask allowed alone
        self.positions = [0] * n  # This is the number of tokens that each sample has consumed.

    def next_mask(self, sample: int, token_ids: Sequence[int]) -> bytes:
        """Consume a sample's new tokens, and return one bit for each token of the vocabulary, lowest bit first.

        At least one token is allowed. The end tokens are allowed exactly when the text is complete.
        """
        if sample not in self._samples:
            self._samples[sample] = self._start.deep_copy(), Bounds(self._grammar, self._tokenizer)
        self.positions[sample] += len(token_ids)
        allowed = self._allowed_after(*self._samples[sample], token_ids)
        self._only_tokens[sample] = int(allowed.argmax()) if np.count_nonzero(allowed) == 1 else None
        return np.packbits(allowed, bitorder="little").tobytes()

    def forced_tokens(self, sample: int) -> tuple[int, ...]:
        """Return the tokens that must come next, from the one that the sample's last mask allowed alone."""
        if (only := self._only_tokens[sample]) is None or only in self._config.eos_token_ids:
            return ()
        forced = self._samples[sample][0].compute_ff_tokens()
        return tuple(forced) if forced[:1] == [only] else (only,)

    def draft_masks(self, sample: int, token_ids: Sequence[int]) -> Iterator[bytes]:
        """Yield the mask after each token of a draft, as far as the grammar follows it. The sample stays as it is."""
        if sample not in self._samples:
            return
        (matcher, bounds), until_s = self._samples[sample], time.thread_time() + DRAFT_CPU_S
        matcher, bounds = matcher.deep_copy(), copy.deepcopy(bounds, {id(self._tokenizer): self._tokenizer})
        with suppress(RequestError):
            for token_id in token_ids:
                yield np.packbits(self._allowed_after(matcher, bounds, [token_id]), bitorder="little").tobytes()
                if time.thread_time() > until_s:
                    return

    def _allowed_after(self, matcher: LLMatcher, bounds: Bounds, token_ids: Sequence[int]) -> Allowed:
        end_ids = list(self._config.eos_token_ids)
        if not all(token_id in end_ids or matcher.consume_token(token_id) for token_id in token_ids):
            raise self._failure(matcher)
        for token_id in token_ids:
            bounds.advance(token_id)
        bits = np.frombuffer(matcher.compute_bitmask(), dtype=np.uint8)
        # `count` also bars the ids that the model has beyond its tokenizer's.
        allowed = np.unpackbits(bits, count=self._config.vocab_size, bitorder="little")
        allowed[end_ids] = matcher.is_accepting()
        if matcher.is_error() or not allowed.view(bool).any():
            raise self._failure(matcher)
        bounds.narrow(allowed)
        return allowed

    def _failure(self, matcher: LLMatcher) -> RequestError:
        cause = matcher.get_error().partition("\n")[0]
        if "Too many items" in cause:
            remedy = "simplify it" if self._max_items == SAMPLE_ITEMS else "simplify it, or lower n"
            return RequestError("grammar_failed", f"the grammar takes too much work for each token; {remedy}")
        if not cause or cause.startswith("NoExtension"):
            cause = "no token can continue it"
        return RequestError("grammar_failed", f"the grammar cannot be followed ({cause}); simplify it")
