"""An encoder's scheduler. An input cannot be cut into chunks, and it needs no KV blocks."""

from llm_engine.cache.allocator import BlockTables
from llm_engine.core.ordering import by_precedence
from llm_engine.core.scheduler import Scheduler
from llm_engine.core.sequence import Sequence
from llm_engine.core.step import ScheduledTokens, SchedulerOutput


class EncoderScheduler(Scheduler):
    """Each input starts and ends in one step. The step's first may be longer than the budget."""

    def _schedule(self, running: list[Sequence], waiting: list[Sequence]) -> SchedulerOutput:
        step, budget = SchedulerOutput(), self._budget_beside([])
        for sequence in by_precedence(waiting)[: len(self._free_rows)]:
            length = len(sequence.token_ids)
            if step.sequences and budget.slice(sequence, 0) < length:
                break
            budget.spend(sequence, 0, length)
            self._start(sequence, BlockTables(sequence.chain, [], 0), step)
            step.sequences.append(sequence)
            step.plan.scheduled.append(ScheduledTokens(sequence.row, 0, length, sequence.first_needed_logits))
        return step
