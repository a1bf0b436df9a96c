"""The engine of `LLM`, which runs offline batches in the caller's own thread."""

import time
from collections.abc import Callable, Generator, Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from llm_engine.checkpoint.lora.content import hold_adapter
from llm_engine.config import EngineConfig
from llm_engine.core.driver import StepDriver
from llm_engine.core.image_encoder import CachingImageEncoder
from llm_engine.core.loader import load_draft_model, load_model
from llm_engine.core.overlap import open_runner
from llm_engine.core.sequence import Sequence, SequenceGroup
from llm_engine.core.step import Draft, SchedulerOutput, SequenceOutput
from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.errors import RequestError
from llm_engine.spec.images import ImageFiles
from llm_engine.spec.precedence import Precedence
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import FinishReason, Output, Token, TokenMask
from llm_engine.text.grammar.matcher import GrammarCompiler, GrammarMatcher


class EngineOutput(NamedTuple):
    """One token of one sample. `prompt` is the index of its request in the batch."""

    prompt: int
    sample: int
    token: Token | None  # None only when max_tokens is 0
    finish_reason: FinishReason | None
    cached_tokens: int
    prompt_logprobs: list[Token]
    embedding: bytes


class Engine:
    """One model that takes a cluster's two stages: a prefill gives the first tokens, and each sample resumes."""

    def __init__(self, config: EngineConfig, cores: CoreShare | None = None) -> None:
        cores = cores or CoreShare()
        self._adapter_files = [hold_adapter(adapter.id) for adapter in config.all_adapters]
        self.model = load_model(config, cores)
        self._masks = _InlineMasks(config)
        self._images = CachingImageEncoder(config, cores)
        runner = open_runner(config, self.model)
        self._driver = StepDriver(config, runner, self._masks, load_draft_model(config, cores))
        self._prompts: dict[Sequence, int] = {}  # every live sequence, with the index of its prompt
        self._stopped: set[tuple[int, int | None]] = set()  # (prompt, sample)

    def generate(
        self,
        requests: Iterable[EngineRequest],
        on_error: Callable[[int, RequestError], None] | None = None,
        image_files: ImageFiles | None = None,
    ) -> Generator[EngineOutput, None, None]:
        """Yield every token of every sample, for one batch at a time.

        A prompt that fails raises RequestError. With `on_error` it ends alone, and its index and error go there.
        """
        prefilled: dict[int, tuple[int, list[Token]]] = {}  # each prompt's cached tokens, and its logprobs
        step = SchedulerOutput()
        try:
            for prompt, request in enumerate(requests):
                self._add(SequenceGroup(request, precedence=Precedence(due_s=prompt)).prefill(keep=True), prompt)
            while self._prompts:
                if image_files:
                    self._encode_images(image_files, on_error)
                if not (step := self._driver.scheduler.schedule()).has_plan:
                    continue  # It has only preempted.
                for sequence, cached_tokens, _ in step.started:
                    prefilled.setdefault(self._prompts[sequence], (cached_tokens, sequence.prompt_logprobs))
                self._masks.fill(step)
                for model_call in self._driver.execute(step, time.perf_counter):
                    model_call()
                produced = []
                for result in self._driver.update(step, on_computed=lambda _: None):
                    if (prompt := self._prompts.get(result.sequence, -1)) < 0:
                        continue  # Another sample of its prompt failed in this step.
                    if result.error:
                        self._fail(prompt, result.error, on_error)
                        continue
                    for output in self._resume(result, prompt) if result.sequence.is_prefill else result.outputs():
                        produced.append(EngineOutput(prompt, *output, *prefilled[prompt], result.embedding))
                    if result.ended:
                        del self._prompts[result.sequence]
                # A caller that stops a sample must get no more of it, though the step may have made more.
                for each in produced:
                    if self._stopped.isdisjoint([(each.prompt, each.sample), (each.prompt, None)]):
                        yield each
        finally:
            self._abandon(step)

    def stop(self, prompt: int, sample: int | None = None) -> None:
        """End one sample of the batch that is being generated, or all samples of a prompt."""
        self._stopped.add((prompt, sample))
        for sequence, index in list(self._prompts.items()):
            if index == prompt and (sample is None or sequence.samples == (sample,)):
                self._driver.remove(sequence)
                del self._prompts[sequence]

    def clear_prefix_cache(self) -> None:
        """Forget all KV and all snapshots of recurrent state. No batch may be under way."""
        self._driver.scheduler.allocator.pool.clear_index()
        self._images.clear()

    def close(self) -> None:
        self.model.close()
        self._images.close()
        self._driver.speculator.close()
        for file in self._adapter_files:
            file.close()

    def _add(self, sequence: Sequence, prompt: int) -> None:
        self._prompts[sequence] = prompt
        self._driver.add(sequence)

    def _fail(self, prompt: int, error: RequestError, on_error: Callable[[int, RequestError], None] | None) -> None:
        if not on_error:
            raise error
        self.stop(prompt)
        on_error(prompt, error)

    def _encode_images(self, files: ImageFiles, on_error: Callable[[int, RequestError], None] | None) -> None:
        """Give each running sequence the embeddings of the images that it has yet to compute."""
        for sequence in self._driver.scheduler.running.copy():
            try:
                for image in sequence.missing_images if sequence.tables else ():
                    sequence.embeddings[image.digest] = self._images.embeddings(image, files[image.digest])
            except RequestError as error:
                self._fail(self._prompts[sequence], error, on_error)

    def _resume(self, result: SequenceOutput, prompt: int) -> list[Output]:
        """Return the first outputs of a prefill that has ended, and add a sequence for each sample that goes on."""
        prefill = result.sequence
        outputs = prefill.sampling.first_outputs(result.tokens, prefill.request.n)
        for sample, token, finish_reason in outputs:
            if token and not finish_reason:
                self._add(prefill.group.resume(sample, token.id, prefill.reservation), prompt)
        if prefill.reservation and not prefill.reservation.num_waiting:
            self._driver.scheduler.drop(prefill.reservation)
        return outputs

    def _abandon(self, last_step: SchedulerOutput) -> None:
        """Free all that a batch still holds, even if its last step was interrupted."""
        scheduler = self._driver.scheduler
        for sequence in self._prompts:
            self._driver.remove(sequence)
            if sequence.reservation:
                scheduler.drop(sequence.reservation)
        scheduler.unpin(last_step)
        # A step that was launched ahead still pins blocks. Whatever writes them next is queued behind it.
        scheduler.unpin(scheduler.schedule())
        self._prompts.clear()
        self._stopped.clear()


class _InlineMasks:
    """Masks that are computed just before their step, since an offline batch has no stream that they could delay."""

    def __init__(self, config: EngineConfig) -> None:
        self._compiler = GrammarCompiler(config)
        self._matchers: WeakKeyDictionary[SequenceGroup, GrammarMatcher] = WeakKeyDictionary()

    def request(self, sequence: Sequence) -> None:
        if sequence.needs_mask:
            sequence.mask = TokenMask()

    def request_draft(self, sequence: Sequence, draft: Draft) -> None:
        values = self._matchers[sequence.group].draft_masks(sequence.samples[0], draft.token_ids)
        for mask, value in zip(draft.masks, values, strict=False):
            mask.value = value

    def release(self, sequence: Sequence) -> None:
        """Do nothing, since a matcher is freed with its request's last sequence."""

    def fill(self, step: SchedulerOutput) -> None:
        for sequence in step.sequences:
            if sequence.mask and sequence.mask.value is None and (grammar := sequence.sampling.grammar):
                sample = sequence.samples[0]
                try:
                    if not (matcher := self._matchers.get(sequence.group)):
                        matcher = GrammarMatcher(self._compiler, grammar, sequence.request.n)
                        self._matchers[sequence.group] = matcher
                    new_ids = sequence.token_ids[sequence.prompt_len + matcher.positions[sample] :]
                    sequence.mask.value = matcher.next_mask(sample, new_ids)
                    sequence.mask.forced = matcher.forced_tokens(sample)
                except RequestError as error:  # The step reports it, after it has released its blocks.
                    sequence.mask.value = error
