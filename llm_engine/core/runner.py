"""The model runner executes the scheduler's step plans on a model, and keeps the persistent batch between them."""

from dataclasses import dataclass

import numpy as np

from llm_engine.core.step import SampledTokens, ScheduledTokens, StepPlan
from llm_engine.models.base import Model
from llm_engine.sampling.sampler import Draw, LogitTask, SamplerState, Score
from llm_engine.spec.batch import Batch
from llm_engine.spec.config import EngineConfig
from llm_engine.spec.errors import RequestError
from llm_engine.spec.sampling import Sampling, Token, TokenMask


@dataclass
class RowState:
    """This is what the runner remembers of the sequence in one row of the persistent batch."""

    token_ids: list[int]
    sampling: Sampling
    states: list[SamplerState]  # one for each sample
    adapter: str


class _MaskNotReady(RequestError):
    """This error ends a draw before it has changed any state. It never leaves the runner."""


class _MaskReader:
    """This reads a mask once in a step, so that either all the samples of a row are drawn or none is."""

    def __init__(self, mask: TokenMask) -> None:
        self._mask = mask
        self._value: bytes | RequestError | None = None

    def is_ready(self) -> bool:
        return self._mask.value is not None

    def __call__(self) -> bytes:
        self._value = self._value or self._mask.value or _MaskNotReady("internal_error", "the mask is not ready")
        if isinstance(self._value, RequestError):
            raise self._value.with_traceback(None)
        return self._value


class ModelRunner:
    """A runner turns each plan into a batch and sampling tasks for its model. One thread uses it at a time."""

    def __init__(self, config: EngineConfig, model: Model) -> None:
        self.model = model
        self._rows: dict[int, RowState] = {}
        layout = config.layout
        shape = (config.max_num_seqs, len(layout.groups), layout.blocks_for(config.max_model_len))
        self._block_tables = np.zeros(shape, np.int32)

    def execute(self, plan: StepPlan) -> list[SampledTokens]:
        """Apply the plan's changes to the batch, run one step, and return a result for each scheduled row."""
        for row, token_ids, prompt_len, sampling, samples, adapter in plan.admissions:
            states = [SamplerState.after(sampling, sample, token_ids, prompt_len) for sample in samples]
            self._rows[row] = RowState(token_ids, sampling, states, adapter)
        for row, group, first, blocks in plan.new_blocks:
            self._block_tables[row, group, first : first + len(blocks)] = blocks
        for source, target in plan.copies:
            self.model.kv.copy_block(source, target)

        batch, tasks, task_ends = self._prepare(plan.scheduled)
        results = self.model.step(batch, tasks)
        sampled, first = [], 0
        for scheduled, end in zip(plan.scheduled, task_ends, strict=True):
            if end - first == 1 and isinstance(tasks[first], Draw) and isinstance(token := results[first], Token):
                self._rows[scheduled.row].token_ids.append(token.id)
                sampled.append(SampledTokens([token], []))
            else:
                sampled.append(self._collect(scheduled, tasks[first:end], results[first:end]))
            first = end
        return sampled

    def _prepare(self, all_scheduled: list[ScheduledTokens]) -> tuple[Batch, list[LogitTask], list[int]]:
        """Lay the rows' tokens one after another. Return that batch, its tasks, and where each row's tasks end."""
        token_ids: list[int] = []
        positions: list[int] = []
        logit_rows: list[int] = []
        tasks: list[LogitTask] = []
        starts, task_ends = [0], []
        for scheduled in all_scheduled:
            row, start, end = self._rows[scheduled.row], scheduled.start, scheduled.end
            if start + 1 == len(row.token_ids) and len(row.states) == 1 and not scheduled.mask:
                # This is a plain decode, which is nearly every row, so it is spared the general case's slices.
                tasks.append(Draw(len(logit_rows), row.states[0]))
                logit_rows.append(len(token_ids))
                token_ids.append(row.token_ids[start])
                positions.append(start)
            else:
                tasks += self._tasks(scheduled, len(logit_rows))
                token_ids += row.token_ids[start:end]
                positions += range(start, end)
                logit_rows += range(starts[-1] + scheduled.logits_from - start, len(token_ids))
            starts.append(len(token_ids))
            task_ends.append(len(tasks))
        adapters = [self._rows[scheduled.row].adapter for scheduled in all_scheduled]
        batch = Batch(
            token_ids=np.array(token_ids, np.int32),
            positions=np.array(positions, np.int32),
            query_starts=np.array(starts, np.int32),
            table_rows=np.array([scheduled.row for scheduled in all_scheduled], np.int32),
            block_tables=self._block_tables,
            logit_rows=np.array(logit_rows, np.int32),
            adapters=tuple(adapters) if any(adapters) else (),
        )
        return batch, tasks, task_ends

    def _tasks(self, scheduled: ScheduledTokens, first_row: int) -> list[LogitTask]:
        """The logits of known tokens score the prompt, and those of the last token draw the next for each sample."""
        row = self._rows[scheduled.row]
        targets, top = row.token_ids[scheduled.logits_from + 1 : scheduled.end + 1], row.sampling.prompt_logprobs or 0
        tasks: list[LogitTask] = [Score(first_row + index, target, top) for index, target in enumerate(targets)]
        if scheduled.end == len(row.token_ids):
            reader = _MaskReader(scheduled.mask) if scheduled.mask else None
            is_ready = reader.is_ready if reader else None
            tasks += [Draw(first_row + len(targets), state, reader, is_ready) for state in row.states]
        return tasks

    def _collect(
        self, scheduled: ScheduledTokens, tasks: list[LogitTask], results: list[Token | RequestError]
    ) -> SampledTokens:
        """Sort one row's results into its drawn tokens and its prompt's logprobs, or find its error."""
        sampled, error = SampledTokens([], []), None
        for task, result in zip(tasks, results, strict=True):
            if isinstance(result, RequestError):
                error = error or result
            else:
                (sampled.tokens if isinstance(task, Draw) else sampled.prompt_logprobs).append(result)
        if isinstance(error, _MaskNotReady):
            return SampledTokens([], sampled.prompt_logprobs, deferred=True)
        if error:
            return SampledTokens([], [], error)
        self._rows[scheduled.row].token_ids += [token.id for token in sampled.tokens[:1]]
        return sampled
