"""Bounds narrow a grammar's mask where a grammar cannot count: the tokens of reasoning, and a number's digits.

Each follows from a sample's tokens alone, so a sample that moves to another worker gets the same masks.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from llm_engine.text.grammar.build import Grammar, ThinkingBudget

if TYPE_CHECKING:
    from llguidance import LLTokenizer

MAX_DIGITS = 20  # This is enough for any 64-bit integer, and for every digit of a float.
_FULL_NUMBER = re.compile(rb"(\d{%d}|\d[eE][+-]?\d{3,})\Z" % MAX_DIGITS)

Allowed = NDArray[np.uint8]  # [vocab], 1 for a token that may come next


class NumberBound:
    """Ends a JSON number's run of digits once it is long enough, if the grammar lets it end."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer, self._tail = tokenizer, b""

    def advance(self, token_id: int, token_bytes: bytes) -> None:
        self._tail = (self._tail + token_bytes)[-MAX_DIGITS:]

    def narrow(self, allowed: Allowed) -> None:
        # A quote may follow the digits of a string or of free text, and never those of a number.
        if _FULL_NUMBER.search(self._tail) and not allowed[self._tokenizer.greedy_tokenize('"')].any():
            ids = allowed.nonzero()[0].tolist()
            digits = [each for each in ids if self._tokenizer.decode_bytes([each])[:1].isdigit()]
            if len(digits) < len(ids):
                allowed[digits] = 0


class ThinkingBound:
    """Allows only the tokens of the reasoning's closer, once the reasoning has used its budget."""

    def __init__(self, budget: ThinkingBudget) -> None:
        self._budget, self._parser = budget, budget.reasoning.parser()
        self._num_thought = self._num_forced = 0  # tokens of the reasoning, and of its closer

    def advance(self, token_id: int, token_bytes: bytes) -> None:
        if self._parser.thinking:
            closing = self._num_thought >= self._budget.tokens and token_id == self._next_closer_id
            self._num_thought += 1
            self._num_forced = self._num_forced + 1 if closing else 0
        self._parser.parse(token_bytes.decode(errors="replace"), last=False)

    @property
    def _next_closer_id(self) -> int:
        return self._budget.closer_ids[self._num_forced % len(self._budget.closer_ids)]

    def narrow(self, allowed: Allowed) -> None:
        # The grammar bars the closer only within a character, which the model may then finish.
        if self._parser.thinking and self._num_thought >= self._budget.tokens and allowed[self._next_closer_id]:
            allowed[:] = 0
            allowed[self._next_closer_id] = 1


def new_bounds(grammar: Grammar, tokenizer: LLTokenizer) -> list[NumberBound | ThinkingBound]:
    """Return the bounds that a grammar asks for, for one sample."""
    bounds: list[NumberBound | ThinkingBound] = [NumberBound(tokenizer)] if grammar.bounds_numbers else []
    if grammar.thinking:
        bounds.append(ThinkingBound(grammar.thinking))
    return bounds
