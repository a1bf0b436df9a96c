"""The decode job resumes samples from their tokens so far, and streams the rest.

A hand-off, a colocated request and a migration all begin with this one resume; KV that did not arrive is recomputed.
The job also stops a sample, publishes a sample's KV, and suspends the samples so that they can migrate.
"""

from llm_engine.core.sequence import KVReservation, Sequence
from llm_engine.core.step import SequenceOutput
from node_runtime.worker_request import Job, WorkerRequest
from worker_link import messages as m


class DecodeJob(Job[m.Resume]):
    """A job that runs one sequence for each sample."""

    starts_with = m.Resume

    def __init__(self, request: WorkerRequest, message: m.Resume) -> None:
        super().__init__(request, message)
        self._sequences: dict[int, Sequence] = {}  # by sample
        self._stopped: set[int] = set()
        self._suspended: dict[int, KVReservation] = {}  # the KV of each sample that waits to migrate

    def start(self) -> None:
        """Resume the samples. They share the request's KV, so one copy of the prompt serves them all."""
        request = self.request
        for sample, token_id in self.message.samples:
            if sample not in self._stopped:
                self._sequences[sample] = request.group.resume(sample, token_id, request.kv)
                request.steps.add(self._sequences[sample], self)
        request.log(f"decoding {len(self.message.samples)} sample(s) after {len(request.group.token_ids)} tokens")

    def handle(self, message: m.RequestMessage) -> None:
        match message:
            case m.StopSample():
                self._stop(message.sample)
            case m.Publish():
                self._publish(message.sample, message.transfers)
            case m.Suspend():
                self.request.once_started(lambda: self.request.steps.between_steps(self._suspend))
            case _:
                super().handle(message)

    def on_tokens(self, outcome: SequenceOutput) -> None:
        self.request.stream.send_decoded(outcome.outputs(), outcome.drafted)

    def close(self) -> None:
        for sequence in self._sequences.values():
            self.request.steps.remove(sequence)
        for reservation in self._suspended.values():
            self.request.steps.drop(reservation)

    def _stop(self, sample: int) -> None:
        """End one sample, or keep it from starting if its KV is still being loaded."""
        self._stopped.add(sample)
        if sequence := self._sequences.get(sample):
            self.request.steps.remove(sequence)
        self.request.stream.report_rest(sample)
        self.request.send(m.Stopped(self.remote_id, sample))

    def _suspend(self) -> None:
        """Take the samples out of the batch, and keep their KV until the router releases the request."""
        for sample, sequence in self._sequences.items():
            if reservation := self.request.steps.suspend(sequence):
                self._suspended[sample] = reservation
            self.request.stream.report_rest(sample)
        self.request.send(m.Suspended(self.remote_id))

    def _publish(self, sample: int, transfers: list[m.Transfer]) -> None:
        """Publish chunks of a running sample for the prefix cache, or of a suspended one for its next worker."""
        request = self.request
        if sequence := self._sequences.get(sample):
            request.publish(transfers, sequence.chain, self._suspended.get(sample, sequence).tables)
        else:  # it never started, so there is only the KV that it would have started from
            request.publish(transfers, request.group.chain, request.kv.tables if request.kv else None)
