"""The prefill job computes a prompt from whatever prefix is cached, and draws the first token of every sample.

It publishes each KV chunk as soon as that is whole, so the transfer to the decode worker overlaps with the next step.
If the request decodes on this same worker, the job leaves the prompt's KV in place and starts the decode job.
"""

from bisect import bisect_right

from llm_engine.cache.layout import CHUNK_TOKENS
from llm_engine.core.sequence import Sequence
from llm_engine.core.step import SequenceOutput
from node_runtime.worker_request import Job, WorkerRequest
from worker_link import messages as m


class PrefillJob(Job[m.Prefill]):
    """A job that runs one sequence, which all the request's samples share."""

    starts_with = m.Prefill

    def __init__(self, request: WorkerRequest, message: m.Prefill) -> None:
        super().__init__(request, message)
        self._sequence: Sequence | None = None
        self._unpublished = sorted(message.publish, key=_end_of)
        self._cached_tokens: int | None = None
        self._reported_chunks = 0

    def start(self) -> None:
        self._sequence = self.request.group.prefill(bool(self.message.staying), self.request.kv)
        self.request.steps.add(self._sequence, self)

    def on_started(self, cached_tokens: int) -> None:
        if self._cached_tokens is None:  # After a preemption it finds its own work.
            self._cached_tokens = cached_tokens

    def on_computed(self, sequence: Sequence) -> None:
        """Publish the chunks that this step has completed, before a sliding window releases their blocks."""
        assert sequence.tables
        computed = sequence.tables.computed
        if whole := bisect_right(self._unpublished, computed, key=_end_of):
            # Until the prompt's end, these chunks have the next step's time to arrive.
            over_s = self.request.steps.last_step_s if computed < sequence.prompt_len else 0.0
            self.request.publish(self._unpublished[:whole], sequence.chain, sequence.tables, over_s)
            del self._unpublished[:whole]
        if computed // CHUNK_TOKENS > self._reported_chunks:
            self._reported_chunks = computed // CHUNK_TOKENS
            self.request.send(m.Computed(self.remote_id, computed))

    def on_tokens(self, outcome: SequenceOutput) -> None:
        """Send the first tokens, and resume the samples that stay here."""
        sequence = outcome.sequence
        self.request.kv = sequence.reservation
        outputs = sequence.sampling.first_outputs(outcome.tokens, sequence.request.n)
        prompt = m.PromptResult(self._cached_tokens or 0, sequence.prompt_logprobs, outcome.embedding)
        self.request.stream.send_first(outputs, prompt)
        self.request.send(m.Prefilled(self.remote_id, [token.id for token in outcome.tokens]))
        self.request.log(f"prefilled {sequence.prompt_len} tokens")
        self.request.limit_steps(self.message.stream_limit_s)
        firsts = [outputs[sample] for sample in self.message.staying]
        samples = [(first.sample, first.token.id) for first in firsts if first.token and not first.finish_reason]
        if firsts:
            self.request.resume_now(samples)

    def close(self) -> None:
        if self._sequence:
            self.request.steps.remove(self._sequence)


def _end_of(transfer: m.Transfer) -> int:
    return transfer.chunk.roi.end
