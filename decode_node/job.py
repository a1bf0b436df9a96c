"""Resumes samples from their tokens so far and streams the rest. KV that did not arrive is recomputed."""

from llm_engine.core.sequence import Hold
from llm_engine.core.step import Outcome
from llm_engine.spec.sampling import Output
from node_runtime.worker_request import Job, WorkerRequest
from worker_link.messages import Resume


class DecodeJob(Job):
    starts_with = Resume

    def __init__(self, lane: WorkerRequest, message: Resume) -> None:
        super().__init__(lane, message)
        self._samples = message.samples

    def start(self, hold: Hold | None) -> None:
        """The samples share `hold`, so one copy of the prompt's KV serves them all."""
        for sample, token_id in self._samples:
            if sample not in self.lane.stopped:
                self.lane.add(self.lane.origin.resume(sample, token_id, hold), self)
        self.lane.log(f"decoding {len(self._samples)} sample(s) after {len(self.lane.origin.token_ids)} tokens")

    def on_tokens(self, outcome: Outcome) -> Output:
        return Output(outcome.sequence.samples[0], outcome.tokens[0], outcome.finish_reason)
