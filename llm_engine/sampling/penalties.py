"""This module applies the repetition, frequency and presence penalties."""

import copy
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from llm_engine.sampling.selection import Floats
from llm_engine.spec.sampling import Sampling

MAX_SCORE = 1e37
"""Scores are clipped to this, so that the difference of any two is a finite float32."""


class Penalties:
    """This class counts the tokens of one sample, and lowers the scores of those that have appeared."""

    def __init__(self, sampling: Sampling, token_ids: Sequence[int], prompt_len: int) -> None:
        self._sampling = sampling
        ids, places = np.unique(np.asarray(token_ids, dtype=np.int32), return_inverse=True)
        self._places = {token_id: place for place, token_id in enumerate(ids.tolist())}
        self._table = np.zeros((2 * len(ids) + 1, 2), np.int32)  # It has spare rows for the tokens to come.
        self._table[: len(ids), 0] = ids
        self._table[: len(ids), 1] = np.bincount(places[prompt_len:], minlength=len(ids))

    @property
    def seen(self) -> NDArray[np.int32]:
        """Return [distinct tokens, 2]: each id of the prompt or the output, and how often the output has it."""
        return self._table[: len(self._places)]

    @staticmethod
    def wanted(sampling: Sampling) -> bool:
        """Tell whether any penalty is set."""
        return (sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty) != (1, 0, 0)

    def fork(self) -> "Penalties":
        """Return a copy that counts on by itself."""
        fork = copy.copy(self)
        fork._places, fork._table = self._places.copy(), self._table.copy()
        return fork

    def advance(self, token_id: int) -> None:
        """Count one more output token."""
        place = self._places.get(token_id)
        if place is None:
            place = self._places[token_id] = len(self._places)
            if place == len(self._table):
                self._table = np.concatenate([self._table, np.zeros_like(self._table)])
            self._table[place, 0] = token_id
        self._table[place, 1] += 1

    def apply(self, scores: Floats) -> None:
        """Penalise a row of scores in place."""
        sampling, (ids, counts) = self._sampling, self.seen.T
        values = scores[ids].astype(np.float64)
        with np.errstate(over="ignore", under="ignore"):
            values = np.where(values > 0, values / sampling.repetition_penalty, values * sampling.repetition_penalty)
            values = values.clip(-MAX_SCORE, MAX_SCORE)
            values -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
            scores[ids] = values.clip(-MAX_SCORE, MAX_SCORE)
