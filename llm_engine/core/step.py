"""The records that carry one step from the scheduler to the model runner, and its results back.

Those that every sequence needs at every step are structs, which are several times quicker to make than named tuples.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from llm_engine.core.sequence import Sequence
from llm_engine.sampling.sampler import SamplerState
from llm_engine.spec.costs import StepShape
from llm_engine.spec.errors import RequestError
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import FinishReason, Output, Token, TokenMask


class RowState(Struct):
    """The runner's own record of a sequence, which it keeps until another sequence is admitted to the row."""

    row: int
    request: EngineRequest
    token_ids: list[int]
    samples: tuple[int, ...]
    states: list[SamplerState]  # one for each sample, once the runner has the row

    def reset_states(self) -> None:
        """Give each sample the sampler state that follows from the row's tokens."""
        sampling, prompt_len = self.request.sampling, len(self.request.prompt_token_ids)
        self.states = [SamplerState.after(sampling, sample, self.token_ids, prompt_len) for sample in self.samples]


class NewBlocks(NamedTuple):
    """Blocks for one row's block table of a layer group, from `first_index` on."""

    row: int
    group: int
    first_index: int
    blocks: list[int]


class Draft(Struct):
    """A guess at the tokens that follow a row's last one. The step computes them too, to verify them."""

    token_ids: list[int]
    masks: list[TokenMask]  # for the token after each of those, if the row has a grammar


class ScheduledTokens(Struct):
    """The tokens of a row that a step computes: from `start` up to `end`, with logits from `logits_from` on."""

    row: int
    start: int
    end: int
    logits_from: int
    mask: TokenMask | None = None  # for the token that follows, if the row has a grammar
    draft: Draft | None = None  # at the positions from `end` on
    embeddings: Mapping[bytes, bytes] | None = None  # by digest, of the images among these tokens

    @property
    def num_drafted(self) -> int:
        return len(self.draft.token_ids) if self.draft else 0

    def computed_after(self, sampled: "SampledTokens") -> int:
        """Return how many of the row's tokens count as computed after the step."""
        # Logits are not kept, so a sequence whose mask was late computes its last token again.
        return self.end - 1 if sampled.deferred else self.end + sampled.accepted


@dataclass
class StepPlan:
    """The runner's work in one step. It holds only what has changed, because the runner remembers the rest."""

    admissions: list[RowState] = field(default_factory=list)
    new_blocks: list[NewBlocks] = field(default_factory=list)
    new_states: list[tuple[int, list[int]]] = field(default_factory=list)  # a row, and its recurrent state's blocks
    copies: list[tuple[int, int]] = field(default_factory=list)  # (source, target) blocks
    scheduled: list[ScheduledTokens] = field(default_factory=list)
    following: "StepPlan | None" = None  # the next step, if it is to be launched before this one's tokens are known

    @property
    def tokens(self) -> int:
        """Count the tokens that the step computes, without its drafts."""
        return sum([each.end - each.start for each in self.scheduled])

    @property
    def shape(self) -> StepShape:
        """Describe the step to the cost model. A drafted token is a row that reads no context of its own."""
        shape = StepShape.of([(each.start, each.end) for each in self.scheduled])
        return shape._replace(rows=shape.rows + sum([each.num_drafted for each in self.scheduled if each.draft]))


class SampledTokens(Struct):
    """The runner's result for one `ScheduledTokens`."""

    tokens: list[Token]  # once the row has no more tokens to compute: one for each sample, or a run after a draft
    prompt_logprobs: list[Token]
    error: RequestError | None = None
    deferred: bool = False  # the row's token mask was not ready, so nothing was sampled
    accepted: int = 0  # This many tokens of the row's draft begin `tokens`, and have their KV. One more follows them.
    embedding: bytes = b""  # from an embedding model, once the row has no more tokens to compute


class StartedSequence(NamedTuple):
    """A sequence that joins the running batch in a step, for the first time or after a preemption."""

    sequence: Sequence
    cached_tokens: int  # whose KV was there
    recomputed_tokens: int  # whose KV was computed before, and is lost


@dataclass
class SchedulerOutput:
    """The plan for the runner, and what the scheduler decided while it made that plan."""

    plan: StepPlan = field(default_factory=StepPlan)
    sequences: list[Sequence] = field(default_factory=list)  # one for each of `plan.scheduled`
    started: list[StartedSequence] = field(default_factory=list)
    preempted: list[Sequence] = field(default_factory=list)
    pinned: list[int] = field(default_factory=list)  # blocks that must outlive an abort during the step
    draft_rows: int = 0  # how many drafted tokens the step has room and time for
    is_urgent: bool = False  # It holds only the sequences of tenants that have an urgent prompt.

    @property
    def has_plan(self) -> bool:
        """Whether it must be executed. A sequence may start with no tokens, and wait for an image."""
        return bool(self.sequences or self.started)


class SequenceOutput(Struct):
    """What a step did for one sequence."""

    sequence: Sequence
    tokens: list[Token]
    ended: bool
    finish_reason: FinishReason | None = None  # None for a prefill: each of its tokens has its own
    drafted: int = 0  # the tokens of the draft that the step verified
    error: RequestError | None = None
    embedding: bytes = b""

    def outputs(self) -> list[Output]:
        """Return the tokens of a decoding sequence as outputs of its sample."""
        sample, last = self.sequence.samples[0], len(self.tokens) - 1
        if not last:
            return [Output(sample, self.tokens[0], self.finish_reason)]
        return [Output(sample, token, None if i < last else self.finish_reason) for i, token in enumerate(self.tokens)]
