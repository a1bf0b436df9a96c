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
from llm_engine.speculation.policy import DraftModelCost, StepCost, draft_lengths, least_chance
from llm_engine.speculation.proposal import MAX_DRAFT_TOKENS, Proposal
from llm_engine.speculation.suffix_index import RECENT_TOKENS, RecentOutputs, SuffixProposer

_GOOD_FREE_DRAFT = 1.5  # A free draft that promises this many tokens spares its sequence the draft model.


@dataclass
class Proposals:
    """These are the proposals for one step, each by the place of its sequence in that step."""

    rows: int  # of the step, before any draft
    made: dict[int, Proposal] = field(default_factory=dict)
    for_model: dict[int, tuple[ModelProposer, int]] = field(default_factory=dict)  # with the longest useful draft


def _takes_drafts(sequence: Sequence, scheduled: ScheduledTokens) -> bool:
    """Tell whether a sequence decodes in this step. A crash's suspect takes none, as each token must be a good step."""
    if sequence.is_prefill or not sequence.tables or scheduled.start + 1 < len(sequence.token_ids):
        return False
    return not (sequence.is_isolated or (scheduled.mask and isinstance(scheduled.mask.value, RequestError)))


class Speculator:
    """Between `Scheduler.schedule` and the step, call `propose`, `run_draft_model` and `add_drafts`; then `observe`.

    Only `run_draft_model` takes time, and only it may run on another thread.
    """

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
        """Make the free drafts for a step's decoding sequences, and note which of them the draft model should serve."""
        proposals = Proposals(rows := step.plan.tokens)
        if not self._config.speculate:
            return proposals
        self._forget_ended()
        spare, floor = min(self._config.token_budget - rows, MAX_DRAFT_TOKENS), least_chance(self._cost, rows)
        for place, (sequence, scheduled) in enumerate(zip(step.sequences, step.plan.scheduled, strict=True)):
            if not _takes_drafts(sequence, scheduled):
                continue
            most = min(spare, sequence.prompt_len + sequence.sampling.max_tokens - scheduled.end - 1)
            forced = self._forced(sequence, scheduled.mask) if scheduled.mask else ()
            proposal = self._proposer(sequence).propose(sequence.token_ids, most, floor, forced)
            if proposal.token_ids:
                proposals.made[place] = proposal
            if self._draft_model and most and not forced and sum(proposal.chances) < _GOOD_FREE_DRAFT:
                self._ask_model(self._draft_model, sequence, most, place, proposals)
        return proposals

    def run_draft_model(self, proposals: Proposals, clock: Callable[[], float]) -> None:
        """Add the draft model's proposals, wherever they promise more than the free ones."""
        assert self._draft_model
        row_price, pass_price = self._model_cost.prices(self._cost, proposals.rows)
        made = self._draft_model.propose(list(proposals.for_model.values()), row_price, pass_price, clock)
        self._model_cost.drafted(self._draft_model.pass_s)
        for place, proposal in zip(proposals.for_model, made, strict=True):
            if sum(proposal.chances) > (sum(proposals.made[place].chances) if place in proposals.made else 0):
                proposals.made[place] = proposal

    def add_drafts(self, step: SchedulerOutput, proposals: Proposals) -> list[tuple[Sequence, Draft]]:
        """Put as much of each proposal into the step as pays, and return those drafts. The caller fills their masks."""
        if not proposals.made:
            return []
        drafts = []
        chances = [proposal.chances for proposal in proposals.made.values()]
        lengths = draft_lengths(chances, self._cost, proposals.rows, self._config.token_budget - proposals.rows)
        for (place, proposal), length in zip(proposals.made.items(), lengths, strict=True):
            if length:
                self._scheduler.add_draft(step, place, proposal.token_ids[:length])
            if draft := step.plan.scheduled[place].draft:
                if step.plan.scheduled[place].mask:
                    draft.masks = [TokenMask() for _ in draft.token_ids]
                drafts.append((step.sequences[place], draft))
        return drafts

    def observe(
        self, step: SchedulerOutput, proposals: Proposals, results: list[SampledTokens], seconds: float
    ) -> None:
        """Learn the cost of a row from the time that the served model took for a step."""
        if not self._config.speculate:
            return
        plain_rows, scheduled = proposals.rows, step.plan.scheduled
        rows = plain_rows + sum([len(draft.token_ids) for place in proposals.made if (draft := scheduled[place].draft)])
        self._cost.observe(plain_rows, rows, seconds)
        if proposals.for_model:
            speed_up = 1 + sum([result.accepted for result in results]) / plain_rows
            self._model_cost.stepped(speed_up, seconds, seconds / self._cost.ratio(rows, plain_rows))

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

    def _ask_model(self, model: DraftModel, sequence: Sequence, most: int, place: int, proposals: Proposals) -> None:
        """List a sequence for the draft model, if that has a slot for it."""
        if sequence not in self._model_proposers:
            sampling, token_ids = sequence.sampling, sequence.token_ids
            state = partial(SamplerState.after, sampling, sequence.samples[0], token_ids, sequence.prompt_len)
            if not (proposer := model.open(token_ids, state, greedy=sampling.temperature == 0)):
                return
            self._model_proposers[sequence] = proposer
        proposals.for_model[place] = self._model_proposers[sequence], most
