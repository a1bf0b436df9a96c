"""The repetition, frequency and presence penalties."""

import copy
from array import array
from collections.abc import Sequence

import numpy as np

from llm_engine.sampling.selection import Floats
from llm_engine.spec.sampling import Sampling

MAX_SCORE = 1e37  # Scores are clipped to this, so that the difference of any two is a finite float32.


class Penalties:
    """The token counts of one sample, by which the scores of tokens that have appeared are lowered."""

    def __init__(self, sampling: Sampling, token_ids: Sequence[int], prompt_len: int) -> None:
        self._sampling = sampling
        ids, inverse = np.unique(np.asarray(token_ids, dtype=np.int32), return_inverse=True)
        counts = np.bincount(inverse[prompt_len:], minlength=len(ids))
        # Pairs of int32: each id of the prompt or the output, and how often the output has it.
        self.seen = array("i", np.stack([ids, counts], axis=1, dtype=np.int32).tobytes())
        self._count_index = {token_id: 2 * pair + 1 for pair, token_id in enumerate(ids.tolist())}  # in `seen`

    def fork(self) -> "Penalties":
        """Return a copy that counts independently."""
        fork = copy.copy(self)
        fork._count_index = self._count_index.copy()
        fork.seen = self.seen[:]
        return fork

    def advance(self, token_id: int) -> None:
        """Count one more output token."""
        if token_id not in self._count_index:
            self._count_index[token_id] = len(self.seen) + 1
            self.seen.extend((token_id, 0))
        self.seen[self._count_index[token_id]] += 1

    def apply(self, scores: Floats) -> None:
        """Penalise a row of scores in place."""
        sampling = self._sampling
        ids, counts = np.array(self.seen).reshape(-1, 2).T
        values = scores[ids].astype(np.float64)
        with np.errstate(over="ignore", under="ignore"):
            values = np.where(values > 0, values / sampling.repetition_penalty, values * sampling.repetition_penalty)
            values = values.clip(-MAX_SCORE, MAX_SCORE)
            values -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
            scores[ids] = values.clip(-MAX_SCORE, MAX_SCORE)
