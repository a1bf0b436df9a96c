"""A guess at a sequence's next tokens, and how likely the model is to agree."""

from collections.abc import Sequence
from typing import NamedTuple

MAX_DRAFT_TOKENS = 23  # With the sequence's own row, this fills two tiles of the widest linear kernel.


class Proposal(NamedTuple):
    """A draft that has not yet been cut to the length that pays."""

    token_ids: list[int]
    chances: list[float]  # for each token: the chance that it and all those before it are accepted


class AcceptanceRates:
    """For each kind of guess, how often such a guess has lately been right."""

    PRIOR_WEIGHT = 5  # A prior counts as this many guesses.
    MEMORY = 40  # A rate follows about this many of the last guesses.

    def __init__(self, priors: Sequence[float]) -> None:
        self.rates = list(priors)
        self._priors = priors
        self._weights = [self.PRIOR_WEIGHT] * len(priors)

    def record(self, kind: int, right: bool) -> None:
        self._weights[kind] = min(self._weights[kind] + 1, self.MEMORY)
        self.rates[kind] += (float(right) - self.rates[kind]) / self._weights[kind]

    def relax(self, kind: int, fraction: float) -> None:
        """Move a rate some of the way back to its prior."""
        self.rates[kind] += fraction * (self._priors[kind] - self.rates[kind])
