"""A cursor follows one sample through the strictest form of its grammar that stays within llguidance's limits.

The form must follow from the tokens alone, or a request would get other tokens on another route. But all copies of a
matcher share one lexer, whose work depends on what it has done before, and which breaks for all at a limit. So
the shared lexer only ever gives masks, under a low limit. Whether a form exceeds them is decided by a lexer of the
sample's own, which goes through its tokens from the start.
"""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from llm_engine.text.grammar.bounds import new_bounds
from llm_engine.text.grammar.build import Grammar
from llm_engine.text.grammar.text_matcher import TextMatcher

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# A lexer may work this much on one mask. The first is llguidance's default.
SHARED_LEXER_FUEL, OWN_LEXER_FUEL = 200_000, 1_000_000
OVER_A_LIMIT = re.compile("Too many items|Current row has|lexer error")


class SampleLimits(NamedTuple):
    """What one sample may use. Nothing is counted in time, so a grammar does the same on any host."""

    items: int  # the parser's Earley items, for each token
    lexer_states: int


class CompiledGrammar:
    """One form of a grammar. Its matchers are in error if it does not compile."""

    def __init__(self, grammar: Grammar, tokenizer: LLTokenizer, limits: SampleLimits) -> None:
        self.grammar, self.tokenizer, self._limits = grammar, tokenizer, limits
        self.looser_grammar = grammar.looser()
        self._shared: LLMatcher | TextMatcher | None = None

    @cached_property
    def looser(self) -> CompiledGrammar | None:
        return CompiledGrammar(self.looser_grammar, self.tokenizer, self._limits) if self.looser_grammar else None

    def shared_matcher(self) -> LLMatcher | TextMatcher:
        self._shared = self._shared or self._compile(SHARED_LEXER_FUEL)
        return self._shared.deep_copy()

    def own_matcher(self) -> LLMatcher | TextMatcher:
        return self._compile(OWN_LEXER_FUEL)

    def forget_shared(self) -> None:
        self._shared = None

    def _compile(self, fuel: int) -> LLMatcher | TextMatcher:
        from llguidance import LLMatcher, LLParserLimits

        items, states = self._limits
        limits = LLParserLimits(
            step_lexer_fuel=fuel, step_max_items=items, max_lexer_states=states, verbose_errors=False
        )
        matcher = LLMatcher(self.tokenizer, json.dumps({"grammars": self.grammar.grammars}), log_level=0, limits=limits)
        rules = None if matcher.is_error() else self.grammar.text
        return TextMatcher(matcher, rules, self.tokenizer) if rules else matcher


class Cursor:
    """Where one sample stands in its grammar. Its `matcher` is in error once it cannot go on."""

    def __init__(self, compiled: CompiledGrammar) -> None:
        self.matcher, self.bounds = compiled.shared_matcher(), new_bounds(compiled.grammar, compiled.tokenizer)
        self._compiled = compiled
        self._has_own_lexer = self._is_draft = False
        self._token_ids: list[int] = []
        self._position = 0  # The matcher has consumed this many of them.
        self._form_start = 0  # This form has applied from this position on.
        self._first_unmasked = 0  # the first position whose mask the matcher has not computed

    def for_draft(self) -> Cursor | None:
        """Return a copy that only tries tokens. There is none beside a sample's own lexer, which it would change."""
        if self._has_own_lexer:
            return None
        clone, tokenizer = copy.copy(self), self._compiled.tokenizer
        clone.matcher = self.matcher.deep_copy()
        clone.bounds = copy.deepcopy(self.bounds, {id(tokenizer): tokenizer})  # The tokenizer stays shared.
        clone._token_ids, clone._is_draft = self._token_ids.copy(), True
        return clone

    def advance(self, token_ids: Sequence[int]) -> bytes:
        """Consume tokens, and return llguidance's mask for the next one."""
        self._token_ids += token_ids
        for bound in self.bounds:
            for token_id in token_ids:
                bound.advance(token_id, self._compiled.tokenizer.decode_bytes([token_id]))
        mask = self._catch_up()
        while self.matcher.is_error() and self._start_over():
            mask = self._catch_up()
        return mask

    def _catch_up(self) -> bytes:
        for token_id in self._token_ids[self._position :]:
            # A mask that nobody asks for may be the one that exceeds a limit, as it would have on another route.
            if self._compiled.looser_grammar and self._position >= self._first_unmasked:
                self.matcher.compute_bitmask()
            if not self.matcher.consume_token(token_id):
                return b""
            self._position += 1
        self._first_unmasked = self._position + 1
        return self.matcher.compute_bitmask()

    def _start_over(self) -> bool:
        """Take a new matcher in place of one that is in error, and tell whether there was one left to try."""
        if self._is_draft:
            return False
        is_catching_up = self._position < self._form_start  # A looser form may not compile, or not take the tokens.
        is_over_limit = OVER_A_LIMIT.search(self.matcher.get_error())
        if not self._has_own_lexer:  # A lexer that is broken may also just refuse a token.
            self._compiled.forget_shared()
            self.matcher, self._has_own_lexer = self._compiled.own_matcher(), True
        elif (is_over_limit or is_catching_up) and (looser := self._compiled.looser):
            self._compiled, self._form_start = looser, max(self._form_start, self._position)
            self.matcher, self._has_own_lexer = looser.shared_matcher(), False
        else:
            return False
        self._position, self._first_unmasked = 0, self._form_start
        return True
