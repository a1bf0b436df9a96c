"""A draft model is a small model with the served one's tokenizer, which guesses the next tokens one at a time.

It sees the start of a sequence and a window of its end. So its KV has a fixed size, and it needs none from a hand-off
or a prefix hit: it catches up with any sequence in a few steps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain

import numpy as np

from llm_engine.backends.base import Model
from llm_engine.config import EngineConfig
from llm_engine.sampling.distribution import candidates, uniform
from llm_engine.sampling.sampler import SamplerState, adjusted_scores
from llm_engine.sampling.selection import Floats
from llm_engine.spec.batch import Batch
from llm_engine.speculation.proposal import AcceptanceRates, Proposal

DRAFT_SEQUENCES = 8  # A larger batch has few rows to spare.
DRAFT_CONTEXT_TOKENS = 1024
MIN_CONTEXT_TOKENS = 64
_HEAD_TOKENS = 16  # A sequence's first tokens are attention sinks, so the window keeps them.
_MAX_GUESSES = 12
_QUANTILE_SPREAD = 0.12  # The two models' cumulative distributions differ by about this much.

# A guess is of a kind by the draft model's confidence in it. The last kind stands for all guesses together.
_GREEDY_PRIORS = (0.2, 0.35, 0.5, 0.62, 0.78, 0.97, 0.7)
_SAMPLED_PRIORS = (0.12, 0.2, 0.3, 0.35, 0.42, 0.8, 0.65)
_NUM_KINDS = _ALL_KINDS = len(_GREEDY_PRIORS) - 1
_RECOVERY = 0.02  # In each step without a guess, the rate of all guesses goes this far back to its prior.


@dataclass(eq=False)
class ModelProposer:
    """What the draft model knows of one sequence."""

    token_ids: list[int]  # the sequence's own list
    sampler_state: Callable[[], SamplerState]  # It gives the state after those.
    rates: AcceptanceRates
    slot: int
    window_start: int = _HEAD_TOKENS  # The model sees the head, and then the tokens from here on.
    computed: list[int] = field(default_factory=list)  # the tokens whose KV the slot holds
    guessed_at: int = 0  # how many tokens the sequence had at the last proposal
    guesses: list[tuple[int, int]] = field(default_factory=list)  # the id and the kind of each token of that

    def learn(self) -> None:
        """Compare the last proposal with the tokens that have come since."""
        if not self.guesses:
            self.rates.relax(_ALL_KINDS, _RECOVERY)
        for (guessed, kind), actual in zip(self.guesses, self.token_ids[self.guessed_at :], strict=False):
            self.rates.record(kind, guessed == actual)
            self.rates.record(_ALL_KINDS, guessed == actual)
            if guessed != actual:
                break
        self.guessed_at, self.guesses = len(self.token_ids), []

    def uncomputed(self, context_tokens: int) -> list[int]:
        """Forget the KV of wrong guesses, and return the tokens that are still to be computed, at least one."""
        if _HEAD_TOKENS + len(self.token_ids) - self.window_start + _MAX_GUESSES > context_tokens:
            self.window_start = len(self.token_ids) - (context_tokens - _HEAD_TOKENS - _MAX_GUESSES) // 2
            del self.computed[_HEAD_TOKENS:]
        seen = self.token_ids[:_HEAD_TOKENS] + self.token_ids[self.window_start :]
        kept = max(0, min(len(self.computed) - _MAX_GUESSES, len(seen) - 1))
        while kept < min(len(self.computed), len(seen) - 1) and self.computed[kept] == seen[kept]:
            kept += 1
        del self.computed[kept:]
        return seen[kept:]


@dataclass
class _Drafting:
    """One proposal while it is being made."""

    proposer: ModelProposer
    tokens_left: int
    proposal: Proposal
    pending: list[int] = field(default_factory=list)  # the tokens to compute before the next guess
    state: SamplerState | None = None

    @property
    def chance(self) -> float:
        return self.proposal.chances[-1] if self.proposal.chances else 1.0

    @property
    def next_chance(self) -> float:
        return self.chance * self.proposer.rates.rates[_ALL_KINDS]


class DraftModel:
    """The draft model, which runs for several sequences at once. Each has a slot of the KV pool to itself."""

    def __init__(self, config: EngineConfig, model: Model, served_vocab_size: int) -> None:
        self._config, self._model, self._served_vocab_size = config, model, served_vocab_size
        shape = (config.max_num_seqs, len(config.layout.groups), config.layout.blocks_for(config.max_model_len))
        self._block_tables = np.arange(1, np.prod(shape) + 1, dtype=np.int32).reshape(shape)
        self._free_slots = list(reversed(range(config.max_num_seqs)))
        self.pass_s: list[float] = []  # the times of the last call's passes that had nothing to catch up on

    def open(
        self, token_ids: list[int], sampler_state: Callable[[], SamplerState], greedy: bool
    ) -> ModelProposer | None:
        """Give a sequence a slot, if one is free."""
        if not self._free_slots:
            return None
        rates = AcceptanceRates(_GREEDY_PRIORS if greedy else _SAMPLED_PRIORS)
        return ModelProposer(token_ids, sampler_state, rates, self._free_slots.pop())

    def release(self, proposer: ModelProposer) -> None:
        self._free_slots.append(proposer.slot)

    def close(self) -> None:
        self._model.close()

    def propose(
        self,
        wanted: Sequence[tuple[ModelProposer, int]],
        row_price: float,
        pass_price: float,
        clock: Callable[[], float],
    ) -> list[Proposal]:
        """Guess up to so many tokens for each proposer, for as long as another pass is expected to pay.

        The prices are in tokens: those that could be had in the time of a verified row, and of a pass of this model.
        """
        all_drafts = [_Drafting(each, min(limit, _MAX_GUESSES), Proposal([], [])) for each, limit in wanted]
        for draft in all_drafts:
            draft.proposer.learn()
        self.pass_s = []
        drafts = all_drafts
        while True:
            drafts = [each for each in drafts if each.tokens_left > 0 and each.next_chance > row_price]
            if sum(each.next_chance - row_price for each in drafts) <= pass_price:
                return [each.proposal for each in all_drafts]
            for draft in drafts:
                draft.pending = draft.pending or draft.proposer.uncomputed(self._config.max_model_len)
            is_caught_up = all(len(draft.pending) <= 2 for draft in drafts)
            start_s = clock()
            drafts = self._pass(drafts)
            if is_caught_up:
                self.pass_s.append(clock() - start_s)

    def _pass(self, drafts: list[_Drafting]) -> list[_Drafting]:
        """Compute pending tokens within the budget, add a guess to each draft that has caught up, and return those."""
        token_budget = self._config.token_budget
        spans: list[tuple[ModelProposer, list[int]]] = []
        ready = []
        for draft in sorted(drafts, key=lambda draft: len(draft.pending)):
            if taken := draft.pending[:token_budget]:
                token_budget -= len(taken)
                spans.append((draft.proposer, taken))
                if len(taken) == len(draft.pending):
                    ready.append(draft)
        logits = self._model.forward(self._batch(spans, len(ready)))
        for proposer, taken in spans:
            proposer.computed += taken
        return [draft for draft, row in zip(ready, logits, strict=True) if self._guess(draft, row)]

    def _batch(self, spans: list[tuple[ModelProposer, list[int]]], wanted: int) -> Batch:
        """Batch each proposer's new tokens, with logits for the last tokens of the first `wanted`."""
        starts = np.array([0, *accumulate(len(tokens) for _, tokens in spans)], np.int32)
        token_ids = np.fromiter(chain.from_iterable(tokens for _, tokens in spans), np.int32)
        positions = (range(len(each.computed), len(each.computed) + len(tokens)) for each, tokens in spans)
        return Batch(
            token_ids=np.minimum(token_ids, self._config.vocab_size - 1),  # Embeddings are padded to different sizes.
            positions=np.fromiter(chain.from_iterable(positions), np.int32),
            query_starts=starts,
            table_rows=np.array([proposer.slot for proposer, _ in spans], np.int32),
            block_tables=self._block_tables,
            logit_rows=starts[1 : wanted + 1] - 1,
        )

    def _guess(self, draft: _Drafting, logits: Floats) -> bool:
        """Add a token to a draft, and tell whether another may follow it."""
        if (missing := self._served_vocab_size - len(logits)) > 0:
            logits = np.pad(logits, (0, missing), constant_values=-np.inf)
        logits = logits[: self._served_vocab_size]
        if not np.isfinite(logits.max()):
            return False
        proposer = draft.proposer
        draft.state = state = draft.state or proposer.sampler_state()
        token_id, confidence = guess(adjusted_scores(logits, state), state)
        if token_id in state.sampling.stop_token_ids:
            return False  # The row before it gives that token, and nothing follows.
        state.advance(token_id)
        kind = min(int(confidence * _NUM_KINDS), _NUM_KINDS - 1)
        proposer.guesses.append((token_id, kind))
        draft.proposal.chances.append(draft.chance * proposer.rates.rates[kind])
        draft.proposal.token_ids.append(token_id)
        draft.pending = [token_id]
        draft.tokens_left -= 1
        return True


def guess(scores: Floats, state: SamplerState) -> tuple[int, float]:
    """Return the token that the served model is likeliest to choose, with a confidence from 0 to 1.

    A sampled token lies at the request's own random quantile of the served model's cumulative distribution. The draft
    model's distribution is only near that one, so the guess is the token that covers most around it.
    """
    sampling = state.sampling
    if sampling.temperature == 0:
        token_id = int(scores.argmax())
        with np.errstate(over="ignore", under="ignore"):
            return token_id, 1 / float(np.exp(scores - scores[token_id]).sum())
    ids, weights = candidates(scores, sampling)
    likely = np.flatnonzero(weights > 0.01)
    runs = np.add.reduceat(weights, likely)  # from each likely token up to the next
    ends = weights[: likely[0]].sum() + np.cumsum(runs)
    starts = (ends - runs) / ends[-1]
    widths = weights[likely] / ends[-1]
    quantile = uniform(sampling.seed, state.sample_index, state.generated)
    low, high = max(0.0, quantile - _QUANTILE_SPREAD), min(quantile + _QUANTILE_SPREAD, 1.0)
    covered = np.minimum(starts + widths, high) - np.maximum(starts, low)
    best = int(covered.argmax())
    return int(likely[best] if ids is None else ids[likely[best]]), max(0.0, float(covered[best]) / (high - low))
