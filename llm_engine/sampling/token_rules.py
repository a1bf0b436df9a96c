"""The tokens that a checkpoint's `TokenRules` bar or bias after a sample's tokens so far."""

import copy
from array import array
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Generic, TypeVar

import numpy as np

from llm_engine.spec.errors import RequestError
from llm_engine.spec.sampling import TokenRules

T = TypeVar("T")


class _ByPrefix(Generic[T]):
    """Values, each of which applies when a sequence ends with its prefix of tokens."""

    def __init__(self, entries: Iterable[tuple[tuple[int, ...], T]]) -> None:
        self._values: dict[tuple[int, ...], list[T]] = {}
        for prefix, value in entries:
            self._values.setdefault(prefix, []).append(value)
        self._lengths = sorted(set(map(len, self._values)))

    def after(self, token_ids: Sequence[int]) -> list[T]:
        count = len(token_ids)
        endings = (tuple(token_ids[count - length :]) for length in self._lengths if length <= count)
        return [value for ending in endings for value in self._values.get(ending, ())]


@lru_cache(maxsize=1)  # All of a worker's requests have the same rules.
def _tables(rules: TokenRules) -> tuple[_ByPrefix[int], _ByPrefix[tuple[int, float]]]:
    barred = _ByPrefix((ids[:-1], ids[-1]) for ids in rules.barred)
    return barred, _ByPrefix((ids[:-1], (ids[-1], bias)) for ids, bias in rules.biases)


class RuleState:
    """The prompt and the output of one sample, and what the rules say of its next token."""

    def __init__(self, rules: TokenRules, token_ids: Sequence[int]) -> None:
        self._rules = rules
        self._token_ids = array("i", token_ids)
        self._barred, self._biases = _tables(rules)

    def fork(self) -> "RuleState":
        """Return a copy that advances independently."""
        fork = copy.copy(self)
        fork._token_ids = self._token_ids[:]
        return fork

    def advance(self, token_id: int) -> None:
        self._token_ids.append(token_id)

    def barred_ids(self) -> list[int]:
        """Return the tokens that must not come next."""
        return self._barred.after(self._token_ids)

    def biases(self) -> dict[int, float]:
        """Return what is added to the scores of the next token, by id."""
        totals: dict[int, float] = {}
        for token_id, bias in self._biases.after(self._token_ids):
            totals[token_id] = totals.get(token_id, 0) + bias
        return totals

    def avoided_ids(self, generated: int) -> list[int]:
        """Return the tokens that come next only if no other can, since a grammar may need any start or repetition."""
        return [*(() if generated else self._rules.avoided_first), *self._ngram_endings()]

    def _ngram_endings(self) -> list[int]:
        """Return the tokens that would complete an n-gram for the second time."""
        size = self._rules.no_repeat_ngram_size
        if not 0 < size <= len(self._token_ids):
            return []
        token_ids = np.array(self._token_ids)
        ends = np.arange(size - 1, len(token_ids))
        for distance in range(1, size):
            ends = ends[token_ids[ends - distance] == token_ids[-distance]]
        return np.unique(token_ids[ends]).tolist()


def all_barred_error() -> RequestError:
    return RequestError(
        "grammar_failed", "the grammar allows only tokens that the model's generation config bars; change the grammar"
    )
