"""These records carry one step from the scheduler to the model runner, and its results back.

Those that every sequence needs at every step are structs, which are several times quicker to make than named tuples.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from llm_engine.core.sequence import Sequence
from llm_engine.spec.errors import RequestError
from llm_engine.spec.sampling import FinishReason, Output, Sampling, Token, TokenMask


class Admission(NamedTuple):
    """A sequence takes a row of the runner, replacing whatever was there."""

    row: int
    token_ids: list[int]
    prompt_len: int
    sampling: Sampling
    samples: tuple[int, ...]
    adapter: str = ""


class NewBlocks(NamedTuple):
    """These blocks go into one row's block table for a layer group, from `first_place` on."""

    row: int
    group: int
    first_place: int
    blocks: list[int]


class Draft(Struct):
    """A draft is a guess at the tokens that follow a row's last one. The step computes them too, to verify them."""

    token_ids: list[int]
    masks: list[TokenMask]  # for the token after each of those, if the row has a grammar


class ScheduledTokens(Struct):
    """A step computes these tokens of a row, from `start` up to `end`, with logits from `logits_from` on."""

    row: int
    start: int
    end: int
    logits_from: int
    mask: TokenMask | None = None  # for the token that follows, if the row has a grammar
    draft: Draft | None = None  # at the positions from `end` on


@dataclass
class StepPlan:
    """A plan holds only what changed since the last step, because the runner remembers the rest."""

    admissions: list[Admission] = field(default_factory=list)
    new_blocks: list[NewBlocks] = field(default_factory=list)
    new_states: list[tuple[int, list[int]]] = field(default_factory=list)  # a row, and its recurrent state's blocks
    copies: list[tuple[int, int]] = field(default_factory=list)  # (source, target) blocks
    scheduled: list[ScheduledTokens] = field(default_factory=list)
    following: "StepPlan | None" = None  # the next step, if it is to be launched before this one's tokens are known

    @property
    def tokens(self) -> int:
        """Count the tokens that the step computes, without its drafts."""
        return sum([each.end - each.start for each in self.scheduled])


class SampledTokens(Struct):
    """This is the runner's result for one `ScheduledTokens`."""

    tokens: list[Token]  # once the row has no more tokens to compute: one for each sample, or a run after a draft
    prompt_logprobs: list[Token]
    error: RequestError | None = None
    deferred: bool = False  # the row's token mask was not ready, so nothing was drawn
    accepted: int = 0  # This many tokens of the row's draft begin `tokens`, and have their KV. One more follows them.
    embedding: bytes = b""  # from an embedding model, once the row has no more tokens to compute


class StartedSequence(NamedTuple):
    """This sequence joins the running batch in a step, for the first time or after a preemption."""

    sequence: Sequence
    found_tokens: int  # what it did not have to compute
    recomputed_tokens: int


@dataclass
class SchedulerOutput:
    """This holds the plan for the runner, and what the scheduler decided while it made that plan."""

    plan: StepPlan = field(default_factory=StepPlan)
    sequences: list[Sequence] = field(default_factory=list)  # one for each of `plan.scheduled`
    started: list[StartedSequence] = field(default_factory=list)
    preempted: list[Sequence] = field(default_factory=list)
    pinned: list[int] = field(default_factory=list)  # blocks that must outlive an abort during the step


class SequenceOutput(Struct):
    """This says what a step did for one sequence."""

    sequence: Sequence
    tokens: list[Token]
    ended: bool
    finish_reason: FinishReason | None = None  # None for a prefill: each of its tokens has its own
    error: RequestError | None = None
    drafted: int = 0  # the tokens of the draft that the step verified
    embedding: bytes = b""

    def outputs(self) -> list[Output]:
        """Return the tokens of a decoding sequence as outputs of its sample."""
        sample, last = self.sequence.samples[0], len(self.tokens) - 1
        if not last:
            return [Output(sample, self.tokens[0], self.finish_reason)]
        return [Output(sample, token, None if i < last else self.finish_reason) for i, token in enumerate(self.tokens)]
