"""Compiled grammars and their token masks. llguidance is imported when it is first needed."""

from __future__ import annotations

import textwrap
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np

from llm_engine.config import EngineConfig
from llm_engine.spec.errors import RequestError
from llm_engine.text.grammar.bounds import Allowed
from llm_engine.text.grammar.build import Grammar
from llm_engine.text.grammar.cursor import OVER_A_LIMIT, CompiledGrammar, Cursor, SampleLimits

if TYPE_CHECKING:
    from llguidance import LLTokenizer

CACHED_GRAMMARS = 32
REQUEST_ITEMS = 400_000  # Earley items for each token, which the samples of a request share
SAMPLE_ITEMS = 50_000  # One sample may use no more than this, which is llguidance's default.
REQUEST_LEXER_STATES = 250_000  # The samples share these too. Each state takes a kilobyte or two.
MIN_LEXER_STATES = 20_000
DRAFT_CPU_S = 0.01  # The masks of one draft end here, so that a slow grammar's next mask is not held up.


class GrammarCompiler:
    """The model's vocabulary in llguidance's form, and a cache of the grammars that were last used."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.compile = lru_cache(CACHED_GRAMMARS)(self._compile)

    @cached_property
    def tokenizer(self) -> LLTokenizer:
        """Load the vocabulary. llguidance holds the GIL throughout, which takes half a second or more."""
        from llguidance import LLTokenizer

        from llm_engine.text.tokenizer import tokenizer_json

        if not self.config.eos_token_ids:
            raise RequestError("invalid_request", "this model cannot follow a grammar: it has no end token")
        try:
            return LLTokenizer(tokenizer_json(self.config), None, list(self.config.eos_token_ids))
        except ValueError as error:
            raise RequestError("invalid_request", f"this model cannot follow a grammar: {error}") from None

    def _compile(self, text: str, limits: SampleLimits) -> tuple[CompiledGrammar, bool]:
        """Return the strictest form of a grammar that compiles, and whether that is a looser one."""
        first = compiled = CompiledGrammar(Grammar.decode(text), self.tokenizer, limits)
        while cause := compiled.shared_matcher().get_error():
            # Any JSON is no remedy for a schema that nothing can satisfy.
            if ("Unsatisfiable" in cause and not compiled.grammar.fallback) or not compiled.looser:
                message = f"the grammar is not valid or cannot be enforced: {textwrap.shorten(cause, 400)}"
                raise RequestError("invalid_request", message)
            compiled = compiled.looser
        return compiled, compiled is not first


class GrammarMatcher:
    """Follows the `n` samples of one request through its grammar. Its methods raise RequestError."""

    def __init__(self, compiler: GrammarCompiler, grammar: str, n: int = 1) -> None:
        self._config = compiler.config
        limits = SampleLimits(min(SAMPLE_ITEMS, REQUEST_ITEMS // n), max(MIN_LEXER_STATES, REQUEST_LEXER_STATES // n))
        self._compiled, self.is_fallback = compiler.compile(grammar, limits)
        self._samples: dict[int, Cursor] = {}
        self._only_tokens: dict[int, int | None] = {}  # for each sample: the token that its last mask allowed alone
        self.positions = [0] * n  # the number of tokens that each sample has consumed

    def next_mask(self, sample: int, token_ids: Sequence[int]) -> bytes:
        """Consume a sample's new tokens, and return one bit for each token of the vocabulary, lowest bit first.

        At least one token is allowed. The end tokens are allowed exactly when the text is complete.
        """
        if sample not in self._samples:
            self._samples[sample] = Cursor(self._compiled)
        self.positions[sample] += len(token_ids)
        allowed = self._allowed_after(self._samples[sample], token_ids)
        self._only_tokens[sample] = int(allowed.argmax()) if np.count_nonzero(allowed) == 1 else None
        return np.packbits(allowed, bitorder="little").tobytes()

    def forced_tokens(self, sample: int) -> tuple[int, ...]:
        """Return the tokens that must come next, from the one that the sample's last mask allowed alone."""
        if (only := self._only_tokens[sample]) is None or only in self._config.eos_token_ids:
            return ()
        forced = self._samples[sample].matcher.compute_ff_tokens()
        return tuple(forced) if forced[:1] == [only] else (only,)

    def draft_masks(self, sample: int, token_ids: Sequence[int]) -> Iterator[bytes]:
        """Yield the mask after each token of a draft, as far as the grammar follows it. The sample stays as it is."""
        until_s = time.thread_time() + DRAFT_CPU_S
        if sample not in self._samples or not (drafted := self._samples[sample].for_draft()):
            return
        with suppress(RequestError):
            for token_id in token_ids:
                yield np.packbits(self._allowed_after(drafted, [token_id]), bitorder="little").tobytes()
                if time.thread_time() > until_s:
                    return

    def _allowed_after(self, cursor: Cursor, token_ids: Sequence[int]) -> Allowed:
        end_ids = list(self._config.eos_token_ids)
        bits = np.frombuffer(cursor.advance([each for each in token_ids if each not in end_ids]), dtype=np.uint8)
        if cursor.matcher.is_error():
            raise self._failure(cursor.matcher.get_error())
        # `count` also bars the ids that the model has beyond its tokenizer's.
        allowed = np.unpackbits(bits, count=self._config.vocab_size, bitorder="little")
        allowed[end_ids] = cursor.matcher.is_accepting()
        if not allowed.view(bool).any():
            raise self._failure("")
        for bound in cursor.bounds:
            bound.narrow(allowed)
        return allowed

    def _failure(self, error: str) -> RequestError:
        cause = error.partition("\n")[0]
        if OVER_A_LIMIT.search(cause):
            remedy = "simplify it" if len(self.positions) == 1 else "simplify it, or lower n"
            return RequestError("grammar_failed", f"the grammar takes too much work for each token; {remedy}")
        if not cause or cause.startswith("NoExtension"):
            cause = "no token can continue it"
        return RequestError("grammar_failed", f"the grammar cannot be followed ({cause}); simplify it")
