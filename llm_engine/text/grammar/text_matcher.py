"""A matcher that holds a chat's output to its grammar as the parsers will read it: as text, in which prose is free.

It does two things that llguidance cannot. A control token, such as `<tool_call>`, matches as its text, so a value may
hold one. And the grammar of a call applies only from where a whole opening stands outside quoted code.
"""

from __future__ import annotations

import codecs
import copy
import re
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from llm_engine.text.reasoning import Reasoning
from llm_engine.text.scanners import OpeningScanner

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

UNCONSTRAINED = "unconstrained"  # A grammar gives up on the rest of an answer by capturing a lexeme under this name.
_NEEDS_ESCAPE = re.compile(r"""["'\\\x00-\x1f]""")


class Prose(msgspec.Struct, frozen=True):
    """The regexes that find calls in an answer of free text. The grammar applies only to those calls."""

    opening: str
    opening_at_start: str
    resumes: bool  # Text and more calls may follow the calls.


class TextRules(msgspec.Struct, frozen=True):
    """How the text of an output is divided between the grammar and prose."""

    markers: tuple[str, ...]
    reasoning: Reasoning | None
    structured: bool  # The answer may be a structured output, which loses no token to `skip_special_tokens`.
    prose: Prose | None = None


class _ControlTokens(NamedTuple):
    """The tokens that no text of a grammar matches, without the end tokens."""

    ids: frozenset[int]
    plain_bits: NDArray[np.uint8]  # those that a quoted string takes as they are, of which there may be thousands
    plain_probe: list[int]  # A place that takes this text takes each plain token.
    other_ids: frozenset[int]
    free_text: LLMatcher


@cache
def _control_tokens(tokenizer: LLTokenizer) -> _ControlTokens:
    from llguidance import LLMatcher

    ids = frozenset(filter(tokenizer.is_special_token, range(tokenizer.vocab_size))).difference(tokenizer.eos_tokens)
    texts = {token_id: tokenizer.decode_str([token_id]) for token_id in ids}
    plain = {token_id: text for token_id, text in texts.items() if not _NEEDS_ESCAPE.search(text)}
    probe = max(sorted(plain.values()), key=len, default="") + "".join(sorted(set("".join(plain.values()))))
    free_text = LLMatcher(tokenizer, "start: /(?s:.*)/", log_level=0)
    is_plain = np.zeros(len(free_text.compute_bitmask()) * 8, np.uint8)
    is_plain[list(plain)] = 1
    plain_bits = np.packbits(is_plain, bitorder="little")
    return _ControlTokens(ids, plain_bits, tokenizer.greedy_tokenize(probe), ids.difference(plain), free_text)


class TextMatcher:
    """A wrapper with the methods of an `LLMatcher`. Its state follows from the tokens alone."""

    def __init__(self, start: LLMatcher, rules: TextRules, tokenizer: LLTokenizer) -> None:
        self._start, self._rules, self._tokenizer = start, rules, tokenizer
        self._control = _control_tokens(tokenizer)
        marker_ids = {token_id for marker in rules.markers for token_id in tokenizer.tokenize_str(marker)}
        tried_alone = marker_ids & self._control.ids  # Each mask tests the text of each of these tokens.
        if not rules.structured:
            tried_alone |= self._control.other_ids
        self._spellings = {token_id: self._spelling(token_id) for token_id in tried_alone}
        self._reasoning = rules.reasoning.parser() if rules.reasoning else None
        self._scanner: OpeningScanner | None = None  # This looks for a call, in prose.
        self._partial_char = b""  # the first bytes of a character that the next token goes on with
        self._matcher, self._is_free = start.deep_copy(), False
        if rules.prose:
            self._begin_prose(rules.prose)

    def deep_copy(self) -> TextMatcher:
        clone = copy.copy(self)
        clone._matcher = self._matcher.deep_copy()
        clone._reasoning, clone._scanner = copy.deepcopy((self._reasoning, self._scanner))
        return clone

    def consume_token(self, token_id: int) -> bool:
        if not self._matcher.consume_tokens(self._spelling(token_id)):
            return False
        data = self._partial_char + self._tokenizer.decode_bytes([token_id])
        answer, num_decoded = codecs.utf_8_decode(data, "replace", False)
        self._partial_char = data[num_decoded:]
        prose = self._rules.prose
        if self._reasoning:
            was_thinking = self._reasoning.thinking
            _, answer = self._reasoning.parse(answer, last=False)
            if was_thinking and self._reasoning.skipped_closer and not prose:
                self._begin_call(self._empty_reasoning() + answer)
        if self._scanner:
            _, opening, rest = self._scanner.scan(answer)
            if opening:
                self._begin_call(opening + rest)
        if not self._is_free:
            if self._matcher.get_capture(UNCONSTRAINED) is not None:
                self._set_free()
            elif prose and prose.resumes and self._matcher.is_accepting():
                self._begin_prose(prose, answer)
        return True

    def compute_bitmask(self) -> bytes:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8).copy()
        is_thinking = self._reasoning and self._reasoning.thinking
        if (is_thinking or not self._rules.structured) and self._accepts(self._control.plain_probe):
            bits |= self._control.plain_bits
        for token_id, spelling in self._spellings.items():
            byte, bit = token_id // 8, np.uint8(1 << token_id % 8)
            bits[byte] = bits[byte] | bit if self._accepts(spelling) else bits[byte] & ~bit
        return bits.tobytes()

    def compute_ff_tokens(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def is_accepting(self) -> bool:
        return self._matcher.is_accepting()

    def is_error(self) -> bool:
        return self._matcher.is_error()

    def get_error(self) -> str:
        return self._matcher.get_error()

    def _begin_prose(self, prose: Prose, end_of_call: str = "") -> None:
        """Look for the next call. The token that ended the last one may also begin it."""
        self._set_free()
        self._scanner = OpeningScanner(prose.opening, prose.opening_at_start)
        self._scanner.scan(end_of_call[len(end_of_call.rstrip("<[; \n")) :])

    def _begin_call(self, text: str) -> None:
        """Apply the grammar from the start of `text`. A call that has already left the grammar stays as it is."""
        token_ids = self._tokenizer.greedy_tokenize(text) + self._tokenizer.tokenize_bytes(self._partial_char)
        self._matcher, self._scanner, self._is_free = self._start.deep_copy(), None, False
        if self._matcher.try_consume_tokens(token_ids) < len(token_ids):
            self._matcher.compute_bitmask()  # This shows whether it was a limit of llguidance that stopped it.
            if not self._matcher.is_error():
                self._set_free()

    def _set_free(self) -> None:
        self._matcher, self._is_free = self._control.free_text.deep_copy(), True

    def _empty_reasoning(self) -> str:
        """Return the text that takes the grammar past the reasoning."""
        reasoning = self._rules.reasoning
        assert reasoning
        return ("" if reasoning.opened else reasoning.format.opener) + reasoning.format.closer

    def _spelling(self, token_id: int) -> list[int]:
        if token_id not in self._control.ids:
            return [token_id]
        return self._tokenizer.greedy_tokenize(self._tokenizer.decode_str([token_id]))

    def _accepts(self, token_ids: list[int]) -> bool:
        return not self._matcher.is_error() and self._matcher.validate_tokens(token_ids) == len(token_ids)
