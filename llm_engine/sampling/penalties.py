"""This module applies the repetition, frequency and presence penalties."""

from collections.abc import Sequence

import numpy as np

from llm_engine.sampling.selection import Floats
from llm_engine.spec.sampling import Sampling

MAX_SCORE = 1e37
"""Scores are clipped to this, so that the difference of any two is a finite float32."""


class Penalties:
    """This class counts the tokens of one sample, and lowers the scores of those that have appeared."""

    def __init__(self, sampling: Sampling, vocab_size: int, token_ids: Sequence[int], prompt_len: int) -> None:
        self._sampling = sampling
        ids = np.asarray(token_ids, dtype=np.intp)
        self._seen = np.zeros(vocab_size, dtype=bool)  # in the prompt or the output
        self._seen[ids] = True
        self._counts = np.zeros(vocab_size, dtype=np.int32)  # in the output
        np.add.at(self._counts, ids[prompt_len:], 1)

    @staticmethod
    def wanted(sampling: Sampling) -> bool:
        """Tell whether any penalty is set."""
        return (sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty) != (1, 0, 0)

    def advance(self, token_id: int) -> None:
        """Count one more output token."""
        self._seen[token_id] = True
        self._counts[token_id] += 1

    def apply(self, scores: Floats) -> None:
        """Penalise a row of scores in place."""
        sampling, ids = self._sampling, np.flatnonzero(self._seen)
        values, counts = scores[ids].astype(np.float64), self._counts[ids]
        with np.errstate(over="ignore", under="ignore"):
            values = np.where(values > 0, values / sampling.repetition_penalty, values * sampling.repetition_penalty)
            values = values.clip(-MAX_SCORE, MAX_SCORE)
            values -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
            scores[ids] = values.clip(-MAX_SCORE, MAX_SCORE)
