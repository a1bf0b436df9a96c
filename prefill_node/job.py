"""Computes a prompt from whatever prefix is cached, publishes it on the way, and draws the first tokens."""

from bisect import bisect_right

from llm_engine.core.sequence import Hold, Sequence
from llm_engine.core.step import Outcome
from node_runtime.worker_request import Job, WorkerRequest
from worker_link.messages import Prefill, Prefilled


class PrefillJob(Job):
    starts_with = Prefill

    def __init__(self, lane: WorkerRequest, message: Prefill) -> None:
        super().__init__(lane, message)
        self._message = message
        self._unpublished = sorted(message.publish, key=lambda transfer: transfer.chunk.roi.end)

    def start(self, hold: Hold | None) -> None:
        self.lane.add(self.lane.origin.prefill(self._message.keep, hold), self)

    def on_computed(self, sequence: Sequence) -> None:
        """Chunks leave as soon as they are whole, while the next step computes."""
        assert sequence.tables
        count = bisect_right(self._unpublished, sequence.tables.computed, key=lambda transfer: transfer.chunk.roi.end)
        self.lane.publish(self._unpublished[:count], sequence.chain, sequence.tables)
        del self._unpublished[:count]

    def on_tokens(self, outcome: Outcome) -> None:
        self.lane.kept = outcome.sequence.hold
        self.lane.send(Prefilled(self.lane_id, outcome.tokens, outcome.sequence.prompt_logprobs))
        self.lane.log(f"prefilled {outcome.sequence.prompt_len} tokens")
