"""The sampler chooses each sequence's next token.

The order is: biases, penalties, grammar, barred tokens, avoided tokens, then `sample_token`. Rows are handled one by
one, and a state follows from the tokens so far, so neither the batch nor a move to another worker can change a token.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from msgspec import Struct

from llm_engine.sampling.distribution import sample_token, uniform
from llm_engine.sampling.logprobs import non_finite_error, scored_token
from llm_engine.sampling.penalties import MAX_SCORE, Penalties
from llm_engine.sampling.selection import Floats, Indexes
from llm_engine.sampling.token_rules import RuleState, all_barred_error
from llm_engine.spec.errors import RequestError
from llm_engine.spec.sampling import Sampling, Token, TokenMask

Bias = tuple[Indexes, Floats]  # distinct ids, and what is added to their scores


def _as_bias(pairs: Iterable[tuple[int, float]]) -> Bias:
    ids, amounts = zip(*pairs, strict=True)
    return np.array(ids), np.clip(amounts, -MAX_SCORE, MAX_SCORE).astype(np.float32)


@dataclass(slots=True)
class SamplerState:
    """All that the sampler knows of one sample. `generated` counts its output tokens."""

    sampling: Sampling
    sample_index: int
    generated: int
    bias: Bias | None = None
    penalties: Penalties | None = None
    rules: RuleState | None = None

    @classmethod
    def after(cls, sampling: Sampling, sample_index: int, token_ids: Sequence[int], prompt_len: int) -> Self:
        """Return the state after `token_ids`, which are the prompt and the output so far."""
        state = cls(sampling, sample_index, len(token_ids) - prompt_len)
        if sampling.logit_bias:
            state.bias = _as_bias(sampling.logit_bias)
        if sampling.repetition_penalty != 1 or sampling.frequency_penalty or sampling.presence_penalty:
            state.penalties = Penalties(sampling, token_ids, prompt_len)
        if sampling.token_rules:
            state.rules = RuleState(sampling.token_rules, token_ids)
        return state

    def followed_by(self, token_id: int) -> "SamplerState":
        """Return the state that sampling `token_id` would lead to, and leave this one as it is."""
        penalties = self.penalties.fork() if self.penalties else None
        rules = self.rules.fork() if self.rules else None
        state = SamplerState(self.sampling, self.sample_index, self.generated, self.bias, penalties, rules)
        state.advance(token_id)
        return state

    def advance(self, token_id: int) -> None:
        """Record the token that was sampled."""
        self.generated += 1
        if self.penalties:
            self.penalties.advance(token_id)
        if self.rules:
            self.rules.advance(token_id)

    def adjusts_scores(self) -> bool:
        return bool(self.bias or self.penalties or self.rules) or self.generated < self.sampling.min_tokens

    def biases(self) -> list[Bias]:
        """Return the request's biases for the next token, and the checkpoint's."""
        biases = [self.bias] if self.bias else []
        if self.rules and (amounts := self.rules.biases()):
            biases.append(_as_bias(amounts.items()))
        return biases

    def avoided_ids(self) -> list[int]:
        """Return the tokens that are barred next, unless no other token is left."""
        stops = self.sampling.stop_token_ids if self.generated < self.sampling.min_tokens else ()
        return [*stops, *(self.rules.avoided_ids(self.generated) if self.rules else ())]


class SampleTask(Struct):
    """A task to choose a sample's next token from one row of a step's logits, and to advance its state."""

    row: int
    state: SamplerState
    mask: TokenMask | None = None  # if the sample has a grammar
    # For a drafted row, its token. Unless the task before has sampled that token, this task's result is ignored.
    drafted: int | None = None


class ScoreTask(Struct):
    """A task to find the logprob of a known token in one row of a step's logits, and the `top` likeliest tokens."""

    row: int
    token_id: int
    top: int


LogitTask = SampleTask | ScoreTask
_IGNORED = Token(-1)


class MaskNotReady(RequestError):
    """The result of a task whose mask was late. Its state is unchanged, and the runner defers its row."""


def read_mask(mask: TokenMask) -> bytes:
    """Return a mask's bits, or raise its error. It is computed beside the step, so read it as late as possible."""
    value = mask.value or MaskNotReady("internal_error", "the mask is not ready")
    if isinstance(value, RequestError):
        raise value.with_traceback(None)
    return value


def sample(logits: Floats, tasks: Sequence[LogitTask]) -> list[Token | RequestError]:
    """Answer each task on the host, from `logits` [rows, vocab], which stay unchanged."""
    results: list[Token | RequestError] = []
    for task in tasks:
        try:
            if isinstance(task, ScoreTask):
                if not math.isfinite(logits[task.row].max()):
                    raise non_finite_error()
                results.append(scored_token(logits[task.row], task.token_id, task.top))
            elif task.drafted is None or (isinstance(results[-1], Token) and results[-1].id == task.drafted):
                results.append(_next_token(logits[task.row], task.state, read_mask(task.mask) if task.mask else None))
            else:
                results.append(_IGNORED)
        except RequestError as error:
            results.append(error)
    return results


def _next_token(logits: Floats, state: SamplerState, mask: bytes | None) -> Token:
    """Choose a sample's next token from its row of logits, and advance its state."""
    sampling = state.sampling
    assert (mask is None) == (sampling.grammar is None), "a grammar is enforced by its masks alone"
    best = int(logits.argmax())  # a NaN counts as the largest
    if not math.isfinite(logits[best]):
        raise non_finite_error()

    scores = adjusted_scores(logits, state, mask)
    if mask and state.rules and scores.max() == -np.inf:
        raise all_barred_error()
    if sampling.temperature > 0:
        token_id = sample_token(scores, sampling, uniform(sampling.seed, state.sample_index, state.generated))
    else:
        token_id = best if scores is logits else int(scores.argmax())

    state.advance(token_id)
    return Token(token_id) if sampling.logprobs is None else scored_token(logits, token_id, sampling.logprobs)


def adjusted_scores(logits: Floats, state: SamplerState, mask: bytes | None = None) -> Floats:
    """Return `logits` itself if nothing applies, or else a copy in which barred tokens are -inf.

    Only a mask and the checkpoint's rules together can bar them all.
    """
    if not (mask or state.adjusts_scores()):
        return logits
    scores = logits.clip(-MAX_SCORE, MAX_SCORE)
    for ids, amounts in state.biases():
        scores[ids] += amounts
    if state.penalties:
        state.penalties.apply(scores)
    if mask:
        allowed = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(scores), bitorder="little").view(bool)
        scores = np.where(allowed, scores, -np.inf)
    if state.rules:
        scores[state.rules.barred_ids()] = -np.inf
    if avoided := state.avoided_ids():
        saved = scores[avoided]
        scores[avoided] = -np.inf
        if scores.max() == -np.inf:
            scores[avoided] = saved
    return scores
