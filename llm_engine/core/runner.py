"""The model runner executes the scheduler's step plans on a model, and keeps the persistent batch between them."""

from dataclasses import replace
from typing import cast

import numpy as np

from llm_engine.backends.base import Model, RecurrentModel
from llm_engine.config import EngineConfig
from llm_engine.core.image_rows import SequenceImages, with_images
from llm_engine.core.pooler import Pooler
from llm_engine.core.state_tables import StateTables
from llm_engine.core.step import RowState, SampledTokens, ScheduledTokens, StepPlan
from llm_engine.sampling.sampler import LogitTask, MaskNotReady, SampleTask, ScoreTask
from llm_engine.spec.batch import Batch, Ints
from llm_engine.spec.errors import RequestError
from llm_engine.spec.sampling import Token


class ModelRunner:
    """A runner that turns each plan into a `Batch` and tasks for its logits. One thread uses it at a time."""

    def __init__(self, config: EngineConfig, model: Model) -> None:
        self.model = model
        self._rows: dict[int, RowState] = {}
        layout = config.layout
        shape = (config.max_num_seqs, len(layout.groups), layout.blocks_for(config.max_model_len))
        self._block_tables = np.zeros(shape, np.int32)
        self._states = StateTables(config, cast(RecurrentModel, model)) if layout.state else None
        self._pooler = Pooler(config) if config.pooling else None
        self._vision = config.vision

    def execute(self, plan: StepPlan) -> list[SampledTokens]:
        """Apply the plan's changes to the batch, run one step, and return a result for each scheduled row."""
        self._apply(plan)
        if not plan.scheduled:
            return []
        if not self._pooler:
            return self._run(plan.scheduled, None)
        # A reranker that reads logits can generate too. Its two kinds of rows take a pass each.
        pooled = [each for each in plan.scheduled if self._rows[each.row].request.pool_from is not None]
        others = [each for each in plan.scheduled if self._rows[each.row].request.pool_from is None]
        results: dict[int, SampledTokens] = {}
        for scheduled, pooler in ((pooled, self._pooler), (others, None)):
            if scheduled:
                results.update(zip([each.row for each in scheduled], self._run(scheduled, pooler), strict=True))
        return [results[each.row] for each in plan.scheduled]

    def _run(self, all_scheduled: list[ScheduledTokens], pooler: Pooler | None) -> list[SampledTokens]:
        """Run the model on these rows, and pool its results or else sample from them."""
        batch, tasks, task_ends = self._prepare(all_scheduled)
        if pooler:
            batch = replace(batch, token_types=self._token_types(all_scheduled))
            sampled = pooler.pool(all_scheduled, self.model.forward(batch))
        else:
            sampled = self._sample(all_scheduled, batch, tasks, task_ends)
        if self._states and batch.states:
            self._states.settle(batch.states, all_scheduled, sampled)
        return sampled

    def _token_types(self, all_scheduled: list[ScheduledTokens]) -> Ints:
        """Return the type of each token of the step, which is 1 in the second text of a pair."""
        types = [
            np.arange(each.start, each.end) >= (self._rows[each.row].request.second_type_from or each.end)
            for each in all_scheduled
        ]
        return np.concatenate(types).astype(np.int32)

    def _apply(self, plan: StepPlan) -> None:
        """Make the plan's changes to the persistent batch, and its copies of blocks."""
        for new in plan.admissions:
            new.reset_states()
            self._rows[new.row] = new
            if self._pooler:
                self._pooler.admit(new.row, len(new.token_ids))
        for row, group, first, blocks in plan.new_blocks:
            self._block_tables[row, group, first : first + len(blocks)] = blocks
        if self._states:
            for row, blocks in plan.new_states:
                self._states.blocks[row] = blocks
        for source, target in plan.copies:
            self.model.kv.copy_block(source, target)

    def _sample(
        self, all_scheduled: list[ScheduledTokens], batch: Batch, tasks: list[LogitTask], task_ends: list[int]
    ) -> list[SampledTokens]:
        """Run the step, and divide the results of its tasks among its rows."""
        results = self.model.step(batch, tasks)
        sampled, first = [], 0
        for scheduled, end in zip(all_scheduled, task_ends, strict=True):
            if end - first == 1 and isinstance(tasks[first], SampleTask) and isinstance(token := results[first], Token):
                self._rows[scheduled.row].token_ids.append(token.id)
                sampled.append(SampledTokens([token], []))
            elif scheduled.draft and isinstance(results[first], Token):
                sampled.append(self._verify(scheduled, tasks[first:end], results[first:end]))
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
            if start + 1 == len(row.token_ids) and len(row.states) == 1 and not (scheduled.mask or scheduled.draft):
                # The fast path of nearly every row: a plain decode needs no slices.
                tasks.append(SampleTask(len(logit_rows), row.states[0]))
                logit_rows.append(len(token_ids))
                token_ids.append(row.token_ids[start])
                positions.append(start)
            else:
                tasks += self._tasks(scheduled, len(logit_rows))
                drafted = scheduled.draft.token_ids if scheduled.draft else []
                token_ids += row.token_ids[start:end] + drafted
                positions += range(start, end + len(drafted))
                logit_rows += range(starts[-1] + scheduled.logits_from - start, len(token_ids))
            starts.append(len(token_ids))
            task_ends.append(len(tasks))
        adapters = [self._rows[scheduled.row].request.adapter for scheduled in all_scheduled]
        batch = Batch(
            token_ids=np.array(token_ids, np.int32),
            positions=np.array(positions, np.int32),
            query_starts=np.array(starts, np.int32),
            table_rows=np.array([scheduled.row for scheduled in all_scheduled], np.int32),
            block_tables=self._block_tables,
            logit_rows=np.array(logit_rows, np.int32),
            states=self._states.for_step(all_scheduled) if self._states else None,
            adapters=tuple(adapters) if any(adapters) else (),
        )
        return self._with_images(batch, all_scheduled), tasks, task_ends

    def _with_images(self, batch: Batch, all_scheduled: list[ScheduledTokens]) -> Batch:
        if not (self._vision and any(self._rows[each.row].request.images for each in all_scheduled)):
            return batch
        sequences = [SequenceImages(self._rows[each.row].request, each.embeddings or {}) for each in all_scheduled]
        return with_images(batch, sequences, self._vision)

    def _tasks(self, scheduled: ScheduledTokens, first_row: int) -> list[LogitTask]:
        """Return a row's tasks: to score its prompt, to sample after its last token, and after each drafted one."""
        row = self._rows[scheduled.row]
        if row.request.pool_from is not None:
            return []
        targets = row.token_ids[scheduled.logits_from + 1 : scheduled.end + 1]
        top = row.request.sampling.prompt_logprobs or 0
        tasks: list[LogitTask] = [ScoreTask(first_row + index, target, top) for index, target in enumerate(targets)]
        if scheduled.end == len(row.token_ids):
            tasks += [SampleTask(first_row + len(targets), state, scheduled.mask) for state in row.states]
        if draft := scheduled.draft:
            state = row.states[0]
            for index, token_id in enumerate(draft.token_ids):
                state = state.followed_by(token_id)  # as the sample has it if the draft is right so far
                mask = draft.masks[index] if draft.masks else None
                tasks.append(SampleTask(first_row + 1 + index, state, mask, token_id))
        return tasks

    def _verify(
        self, scheduled: ScheduledTokens, tasks: list[LogitTask], results: list[Token | RequestError]
    ) -> SampledTokens:
        """Keep a row's sampled tokens up to and including the first that differs from its draft."""
        row = self._rows[scheduled.row]
        tokens: list[Token] = []
        for task, result in zip(tasks, results, strict=True):
            assert isinstance(task, SampleTask)
            # An error in a later row is left to the next step, which meets it as a step without a draft would.
            if isinstance(result, RequestError) or (tokens and task.drafted != tokens[-1].id):
                break
            tokens.append(result)
            row.states[0] = task.state
            if row.request.sampling.finish_reason(result.id, task.state.generated):
                break
        row.token_ids += [token.id for token in tokens]
        return SampledTokens(tokens, [], accepted=len(tokens) - 1)

    def _collect(
        self, scheduled: ScheduledTokens, tasks: list[LogitTask], results: list[Token | RequestError]
    ) -> SampledTokens:
        """Sort one row's results into its prompt's logprobs and its sampled tokens, or return its first error."""
        row = self._rows[scheduled.row]
        sampled = SampledTokens([], [])
        for task, result in zip(tasks, results, strict=True):
            if isinstance(result, MaskNotReady):
                if len(row.states) > 1:  # The mask may have come in time for the later samples.
                    row.reset_states()
                return SampledTokens([], sampled.prompt_logprobs, deferred=True)
            if isinstance(result, RequestError):
                return SampledTokens([], [], result)
            (sampled.tokens if isinstance(task, SampleTask) else sampled.prompt_logprobs).append(result)
        row.token_ids += [token.id for token in sampled.tokens[:1]]
        return sampled
