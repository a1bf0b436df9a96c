"""A proposer guesses a sequence's next tokens, and says how likely the model is to agree."""

from collections.abc import Sequence
from typing import NamedTuple

MAX_DRAFT_TOKENS = 23
"""With the sequence's own row, the longest draft fills two tiles of the widest linear kernel."""


class Proposal(NamedTuple):
    """A proposal is a draft that has not yet been cut to the length that pays."""

    token_ids: list[int]
    chances: list[float]  # for each token: the chance that it and all those before it are accepted


class AcceptanceRates:
    """This class learns, for each kind of guess, how often such a guess has lately been right."""

    PRIOR_WEIGHT = 5  # A prior counts as this many guesses.
    MEMORY = 40  # A rate follows about this many of the last guesses.

    def __init__(self, priors: Sequence[float]) -> None:
        self.rates, self._priors = list(priors), priors
        self._weights = [self.PRIOR_WEIGHT] * len(priors)

    def record(self, kind: int, right: bool) -> None:
        self._weights[kind] = weight = min(self._weights[kind] + 1, self.MEMORY)
        self.rates[kind] += (right - self.rates[kind]) / weight

    def relax(self, kind: int, share: float) -> None:
        """Move a rate some of the way back to its prior."""
        self.rates[kind] += share * (self._priors[kind] - self.rates[kind])
