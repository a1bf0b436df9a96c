"""Executes step plans on a model, and keeps the persistent batch between them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from llm_engine.core.step import Drawn, StepPlan, Work
from llm_engine.models.base import Model
from llm_engine.sampling.sampler import Draw, LogitTask, Sampler, SamplerState, Score
from llm_engine.spec.batch import Batch
from llm_engine.spec.config import EngineConfig
from llm_engine.spec.errors import RequestError
from llm_engine.spec.sampling import Sampling, Token, TokenMask


@dataclass
class Row:
    token_ids: list[int]
    sampling: Sampling
    states: list[SamplerState]  # one for each sample


class _MaskNotReady(RequestError):
    """This error ends a draw before it has changed any state. It never leaves the runner."""


class _MaskReader:
    """This reads a mask once in a step, so that either all the samples of a row are drawn or none is."""

    def __init__(self, mask: TokenMask) -> None:
        self._mask = mask
        self._value: bytes | RequestError | None = None

    def __call__(self) -> bytes:
        self._value = self._value or self._mask.value or _MaskNotReady("internal_error", "the mask is not ready")
        if isinstance(self._value, RequestError):
            raise self._value.with_traceback(None)
        return self._value


class Runner:
    """A runner is used by one thread at a time."""

    def __init__(self, config: EngineConfig, model: Model) -> None:
        self.model = model
        self._sampler = Sampler(config)
        self._rows: dict[int, Row] = {}
        layout = config.layout
        shape = (config.max_num_seqs, len(layout.groups), layout.blocks_for(config.max_model_len))
        self._block_tables = np.zeros(shape, np.int32)

    def execute(self, plan: StepPlan) -> list[Drawn]:
        for row, token_ids, prompt_len, sampling, samples in plan.admissions:
            states = [self._sampler.start(sampling, sample, token_ids, prompt_len) for sample in samples]
            self._rows[row] = Row(token_ids, sampling, states)
        for row, group, first, blocks in plan.new_blocks:
            self._block_tables[row, group, first : first + len(blocks)] = blocks
        for source, target in plan.copies:
            self.model.kv.copy_block(source, target)

        tasks, first_row = [], 0
        for work in plan.work:
            tasks.append(self._tasks(work, first_row))
            first_row += max(0, work.end - work.logits_from)
        results = iter(self.model.step(self._batch(plan.work), [task for own in tasks for task in own]))
        return [self._collect(work, own, results) for work, own in zip(plan.work, tasks, strict=True)]

    def _batch(self, works: list[Work]) -> Batch:
        token_ids: list[int] = []
        positions: list[int] = []
        logit_rows: list[int] = []
        starts = [0]
        for row, start, end, logits_from, _ in works:
            token_ids += self._rows[row].token_ids[start:end]
            positions += range(start, end)
            logit_rows += range(starts[-1] + logits_from - start, len(token_ids))
            starts.append(len(token_ids))
        return Batch(
            token_ids=np.array(token_ids, np.int32),
            positions=np.array(positions, np.int32),
            query_starts=np.array(starts, np.int32),
            table_rows=np.array([work.row for work in works], np.int32),
            block_tables=self._block_tables,
            logit_rows=np.array(logit_rows, np.int32),
        )

    def _tasks(self, work: Work, first_row: int) -> list[LogitTask]:
        """The logits of known tokens score the prompt, and those of the last token draw the next for each sample."""
        row = self._rows[work.row]
        targets, top = row.token_ids[work.logits_from + 1 : work.end + 1], row.sampling.prompt_logprobs or 0
        tasks: list[LogitTask] = [Score(first_row + index, target, top) for index, target in enumerate(targets)]
        if work.end == len(row.token_ids):
            read_mask = _MaskReader(work.mask) if work.mask else None
            tasks += [Draw(first_row + len(targets), state, read_mask) for state in row.states]
        return tasks

    def _collect(self, work: Work, tasks: list[LogitTask], results: Iterator[Token | RequestError]) -> Drawn:
        """Take this work's share of the step's results."""
        drawn, error = Drawn([], []), None
        for task, result in zip(tasks, results, strict=False):
            if isinstance(result, RequestError):
                error = error or result
            else:
                (drawn.tokens if isinstance(task, Draw) else drawn.prompt_logprobs).append(result)
        if isinstance(error, _MaskNotReady):
            return Drawn([], drawn.prompt_logprobs, deferred=True)
        if error:
            return Drawn([], [], error)
        self._rows[work.row].token_ids += [token.id for token in drawn.tokens[:1]]
        return drawn
