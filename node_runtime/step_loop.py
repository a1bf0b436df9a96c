"""The step loop runs continuous batching. The scheduler stays on the event loop; only the model runs beside it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Protocol

from llm_engine.config import EngineConfig
from llm_engine.core.runner import ModelRunner
from llm_engine.core.scheduler import Scheduler
from llm_engine.core.sequence import KVReservation, Sequence
from llm_engine.core.speculator import Proposals, Speculator
from llm_engine.core.step import SchedulerOutput, SequenceOutput
from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.chain import TokenChain
from llm_engine.speculation.draft_model import DraftModel
from node_runtime.grammar_masks import GrammarMasks
from worker_link.messages import Failed, Preempted, Started, Stepped, SteppingAlone, ToRouter

# If all its sequences decode under grammars, a step waits this share of the last for masks that may force tokens.
MASK_WAIT_SHARE, LONGEST_MASK_WAIT_S = 0.05, 0.003


class Owner(Protocol):
    """An owner is the job that a sequence belongs to."""

    @property
    def remote_id(self) -> int: ...

    def on_computed(self, sequence: Sequence) -> None:
        """React to a step that has computed more of a prompt."""

    def on_tokens(self, outcome: SequenceOutput) -> None:
        """Take the tokens that a step has drawn, and send them on."""


class StepLoop:
    """This class steps the model while there is work, and gives each sequence's tokens to its owner."""

    def __init__(
        self,
        config: EngineConfig,
        scheduler: Scheduler,
        runner: ModelRunner,
        cores: CoreShare,
        send: Callable[[ToRouter], None],
        flush: Callable[[], None],
        draft_model: DraftModel | None = None,
    ) -> None:
        self.scheduler, self.runner = scheduler, runner
        self.speculator = Speculator(config, scheduler, draft_model)
        self._speculate, self._mask_wait_s = config.speculate, 0.0
        self._cores, self._send, self._flush = cores, send, flush
        self._owners: dict[Sequence, Owner] = {}
        self._masks = GrammarMasks(config, self.wake)
        self._model_thread = ThreadPoolExecutor(1, "step")
        self._changed = asyncio.Event()
        self._after_step: list[Callable[[], None]] = []
        self._reserving = asyncio.Lock()
        self._progress: tuple[int, float] | None = None  # during a step: the model's count, and when it was seen

    def add(self, sequence: Sequence, owner: Owner) -> None:
        self._owners[sequence] = owner
        self._masks.request(sequence)
        self.scheduler.add(sequence)
        self.wake()

    def remove(self, sequence: Sequence) -> None:
        if self._owners.pop(sequence, None):
            self._masks.release(sequence)
            self.scheduler.remove(sequence)
            self.wake()

    def suspend(self, sequence: Sequence) -> KVReservation | None:
        """Take a sequence out between two steps, and return its KV. Return None if it has ended."""
        self._masks.release(sequence)
        return self.scheduler.suspend(sequence) if self._owners.pop(sequence, None) else None

    def between_steps(self, callback: Callable[[], None]) -> None:
        """Call back as soon as no step is under way. Until then, a new sequence's tables may be ahead of its KV."""
        if self._progress is None:
            callback()
        else:
            self._after_step.append(callback)

    def drop(self, reservation: KVReservation) -> None:
        """Free KV that was set aside."""
        self.scheduler.drop(reservation)
        self.wake()

    def try_reserve(self, chain: TokenChain, length: int) -> KVReservation | None:
        """Reserve ahead of need, unless a request that is ready to run waits for blocks."""
        return None if self._reserving.locked() else self.scheduler.reserve(chain, length, imminent=False)

    async def reserve(self, chain: TokenChain, length: int) -> KVReservation:
        """Wait in line for blocks, holding none."""
        async with self._reserving:
            while not (reservation := self.scheduler.reserve(chain, length, imminent=True)):
                await self._changed.wait()
            return reservation

    def wake(self) -> None:
        """Wake whoever waits. Call this whenever there may be new work, or free blocks."""
        self._changed.set()
        self._changed.clear()

    def stalled_s(self) -> float:
        """Return for how long the current step has finished no layer."""
        if self._progress is None:
            return 0.0
        now, count = asyncio.get_running_loop().time(), self.runner.model.progress
        if count != self._progress[0]:
            self._progress = count, now
        return now - self._progress[1]

    async def run(self) -> None:
        """Step until cancelled. An error of a step ends the loop, since the KV pool can no longer be trusted."""
        try:
            while True:
                # Suspects of earlier crashes take turns with each other, and with the batch of all the others.
                suspects = [
                    s for s in self.scheduler.running + self.scheduler.waiting if s.isolated_until and s.is_isolated
                ]
                worked = not suspects and await self._step(None)
                for suspect in suspects:
                    worked |= await self._step(suspect)
                    worked |= await self._step(None)
                if not worked:
                    self._cores.set_busy(False)
                    await self._changed.wait()
        finally:
            self._cores.set_busy(False)
            self._masks.close()
            self._model_thread.shutdown()
            self.speculator.close()

    async def _step(self, alone: Sequence | None) -> bool:
        """Run one step, of the shared batch or of the sequence `alone`, and tell whether there was work."""
        loop, step = asyncio.get_running_loop(), self.scheduler.schedule(alone)
        self._announce(step)
        if step.sequences:
            if alone:
                self._send(SteppingAlone(self._owners[alone].remote_id))
                self._flush()
            self._cores.set_busy(True)
            self._progress = self.runner.model.progress, (start := loop.time())
            proposals = await self._add_drafts(step)
            drafted_at = loop.time()
            results = await loop.run_in_executor(self._model_thread, self.runner.execute, step.plan)
            self._progress = None
            self.speculator.observe(step, proposals, results, model_s := loop.time() - drafted_at)
            self._mask_wait_s = min(MASK_WAIT_SHARE * model_s, LONGEST_MASK_WAIT_S)
            outcomes = self.scheduler.update(step, results, lambda s: self._owners[s].on_computed(s))
            self._deliver(outcomes)
            self._send(Stepped(step.plan.tokens, len(step.sequences), loop.time() - start))
            if alone:
                self._flush()  # else a crash in the next step could be blamed on this one
            while self._after_step:
                self._after_step.pop()()
        self.wake()
        return bool(step.sequences or step.preempted)

    async def _add_drafts(self, step: SchedulerOutput) -> Proposals:
        """Add drafts to a step that is under way, and start on the masks of their rows."""
        if self._speculate and all(sequence.mask and not sequence.is_prefill for sequence in step.sequences):
            await self._await_masks(step)
        proposals, loop = self.speculator.propose(step), asyncio.get_running_loop()
        if proposals.for_model:
            await loop.run_in_executor(self._model_thread, self.speculator.run_draft_model, proposals, loop.time)
        for sequence, draft in self.speculator.add_drafts(step, proposals):
            if draft.masks:
                self._masks.request_draft(sequence, draft)
        return proposals

    async def _await_masks(self, step: SchedulerOutput) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._mask_wait_s):
                for each in step.plan.scheduled:
                    while each.mask and each.mask.value is None:
                        each.mask.awaited = True
                        await self._changed.wait()

    def _announce(self, step: SchedulerOutput) -> None:
        """Tell the router which sequences the step preempts and starts."""
        for sequence in step.preempted:
            self._send(Preempted(self._owners[sequence].remote_id, sequence.samples))
        for sequence, found, recomputed in step.started:
            self._send(Started(self._owners[sequence].remote_id, sequence.samples, found, recomputed))

    def _deliver(self, outcomes: list[SequenceOutput]) -> None:
        """Pass each outcome to its owner."""
        for outcome in outcomes:
            sequence = outcome.sequence
            owner = self._owners.pop(sequence) if outcome.ended else self._owners[sequence]
            if outcome.ended:
                self._masks.release(sequence)
            elif sequence.sampling.grammar is not None:
                self._masks.request(sequence)
            if outcome.error:
                self._send(Failed(owner.remote_id, outcome.error.code, outcome.error.message))
            else:
                owner.on_tokens(outcome)
