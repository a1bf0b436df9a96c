"""A worker's step loop. The scheduler stays on the event loop, and only the model runs on a thread beside it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from math import inf
from typing import Protocol

from llm_engine.config import EngineConfig
from llm_engine.core.calibration import calibration_batches
from llm_engine.core.cost_model import CostModel
from llm_engine.core.driver import StepDriver
from llm_engine.core.runner import ModelRunner
from llm_engine.core.sequence import KVReservation, Sequence, SequenceGroup
from llm_engine.core.step import SchedulerOutput, SequenceOutput
from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.chain import TokenChain
from llm_engine.spec.costs import Calibration, StepShape, WorkerCosts
from llm_engine.spec.images import PromptImage
from llm_engine.speculation.draft_model import DraftModel
from node_runtime.grammar_masks import GrammarMasks
from worker_link.messages import Failed, Preempted, Started, Stepped, SteppingAlone, ToRouter

MAX_GIVE_WAY_S, GIVE_WAY_POLL_S = 1.0, 0.002
MASK_WAIT_FRACTION = 0.05  # of the last step's time
MAX_MASK_WAIT_S = 0.003
COSTS_REPORT_STEPS = 16


class Owner(Protocol):
    """The job that a sequence belongs to."""

    @property
    def remote_id(self) -> int: ...

    def on_started(self, cached_tokens: int) -> None:
        """React to a sequence that has joined the batch, with this many tokens that it need not compute."""

    def want_images(self, images: list[PromptImage]) -> None:
        """Have `give_embeddings` called for these images, which a sequence that has joined the batch lacks."""

    def on_computed(self, sequence: Sequence) -> None:
        """React to a step that has computed more of a prompt."""

    def on_tokens(self, outcome: SequenceOutput) -> None:
        """Take the tokens that a step has sampled, and send them on."""


class StepLoop:
    """A loop that steps the model while there is work, and gives each sequence's tokens to its owner."""

    def __init__(
        self,
        config: EngineConfig,
        runner: ModelRunner,
        cores: CoreShare,
        send: Callable[[ToRouter], None],
        flush: Callable[[], None],
        draft_model: DraftModel | None = None,
    ) -> None:
        self.runner, self._cores, self._send, self._flush = runner, cores, send, flush
        self._masks = GrammarMasks(config, self.wake)
        self._driver = StepDriver(config, runner, self._masks, draft_model)
        self.scheduler, self.speculator = self._driver.scheduler, self._driver.speculator
        self.config = config
        self._cost_model = CostModel(config, cores.threads, cores.host_cores)
        self._unreported_steps = 0
        self._owners: dict[Sequence, Owner] = {}
        self._model_thread = ThreadPoolExecutor(1, "step")
        self._changed = asyncio.Event()
        self._after_step: list[Callable[[], None]] = []
        self._reserving = asyncio.Lock()
        self._progress: tuple[int, float] | None = None  # during a step: the model's count, and when it was seen

    @property
    def last_step_s(self) -> float:
        return self._driver.model_s

    def add(self, sequence: Sequence, owner: Owner) -> None:
        self._owners[sequence] = owner
        self._driver.add(sequence)
        self.wake()

    def remove(self, sequence: Sequence) -> None:
        if self._owners.pop(sequence, None):
            self._driver.remove(sequence)
            self.wake()

    def suspend(self, sequence: Sequence) -> KVReservation | None:
        """Take a sequence out between two steps, and return its KV. Return None if it has ended."""
        return self._driver.suspend(sequence) if self._owners.pop(sequence, None) else None

    def give_embeddings(self, group: SequenceGroup, digest: bytes, embeddings: bytes) -> None:
        """Give an image's embeddings to those of a request's sequences that lack them."""
        for sequence in self._owners:
            if sequence.group is group and any(image.digest == digest for image in sequence.missing_images):
                sequence.embeddings[digest] = embeddings
        self.wake()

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
        now = asyncio.get_running_loop().time()
        if (count := self.runner.model.progress) != self._progress[0]:
            self._progress = count, now
        return now - self._progress[1]

    def take_costs(self, even_if_old: bool) -> WorkerCosts | None:
        """Return the fitted costs, if enough steps have been timed since they were last taken."""
        if self._unreported_steps < COSTS_REPORT_STEPS and not even_if_old:
            return None
        self._unreported_steps = 0
        return self._cost_model.report()

    async def calibrate(self, earlier: Calibration | None) -> Calibration:
        """Set the first costs, before `run`: from a like worker's calibration, or else from steps that are timed."""
        calibration = earlier or await self._time_steps()
        self._cost_model.calibrate(*calibration)
        return calibration

    async def _time_steps(self) -> Calibration:
        """Time a few steps of made-up sequences. Each shape comes twice, and its quicker time counts."""
        loop = asyncio.get_running_loop()
        times: dict[StepShape, float] = {}
        self._cores.set_busy(True)
        for sequences in calibration_batches(self.config, self.scheduler):
            for sequence in sequences:
                self.scheduler.add(sequence)
            while (step := self.scheduler.schedule()).sequences or step.preempted:
                if step.sequences:
                    start_s = loop.time()
                    results = await loop.run_in_executor(self._model_thread, self.runner.execute, step.plan)
                    self.scheduler.update(step, results, lambda _: None)
                    shape = step.plan.shape._replace(row_context=0)  # The contexts differ by a token or two.
                    times[shape] = min(loop.time() - start_s, times.get(shape, inf))
        threads = self._cores.share()
        self._cores.set_busy(False)
        return Calibration(times, threads)

    async def run(self) -> None:
        """Step until cancelled. An error of a step ends the loop, since the KV pool can no longer be trusted."""
        try:
            while True:
                if self._cores.is_in_the_way:
                    await self._give_way()
                # Suspects of earlier crashes take turns with each other, and with the batch of all the others.
                sequences = self.scheduler.running + self.scheduler.waiting
                suspects = [each for each in sequences if each.isolated_until and each.is_isolated]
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

    async def _give_way(self) -> None:
        """Lend the cores to a neighbour's urgent prompt. The pause is bounded, since that neighbour may hang."""
        clock = asyncio.get_running_loop().time
        until_s = clock() + MAX_GIVE_WAY_S
        while self._cores.is_in_the_way and clock() < until_s and not self.scheduler.has_urgent_prompt:
            self._cores.set_busy(False)
            await asyncio.sleep(GIVE_WAY_POLL_S)

    async def _step(self, alone: Sequence | None) -> bool:
        """Run one step, of the shared batch or of the sequence `alone`, and return whether there was work."""
        clock, threads = asyncio.get_running_loop().time, self._cores.share()
        start_s = clock()
        self.scheduler.costs = self._cost_model.costs(threads)
        step = self.scheduler.schedule(alone)
        self._cores.set_urgent(step.is_urgent)
        self._announce(step)
        if step.has_plan:
            if alone and step.sequences:
                self._send(SteppingAlone(self._owners[alone].remote_id))
                self._flush()
            await self._execute(step)
            if step.sequences:
                self._record(step.plan.shape, clock() - start_s, threads)
            if alone:
                self._flush()  # Otherwise a crash in the next step could be blamed on this one.
            while self._after_step:
                self._after_step.pop()()
        self.wake()
        return bool(step.has_plan or step.preempted)

    async def _execute(self, step: SchedulerOutput) -> None:
        """Run a step's model calls on their thread, and pass each output to its owner."""
        loop = asyncio.get_running_loop()
        self._cores.set_busy(True)
        self._progress = self.runner.model.progress, loop.time()
        if self.config.speculate and all(sequence.mask and not sequence.is_prefill for sequence in step.sequences):
            await self._await_masks(step)
        for model_call in self._driver.execute(step, loop.time):
            await loop.run_in_executor(self._model_thread, model_call)
        self._progress = None
        for output in self._driver.update(step, lambda sequence: self._owners[sequence].on_computed(sequence)):
            owner = self._owners.pop(output.sequence) if output.ended else self._owners[output.sequence]
            if output.error:
                self._send(Failed(owner.remote_id, output.error.code, output.error.message))
            else:
                owner.on_tokens(output)

    def _record(self, shape: StepShape, seconds: float, threads: int) -> None:
        """Fit the costs to a step that has ended, and tell the router where its time went."""
        self._cost_model.observe(shape, seconds, threads, self._cores.share())
        self._unreported_steps += 1
        costs = self.scheduler.costs
        streams_s = costs.decode_s(shape.rows, shape.row_context) - costs.step_s
        self._send(Stepped(seconds, costs.seconds(shape) - streams_s - costs.step_s, streams_s))

    async def _await_masks(self, step: SchedulerOutput) -> None:
        """Wait a moment for the step's masks, since the tokens that they force make the best drafts."""
        with suppress(TimeoutError):
            async with asyncio.timeout(min(MASK_WAIT_FRACTION * self.last_step_s, MAX_MASK_WAIT_S)):
                for each in step.plan.scheduled:
                    while each.mask and each.mask.value is None:
                        each.mask.awaited = True
                        await self._changed.wait()

    def _announce(self, step: SchedulerOutput) -> None:
        """Tell the router which sequences the step preempts and starts."""
        for sequence in step.preempted:
            self._send(Preempted(self._owners[sequence].remote_id, sequence.samples))
        for sequence, cached_tokens, recomputed_tokens in step.started:
            self._owners[sequence].on_started(cached_tokens)
            self._send(Started(self._owners[sequence].remote_id, sequence.samples, cached_tokens, recomputed_tokens))
            if images := sequence.missing_images:
                self._owners[sequence].want_images(images)
