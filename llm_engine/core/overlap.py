"""On a GPU, the next decode step is launched before the host has the tokens of this one.

Only its forward pass is launched ahead, on the sampled ids on the device. Its sampling is queued a step later, from
the samples' true states, so no token changes. The row of a sequence that has ended or was removed is discarded.
"""

import numpy as np

from llm_engine.backends.base import Model, NextStep, OverlappingModel
from llm_engine.config import EngineConfig
from llm_engine.core.encoder_scheduler import EncoderScheduler
from llm_engine.core.runner import ModelRunner
from llm_engine.core.scheduler import Scheduler
from llm_engine.core.sequence import Sequence
from llm_engine.core.step import SampledTokens, ScheduledTokens, SchedulerOutput, StepPlan
from llm_engine.sampling.sampler import LogitTask, SampleTask
from llm_engine.spec.batch import Batch
from llm_engine.spec.sampling import Token


class OverlappingScheduler(Scheduler):
    """A scheduler that plans a plain decode step together with the next one, and then keeps to that plan.

    The step ahead pins the blocks that it writes until its own `update`, like any other. So the caller must go on
    stepping until a step is empty, even if every sequence has ended.
    """

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self._ahead: SchedulerOutput | None = None

    def schedule(self, alone: Sequence | None = None) -> SchedulerOutput:
        if alone:
            return SchedulerOutput() if self._ahead else super().schedule(alone)
        step = self._ahead or super().schedule()
        self._ahead = self._plan_after(step)
        step.plan.following = self._ahead.plan if self._ahead else None
        return step

    def _plan_after(self, step: SchedulerOutput) -> SchedulerOutput | None:
        """Plan one more token for the step's sequences, if that is all that the next step could do."""
        if self.waiting and self._free_rows:
            return None
        ahead = SchedulerOutput()
        block_size = self._layout.block_size
        num_running = 0
        growing: list[tuple[Sequence, int]] = []  # those that need a new block, with their new lengths
        for sequence, scheduled in zip(step.sequences, step.plan.scheduled, strict=True):
            if not sequence.tables:
                continue
            num_running += 1
            end, sampling = scheduled.end, sequence.sampling
            if sequence.is_prefill or end < len(sequence.token_ids):
                return None
            if sampling.grammar is not None or sequence.request.adapter:
                return None
            if end + 1 < sequence.prompt_len + sampling.max_tokens:
                ahead.sequences.append(sequence)
                ahead.plan.scheduled.append(ScheduledTokens(sequence.row, end, end + 1, end))
                if end % block_size == 0:
                    growing.append((sequence, end + 1))
            elif self.waiting:
                return None  # Its row will be free.
        num_new_blocks = len(growing) * len(self._layout.groups)
        if not ahead.sequences or num_running < len(self.running) or num_new_blocks > self._pool.free:
            return None
        for sequence, length in growing:
            assert sequence.tables
            self.allocator.trim(sequence.tables)
            self._grow(sequence, sequence.tables, length, ahead)
        self._pin([table[-1] for each in ahead.sequences if each.tables for table in each.tables.blocks], ahead)
        return ahead


class OverlappingRunner(ModelRunner):
    """A runner that launches a plan's `following` before it waits for the plan's own tokens."""

    def __init__(self, config: EngineConfig, model: Model) -> None:
        super().__init__(config, model)
        assert isinstance(model, OverlappingModel) and model.overlap
        self._overlap = model.overlap
        self._launched: StepPlan | None = None

    def execute(self, plan: StepPlan) -> list[SampledTokens]:
        is_launched = plan is self._launched
        self._launched = plan.following
        if not (is_launched or plan.following):
            return super().execute(plan)
        tasks: list[LogitTask]
        if is_launched:
            batch = None
            tasks = [SampleTask(index, self._rows[each.row].states[0]) for index, each in enumerate(plan.scheduled)]
        else:
            self._apply(plan)
            batch, tasks, _ = self._prepare(plan.scheduled)
        results = self._overlap.step(batch, tasks, self._next_step(plan, plan.following) if plan.following else None)
        sampled = []
        for scheduled, result in zip(plan.scheduled, results, strict=True):  # Each row has one task.
            if isinstance(result, Token):
                self._rows[scheduled.row].token_ids.append(result.id)
                sampled.append(SampledTokens([result], []))
            else:
                sampled.append(SampledTokens([], [], result))
        return sampled

    def _next_step(self, plan: StepPlan, following: StepPlan) -> NextStep:
        self._apply(following)
        rows = np.array([each.row for each in following.scheduled], np.int32)
        batch = Batch(
            token_ids=np.zeros(len(rows), np.int32),
            positions=np.array([each.start for each in following.scheduled], np.int32),
            query_starts=np.arange(len(rows) + 1, dtype=np.int32),
            table_rows=rows,
            block_tables=self._block_tables,
            logit_rows=np.arange(len(rows), dtype=np.int32),
        )
        batch = self._with_images(batch, following.scheduled)
        if len(rows) == len(plan.scheduled):
            return NextStep(batch, list(range(len(rows))))
        return NextStep(batch, np.flatnonzero(np.isin([each.row for each in plan.scheduled], rows)).tolist())


def open_runner(config: EngineConfig, model: Model) -> ModelRunner:
    """Return a runner that overlaps steps if the model can. Drafts are made on the host, from each step's tokens."""
    if isinstance(model, OverlappingModel) and model.overlap and not config.speculate:
        return OverlappingRunner(config, model)
    return ModelRunner(config, model)


def open_scheduler(config: EngineConfig, runner: ModelRunner) -> Scheduler:
    """Return the scheduler whose plans suit the runner."""
    if config.is_encoder:
        return EncoderScheduler(config)
    return OverlappingScheduler(config) if isinstance(runner, OverlappingRunner) else Scheduler(config)
