"""The one course of a step, for `LLM` and for the workers:

    step = driver.scheduler.schedule()
    for model_call in driver.execute(step, clock):
        model_call()
    outputs = driver.update(step, on_computed)

Only the model calls take time. A worker makes them on another thread, so that its event loop can add, remove and
reserve meanwhile. `LLM` makes them in place, and so needs neither a thread nor an event loop.
"""

from collections.abc import Callable, Iterator
from typing import Protocol

from llm_engine.config import EngineConfig
from llm_engine.core.overlap import open_scheduler
from llm_engine.core.runner import ModelRunner
from llm_engine.core.sequence import KVReservation, Sequence
from llm_engine.core.speculator import Speculator
from llm_engine.core.step import Draft, SampledTokens, SchedulerOutput, SequenceOutput
from llm_engine.speculation.draft_model import DraftModel


class MaskSource(Protocol):
    """What computes the token masks of grammars. A mask that is late holds up only its own sequence or draft."""

    def request(self, sequence: Sequence) -> None:
        """Give the sequence a mask for its next token, if it needs one. Its value may come later."""

    def request_draft(self, sequence: Sequence, draft: Draft) -> None: ...

    def release(self, sequence: Sequence) -> None: ...


class StepDriver:
    """A scheduler, a speculator, grammar masks and a runner, which are stepped together."""

    def __init__(
        self, config: EngineConfig, runner: ModelRunner, masks: MaskSource, draft_model: DraftModel | None
    ) -> None:
        self.scheduler = open_scheduler(config, runner)
        self.speculator = Speculator(config, self.scheduler, draft_model)
        self.model_s = 0.0  # the served model's time for the last step
        self._runner, self._masks = runner, masks
        self._results: list[SampledTokens] = []

    def add(self, sequence: Sequence) -> None:
        self._masks.request(sequence)
        self.scheduler.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._masks.release(sequence)
        self.scheduler.remove(sequence)

    def suspend(self, sequence: Sequence) -> KVReservation:
        self._masks.release(sequence)
        return self.scheduler.suspend(sequence)

    def execute(self, step: SchedulerOutput, clock: Callable[[], float]) -> Iterator[Callable[[], None]]:
        """Add drafts to a planned step, and run it. Each call that this yields must end before it goes on."""
        if not step.sequences:
            yield lambda: self._run(step)
            return
        proposals = self.speculator.propose(step)
        if proposals.for_model:
            yield lambda: self.speculator.run_draft_model(proposals, clock)
        for sequence, draft in self.speculator.add_drafts(step, proposals):
            if draft.masks:
                self._masks.request_draft(sequence, draft)
        start_s = clock()
        yield lambda: self._run(step)
        self.model_s = clock() - start_s
        self.speculator.observe(step, proposals, self._results, self.model_s)

    def update(self, step: SchedulerOutput, on_computed: Callable[[Sequence], None]) -> list[SequenceOutput]:
        """Apply the step that was executed, as `Scheduler.update` does, and request the next masks."""
        outputs = self.scheduler.update(step, self._results, on_computed)
        for output in outputs:
            if output.ended:
                self._masks.release(output.sequence)
            elif output.sequence.sampling.grammar is not None:
                self._masks.request(output.sequence)
        return outputs

    def _run(self, step: SchedulerOutput) -> None:
        self._results = self._runner.execute(step.plan)
