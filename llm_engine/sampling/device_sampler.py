"""The device sampler answers all of a step's tasks where the logits are, and brings only the answers to the host.

Its tokens are those of `sampler.sample`. The two round exponentials and sums differently, so they can differ where a
random number lies within that rounding of the boundary between two tokens.
"""

import struct
import time
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from llm_engine.sampling import device_ops as ops
from llm_engine.sampling.distribution import random_bytes, uniforms
from llm_engine.sampling.logprobs import non_finite_error
from llm_engine.sampling.penalties import MAX_SCORE
from llm_engine.sampling.sampler import LogitTask, SamplerState, SampleTask, read_mask
from llm_engine.sampling.token_rules import all_barred_error
from llm_engine.spec.errors import RequestError
from llm_engine.spec.sampling import Token

MAX_BATCH_SCORES = 2**25  # This many are worked on at a time, which bounds the memory that sampling needs.
_NOT_FINITE, _ALL_BARRED = -1, -2  # These stand in for the token of a row that has failed.
_FAILURES = {_NOT_FINITE: non_finite_error, _ALL_BARRED: all_barred_error}
_MASK_POLL_S = 50e-6
_PENALTY_ROW = struct.Struct("5d")  # where a row starts, its count of distinct tokens, and its three penalties
_penalties_of = attrgetter("repetition_penalty", "frequency_penalty", "presence_penalty")
_plain_token = cache(Token)  # Finding a token is quicker than making one.


def sample_on_device(logits: Tensor, tasks: Sequence[LogitTask]) -> list[Token | RequestError]:
    """Answer each task from `logits` [rows, vocab], which stay unchanged. Only the last copy waits for the device."""
    if not tasks:
        return []
    _wait_for_masks(logits, tasks)
    sampling = QueuedSampling(logits, tasks)
    return sampling.collect(sampling.answers)


class QueuedSampling:
    """The sampling of one step, queued on the device. Only `collect` waits for it."""

    def __init__(self, logits: Tensor, tasks: Sequence[LogitTask]) -> None:
        count = max(1, MAX_BATCH_SCORES // logits.shape[1])
        self._parts = [TaskBatch(tasks[first : first + count]) for first in range(0, len(tasks), count)]
        self._answers = [part.launch(logits) for part in self._parts]
        self.answers = _joined([answer for own in self._answers for answer in own])

    def token_ids(self, task_indices: list[int]) -> Tensor:
        """Return on the device the tokens of the tasks at these indices, with token 0 for one that has failed."""
        token_ids = _joined([own[0] for own in self._answers])
        return _Rows(task_indices, token_ids).take(token_ids).clamp(min=0)

    def collect(self, answers: Tensor) -> list[Token | RequestError]:
        """Read the results from `answers`, or from a finished copy of them, and advance the samples' states."""
        numbers = iter(answers.tolist())
        return [result for part in self._parts for result in part.collect(numbers)]


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]


def _wait_for_masks(logits: Tensor, tasks: Sequence[LogitTask]) -> None:
    """Give late grammar masks until the GPU has finished the logits, which is as long as they get on a CPU."""
    masks = [task.mask for task in tasks if isinstance(task, SampleTask) and task.mask]
    if logits.is_cuda:
        for mask in masks:
            while mask.value is None and not torch.cuda.current_stream().query():
                time.sleep(_MASK_POLL_S)


def _upload(values: ArrayLike, dtype: DTypeLike, like: Tensor) -> Tensor:
    """Copy values to the device of `like`. From pinned memory, the copy is queued and the host does not wait."""
    tensor = torch.from_numpy(np.asarray(values, dtype))
    return (tensor.pin_memory() if like.is_cuda else tensor).to(like.device, non_blocking=True)


def _column(values: ArrayLike, dtype: DTypeLike, like: Tensor) -> Tensor:
    return _upload(values, dtype, like)[:, None]


class _Rows:
    """The rows of a tensor to which one feature applies. Where that is all of them, nothing is copied."""

    def __init__(self, rows: list[int], of: Tensor) -> None:
        self._index = None if rows == list(range(len(of))) else _upload(rows, np.int64, of)

    def take(self, tensor: Tensor) -> Tensor:
        return tensor if self._index is None else tensor.index_select(0, self._index)

    def replaced(self, tensor: Tensor, values: Tensor) -> Tensor:
        """Return a tensor with `values` in these rows. `tensor` stays unchanged."""
        return values if self._index is None else tensor.index_copy(0, self._index, values)


class TaskBatch:
    """Tasks that are answered together, sorted by the work that they need."""

    def __init__(self, tasks: Sequence[LogitTask]) -> None:
        self._tasks = tasks
        # Each of these is keyed by a task's index.
        self._errors: dict[int, RequestError] = {}
        self._known_ids: dict[int, int] = {}
        self._tops: dict[int, int] = {}  # how many alternatives a task wants beside its logprob
        self._adjusted: dict[int, tuple[SamplerState, bytes | None]] = {}
        self._random: dict[int, SamplerState] = {}
        for index, task in enumerate(tasks):
            if not isinstance(task, SampleTask):
                self._known_ids[index], self._tops[index] = task.token_id, task.top
                continue
            state = task.state
            sampling = state.sampling
            try:
                mask = read_mask(task.mask) if task.mask else None
            except RequestError as error:
                self._errors[index] = error
                continue
            assert (mask is None) == (sampling.grammar is None), "a grammar is enforced by its masks alone"
            if mask or state.adjusts_scores():
                self._adjusted[index] = state, mask
            if sampling.temperature > 0:
                self._random[index] = state
            if sampling.logprobs is not None:
                self._tops[index] = sampling.logprobs
        self._max_top = 0

    def launch(self, logits: Tensor) -> list[Tensor]:
        """Queue the work, and return the flat float64 tensors whose numbers `collect` reads, the token ids first."""
        scores = logits = _Rows([task.row for task in self._tasks], logits).take(logits).float()
        peaks, token_ids = logits.max(1)  # A NaN counts as the largest.
        is_all_barred = None
        if self._adjusted:
            rows = _Rows(list(self._adjusted), logits)
            adjusted = _adjusted_scores(rows.take(logits), list(self._adjusted.values()))
            best_scores, best_ids = adjusted.max(1)
            token_ids = rows.replaced(token_ids, best_ids)
            is_all_barred = rows.replaced(peaks, best_scores) == -torch.inf
            scores = rows.replaced(logits, adjusted) if self._random else logits
        if self._random:
            rows = _Rows(list(self._random), logits)
            token_ids = rows.replaced(token_ids, _sample_randomly(rows.take(scores), list(self._random.values())))
        if self._known_ids:
            known = _upload(list(self._known_ids.values()), np.int64, logits)
            token_ids = _Rows(list(self._known_ids), logits).replaced(token_ids, known)
        outcomes = token_ids if is_all_barred is None else token_ids.masked_fill(is_all_barred, _ALL_BARRED)
        answers = [torch.where(peaks.abs() < torch.inf, outcomes, _NOT_FINITE).double()]
        if self._tops:
            self._max_top = min(max(self._tops.values()), logits.shape[1])
            rows = _Rows(list(self._tops), logits)
            scored, ids = rows.take(logits), rows.take(token_ids)[:, None]
            if self._max_top:
                ids = torch.cat([ids, ops.largest(scored, self._max_top)], dim=1)
            answers.append(torch.cat([ops.logprobs(scored, ids), ids[:, 1:].double()], dim=1).flatten())
        return answers

    def collect(self, numbers: Iterator[Any]) -> list[Token | RequestError]:
        """Take this batch's share of the numbers, and advance the state of each sample that has a new token."""
        token_ids = list(map(int, islice(numbers, len(self._tasks))))
        results: list[Token | RequestError] = list(map(_plain_token, token_ids))
        for index, top in self._tops.items():
            if not self._max_top:
                results[index] = Token(token_ids[index], next(numbers))
                continue
            logprob, *logprobs = islice(numbers, 1 + self._max_top)
            likeliest = list(zip(map(int, islice(numbers, self._max_top)), logprobs, strict=True))
            results[index] = Token(token_ids[index], logprob, tuple(likeliest[:top]))
        for index, (task, token_id) in enumerate(zip(self._tasks, token_ids, strict=True)):
            if token_id < 0 or index in self._errors:
                results[index] = self._errors.get(index) or _FAILURES[token_id]()
            elif isinstance(task, SampleTask):
                task.state.advance(token_id)
        return results


def _adjusted_scores(logits: Tensor, samples: list[tuple[SamplerState, bytes | None]]) -> Tensor:
    """Apply each row's biases, penalties, grammar mask, barred tokens and avoided tokens to a copy of the logits."""
    vocab = logits.shape[1]
    scores = logits.clamp(-MAX_SCORE, MAX_SCORE).contiguous()
    states = {row * vocab: state for row, (state, _) in enumerate(samples)}  # by where the row starts
    if biases := [(start + ids, amounts) for start, state in states.items() for ids, amounts in state.biases()]:
        indices = _upload(np.concatenate([indices for indices, _ in biases]), np.int64, scores)
        amounts = _upload(np.concatenate([amounts for _, amounts in biases]), np.float32, scores)
        scores.view(-1).index_add_(0, indices, amounts)
    if seen := {start: state.penalties.seen for start, state in states.items() if state.penalties}:
        pairs = np.frombuffer(bytearray().join(seen.values()), np.int32).reshape(-1, 2)
        ids, counts = _upload(pairs, np.int32, scores).unbind(1)
        table = bytearray().join(
            _PENALTY_ROW.pack(start, len(own) // 2, *_penalties_of(states[start].sampling))
            for start, own in seen.items()
        )
        by_row = _upload(np.frombuffer(table).reshape(-1, 5), np.float64, scores)
        by_token = by_row.repeat_interleave(by_row[:, 1].long(), dim=0, output_size=len(ids))
        ops.penalize(scores.view(-1), by_token[:, 0].long() + ids, counts, by_token[:, 2:])
    if masks := {row: mask for row, (_, mask) in enumerate(samples) if mask}:
        mask_bytes = -(-vocab // 8)
        joined = bytearray().join(mask[:mask_bytes].ljust(mask_bytes, b"\0") for mask in masks.values())
        bits = _upload(joined, np.uint8, scores).view(-1, mask_bytes)
        rows = _Rows(list(masks), scores)
        scores = rows.replaced(scores, ops.apply_masks(rows.take(scores), bits))
    if barred := [start + each for start, state in states.items() if state.rules for each in state.rules.barred_ids()]:
        scores.view(-1).index_fill_(0, _upload(barred, np.int64, scores), -torch.inf)
    if avoided := [start + each for start, state in states.items() for each in state.avoided_ids()]:
        ops.avoid(scores, _upload(avoided, np.int64, scores))
    return scores


def _sample_randomly(scores: Tensor, states: list[SamplerState]) -> Tensor:
    """Apply each row's temperature, top-k, top-p and min-p, and sample its token."""
    vocab = scores.shape[1]
    samplings = [state.sampling for state in states]
    temperatures = np.clip([each.temperature for each in samplings], 1e-30, 1e30)
    weights = (scores - scores.amax(1, keepdim=True)).div_(_column(temperatures, np.float32, scores)).exp_()
    if top_k := {row: each.top_k for row, each in enumerate(samplings) if 0 < each.top_k < vocab}:
        rows = _Rows(list(top_k), scores)
        counts = _column(list(top_k.values()), np.int64, scores)
        kept = ops.keep_top_k(rows.take(weights), rows.take(scores), counts, max(top_k.values()))
        weights = rows.replaced(weights, kept)
    if top_p := {row: each.top_p for row, each in enumerate(samplings) if each.top_p < 1}:
        rows = _Rows(list(top_p), scores)
        limits = _column(list(top_p.values()), np.float64, scores)
        max_count = max(top_k[row] for row in top_p) if top_p.keys() <= top_k.keys() else vocab
        weights = rows.replaced(weights, ops.keep_top_p(rows.take(weights), limits, max_count))
    if any(min_p := [each.min_p for each in samplings]):
        weights.masked_fill_(weights < _column(min_p, np.float32, scores), 0)
    quantiles = uniforms([random_bytes(state.sampling.seed, state.sample_index, state.generated) for state in states])
    return ops.sample_tokens(weights, _column(quantiles, np.float64, scores))
