"""What is left of a step for prompts and drafts, in tokens and in predicted time."""

from dataclasses import dataclass

from llm_engine.core.sequence import Sequence
from llm_engine.spec.costs import StepCosts


@dataclass
class StepBudget:
    """The room in one step, once each running sequence has its one token."""

    tokens: int
    seconds: float  # infinite if no request limits the step's time
    costs: StepCosts
    has_prompt: bool = False

    @property
    def draft_rows(self) -> int:
        return int(max(0, min(self.tokens, self.seconds / self.costs.row_s)))

    def slice(self, sequence: Sequence, start: int) -> int:
        """Return how many tokens from `start` on the sequence may compute. The step's first prompt always gets some."""
        fitting = self.costs.tokens_within(start, self.seconds)
        if sequence.precedence.urgent:
            fitting = self.tokens
        elif not self.has_prompt:
            fitting = max(fitting, sequence.group.min_slice)
        return int(min(len(sequence.token_ids) - start, self.tokens, fitting))

    def fit_to_images(self, sequence: Sequence, start: int, count: int, in_one_step: bool) -> int:
        """Cut a slice short before an image that has no embeddings yet, or that it would divide. It may become empty.

        An image that must be computed `in_one_step` makes the slice of the step's first prompt longer instead.
        """
        for image in sequence.request.images:
            if image.end <= start or start + count <= image.start:
                continue
            is_missing = image.digest not in sequence.embeddings
            if is_missing or (in_one_step and start + count < image.end):
                takes_whole = image.start <= start and not (is_missing or self.has_prompt)
                return image.end - start if takes_whole else max(0, image.start - start)
        return count

    def spend(self, sequence: Sequence, start: int, count: int) -> None:
        self.tokens -= count
        self.seconds -= self.costs.prompt_s(start, start + count)
        self.has_prompt = True
        if sequence.precedence.urgent:
            self.seconds = 0.0  # Other prompts would delay its first token.
