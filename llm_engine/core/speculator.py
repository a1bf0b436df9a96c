"""The speculator adds drafts to the steps that the scheduler has planned, and learns from how those steps went.

A draft is extra rows of its sequence. Each row is sampled as its position always is, and the rows count for as long as
the draft equals what was sampled, so no draft can change a token. All that is kept here is a cache.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from llm_engine.config import EngineConfig
from llm_engine.core.scheduler import Scheduler
from llm_engine.core.sequence import Sequence
from llm_engine.core.step import Draft, SampledTokens, ScheduledTokens, SchedulerOutput
from llm_engine.sampling.sampler import SamplerState
from llm_engine.spec.errors import RequestError
from llm_engine.spec.sampling import TokenMask
from llm_engine.speculation.draft_model import DraftModel, ModelProposer
from llm_engine.speculation.policy import DraftModelCost, StepCost, break_even_chance, draft_lengths
from llm_engine.speculation.proposal import MAX_DRAFT_TOKENS, Proposal
from llm_engine.speculation.suffix_index import RECENT_TOKENS, RecentOutputs, SuffixProposer

_GOOD_MATCH_TOKENS = 1.5  # A suffix match that promises this many tokens spares its sequence the draft model.


@dataclass
class Proposals:
    """The proposals for one step, each by the index of its sequence in that step."""

    rows: int  # of the step, before any draft
    made: dict[int, Proposal] = field(default_factory=dict)
    for_model: dict[int, tuple[ModelProposer, int]] = field(default_factory=dict)  # with the longest useful draft


def _takes_drafts(sequence: Sequence, scheduled: ScheduledTokens) -> bool:
    """Return whether a row decodes and may have a draft. An isolated one must survive a step for each token."""
    if sequence.is_prefill or not sequence.tables or scheduled.start + 1 < len(sequence.token_ids):
        return False
    return not (sequence.is_isolated or (scheduled.mask and isinstance(scheduled.mask.value, RequestError)))


class Speculator:
    """The proposers of the running sequences. Only `run_draft_model` takes time, and may run on another thread."""

    def __init__(self, config: EngineConfig, scheduler: Scheduler, draft_model: DraftModel | None = None) -> None:
        self._config, self._scheduler, self._draft_model = config, scheduler, draft_model
        self._cost = StepCost()
        self._model_cost = DraftModelCost(config.draft.weight_bytes / config.weight_bytes if config.draft else 0.0)
        self._model_proposers: dict[Sequence, ModelProposer] = {}
        self.clear()

    def clear(self) -> None:
        """Forget all outputs. Without a prefix cache, none are kept."""
        self._recent = RecentOutputs(RECENT_TOKENS if self._config.prefix_cache else 0)
        self._proposers: dict[Sequence, SuffixProposer] = {}
        self._last_masks: dict[Sequence, tuple[TokenMask, int]] = {}  # each with its sequence's length at the time

    def propose(self, step: SchedulerOutput) -> Proposals:
        """Propose suffix matches for a step's decoding sequences, and note which the draft model should serve."""
        if not self._config.speculate:
            return Proposals(0)
        self._forget_ended()
        proposals = Proposals(step.plan.tokens)
        spare_rows = min(step.draft_rows, MAX_DRAFT_TOKENS)
        min_chance = break_even_chance(self._cost, proposals.rows)
        for index, (sequence, scheduled) in enumerate(zip(step.sequences, step.plan.scheduled, strict=True)):
            if not _takes_drafts(sequence, scheduled):
                continue
            max_tokens = min(spare_rows, sequence.prompt_len + sequence.sampling.max_tokens - scheduled.end - 1)
            forced = self._forced(sequence, scheduled.mask) if scheduled.mask else ()
            proposal = self._proposer(sequence).propose(sequence.token_ids, max_tokens, min_chance, forced)
            if proposal.token_ids:
                proposals.made[index] = proposal
            if self._draft_model and max_tokens and not forced and sum(proposal.chances) < _GOOD_MATCH_TOKENS:
                proposer = self._model_proposers.get(sequence) or self._open_slot(self._draft_model, sequence)
                if proposer:
                    proposals.for_model[index] = proposer, max_tokens
        return proposals

    def run_draft_model(self, proposals: Proposals, clock: Callable[[], float]) -> None:
        """Add the draft model's proposals, wherever they promise more than the suffix matches."""
        assert self._draft_model
        row_price, pass_price = self._model_cost.prices(self._cost, proposals.rows)
        made = self._draft_model.propose(list(proposals.for_model.values()), row_price, pass_price, clock)
        for index, proposal in zip(proposals.for_model, made, strict=True):
            matched = proposals.made.get(index)
            if sum(proposal.chances) > (sum(matched.chances) if matched else 0):
                proposals.made[index] = proposal

    def add_drafts(self, step: SchedulerOutput, proposals: Proposals) -> list[tuple[Sequence, Draft]]:
        """Put as much of each proposal into the step as pays, and return those drafts. The caller fills their masks."""
        if not proposals.made:
            return []
        drafts = []
        chances = [proposal.chances for proposal in proposals.made.values()]
        lengths = draft_lengths(chances, self._cost, proposals.rows, step.draft_rows)
        for (index, proposal), length in zip(proposals.made.items(), lengths, strict=True):
            if length:
                self._scheduler.add_draft(step, index, proposal.token_ids[:length])
            if draft := step.plan.scheduled[index].draft:
                if step.plan.scheduled[index].mask:
                    draft.masks = [TokenMask() for _ in draft.token_ids]
                drafts.append((step.sequences[index], draft))
        return drafts

    def observe(
        self, step: SchedulerOutput, proposals: Proposals, results: list[SampledTokens], seconds: float
    ) -> None:
        """Learn the cost of a row from the time that the served model took for a step."""
        if not self._config.speculate:
            return
        rows = proposals.rows + sum([step.plan.scheduled[index].num_drafted for index in proposals.made])
        self._cost.observe(proposals.rows, rows, seconds)
        if self._draft_model and proposals.for_model:
            tokens_per_row = 1 + sum([result.accepted for result in results]) / proposals.rows
            plain_s = seconds / self._cost.ratio(rows, proposals.rows)
            self._model_cost.observe(tokens_per_row, seconds, plain_s, self._draft_model.pass_s)

    def close(self) -> None:
        if self._draft_model:
            self._draft_model.close()

    def _forget_ended(self) -> None:
        """Drop the proposers of the sequences that have left the batch, for good or for now."""
        for sequence in [sequence for sequence in self._proposers if not sequence.tables]:
            self._proposers.pop(sequence).close(sequence.token_ids)
            self._last_masks.pop(sequence, None)
        for sequence in [sequence for sequence in self._model_proposers if not sequence.tables]:
            assert self._draft_model
            self._draft_model.release(self._model_proposers.pop(sequence))

    def _forced(self, sequence: Sequence, mask: TokenMask) -> tuple[int, ...]:
        """Return the tokens that a grammar forces next. While their mask is not ready, the one before may know them."""
        length = len(sequence.token_ids)
        last, last_length = self._last_masks.get(sequence, (mask, length))
        self._last_masks[sequence] = mask, length
        return mask.forced or last.forced[length - last_length :]

    def _proposer(self, sequence: Sequence) -> SuffixProposer:
        if sequence not in self._proposers:
            request = sequence.request
            self._proposers[sequence] = SuffixProposer(
                request.prompt_token_ids, request.prediction_token_ids, self._recent, sequence.chain.scope
            )
        return self._proposers[sequence]

    def _open_slot(self, model: DraftModel, sequence: Sequence) -> ModelProposer | None:
        sampling, token_ids = sequence.sampling, sequence.token_ids
        state = partial(SamplerState.after, sampling, sequence.samples[0], token_ids, sequence.prompt_len)
        if proposer := model.open(token_ids, state, greedy=sampling.temperature == 0):
            self._model_proposers[sequence] = proposer
        return proposer
