"""This engine runs offline batches in the caller's own process, with the scheduler and the runner of a worker."""

import time
from collections.abc import Callable, Generator, Iterable
from typing import NamedTuple

from llm_engine.checkpoint.lora.content import hold_adapter
from llm_engine.config import EngineConfig
from llm_engine.core.loader import load_draft_model, load_model
from llm_engine.core.overlap import open_runner, open_scheduler
from llm_engine.core.sequence import Sequence, SequenceGroup
from llm_engine.core.speculator import Speculator
from llm_engine.core.step import SampledTokens, SchedulerOutput, SequenceOutput
from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.errors import RequestError
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import FinishReason, Output, Token, TokenMask
from llm_engine.text.grammar.matcher import GrammarCompiler, GrammarMatcher


class EngineOutput(NamedTuple):
    """This is one token of one sample. `prompt` is the index of its request in the batch."""

    prompt: int
    sample: int
    token: Token | None  # None only when max_tokens is 0
    finish_reason: FinishReason | None
    cached_tokens: int
    prompt_logprobs: list[Token]
    embedding: bytes = b""


class Engine:
    """An engine takes the same two stages as a cluster: a prefill draws the first tokens, and each sample resumes."""

    def __init__(self, config: EngineConfig, cores: CoreShare | None = None) -> None:
        cores = cores or CoreShare()
        self._adapter_files = [hold_adapter(adapter.id) for adapter in config.all_adapters]
        self._runner = open_runner(config, load_model(config, cores))
        self._scheduler = open_scheduler(config, self._runner)
        self._speculator = Speculator(config, self._scheduler, load_draft_model(config, cores))
        self._grammars = GrammarCompiler(config)
        self._prompts: dict[Sequence, int] = {}  # every live sequence, with the index of its prompt
        self._stopped: set[tuple[int, int | None]] = set()  # (prompt, sample)

    def generate(
        self, requests: Iterable[EngineRequest], on_error: Callable[[int, RequestError], None] | None = None
    ) -> Generator[EngineOutput, None, None]:
        """Yield every token of every sample, for one batch at a time.

        A prompt that fails raises RequestError. With `on_error` it ends alone, and its index and error go there.
        """
        groups = [SequenceGroup(request, order=index) for index, request in enumerate(requests)]
        prefills = [group.prefill(keep=True) for group in groups]
        cached: dict[int, int] = {}
        matchers: dict[int, GrammarMatcher] = {}
        try:
            for index, prefill in enumerate(prefills):
                self._add(prefill, index)
            while self._prompts:
                step = self._scheduler.schedule()
                self._fill_masks(step, matchers)
                for start in step.started:
                    cached.setdefault(self._prompts[start.sequence], start.cached_tokens)
                results = self._execute(step, matchers) if step.sequences else []
                produced = []
                for outcome in self._scheduler.update(step, results, on_computed=lambda _: None):
                    if (index := self._prompts.get(outcome.sequence, -1)) < 0:
                        continue  # Another sample of its prompt failed in this step.
                    if outcome.error and on_error:
                        self.stop(index)
                        on_error(index, outcome.error)
                        continue
                    for sample, token, reason in self._apply(outcome, groups[index]):
                        scores = prefills[index].prompt_logprobs
                        produced.append(
                            EngineOutput(index, sample, token, reason, cached[index], scores, outcome.embedding)
                        )
                # A caller that stops a sample must get no more of it, though the step may have made more.
                for each in produced:
                    if self._stopped.isdisjoint([(each.prompt, each.sample), (each.prompt, None)]):
                        yield each
        finally:
            for sequence in self._prompts:
                self._scheduler.remove(sequence)
            for prefill in prefills:
                if prefill.reservation:
                    self._scheduler.drop(prefill.reservation)
            # A step that was launched ahead still pins blocks. Whatever writes them next is queued behind it.
            self._scheduler.allocator.pool.release(self._scheduler.schedule().pinned)
            self._prompts.clear()
            self._stopped.clear()

    def stop(self, prompt: int, sample: int | None = None) -> None:
        """End one sample of the batch that is being generated, or all samples of a prompt."""
        self._stopped.add((prompt, sample))
        for sequence, index in list(self._prompts.items()):
            if index == prompt and (sample is None or sequence.samples == (sample,)):
                self._scheduler.remove(sequence)
                del self._prompts[sequence]

    def close(self) -> None:
        self._runner.model.close()
        self._speculator.close()
        for file in self._adapter_files:
            file.close()

    def _add(self, sequence: Sequence, index: int) -> None:
        self._prompts[sequence] = index
        self._scheduler.add(sequence)

    def _execute(self, step: SchedulerOutput, matchers: dict[int, GrammarMatcher]) -> list[SampledTokens]:
        """Add drafts to a step, and run it."""
        proposals = self._speculator.propose(step)
        if proposals.for_model:
            self._speculator.run_draft_model(proposals, time.perf_counter)
        for sequence, draft in self._speculator.add_drafts(step, proposals):
            if draft.masks:
                values = matchers[self._prompts[sequence]].draft_masks(sequence.samples[0], draft.token_ids)
                for mask, value in zip(draft.masks, values, strict=False):
                    mask.value = value
        start_s = time.perf_counter()
        results = self._runner.execute(step.plan)
        self._speculator.observe(step, proposals, results, time.perf_counter() - start_s)
        return results

    def _fill_masks(self, step: SchedulerOutput, matchers: dict[int, GrammarMatcher]) -> None:
        """Compute the step's token masks before it runs. An offline batch has no stream that they could delay."""
        if matchers:
            for index in matchers.keys() - self._prompts.values():
                del matchers[index]
        for place, sequence in enumerate(step.sequences):
            if sequence.needs_mask and sequence.sampling.grammar:
                index, sample = self._prompts[sequence], sequence.samples[0]
                try:
                    if index not in matchers:
                        matchers[index] = GrammarMatcher(self._grammars, sequence.sampling.grammar, sequence.request.n)
                    new_ids = sequence.token_ids[sequence.prompt_len + matchers[index].positions[sample] :]
                    sequence.mask = TokenMask(matchers[index].next_mask(sample, new_ids))
                    sequence.mask.forced = matchers[index].forced_tokens(sample)
                except RequestError as error:  # The step reports it, after it has released its blocks.
                    sequence.mask = TokenMask(error)
                step.plan.scheduled[place].mask = sequence.mask

    def _apply(self, outcome: SequenceOutput, group: SequenceGroup) -> list[Output]:
        """Return a sequence's new outputs. When a prefill ends, add a sequence for each sample that goes on."""
        if outcome.error:
            raise outcome.error
        sequence = outcome.sequence
        index = self._prompts.pop(sequence) if outcome.ended else self._prompts[sequence]
        if not sequence.is_prefill:
            return outcome.outputs()
        firsts = group.request.sampling.first_outputs(outcome.tokens, group.request.n)
        for sample, token, reason in firsts:
            if token and not reason:
                self._add(group.resume(sample, token.id, sequence.reservation), index)
        if sequence.reservation and not sequence.reservation.waiters:
            self._scheduler.drop(sequence.reservation)
        return firsts
