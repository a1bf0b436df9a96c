"""One request's stay on a worker. It owns all that the request holds here, and `close` frees it."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from llm_engine.cache.allocator import Tables
from llm_engine.core.sequence import Hold, Sequence, SequenceGroup
from llm_engine.core.step import Outcome
from llm_engine.spec.chain import TokenChain
from llm_engine.spec.errors import RequestError
from llm_engine.spec.sampling import Output
from node_runtime.kv_transfer.manager import KVTransferManager
from node_runtime.kv_transfer.receiver import KVReceiver
from node_runtime.step_loop import StepLoop
from worker_link import messages as m

logger = logging.getLogger("clusterctl.worker")


class Job(ABC):
    """What a role does on a lane. Every worker can do every job."""

    starts_with: ClassVar[type[m.LaneMessage]]

    def __init__(self, lane: "WorkerRequest", message: Any) -> None:
        self.lane, self.lane_id = lane, lane.id

    @abstractmethod
    def start(self, hold: Hold | None) -> None:
        """Add the job's sequences. `hold` is the KV that the lane has."""

    def on_computed(self, sequence: Sequence) -> None:  # noqa: B027 (optional)
        pass

    @abstractmethod
    def on_tokens(self, outcome: Outcome) -> Output | None: ...


class WorkerRequest:
    def __init__(
        self,
        opened: m.Open,
        steps: StepLoop,
        kv_transfer: KVTransferManager,
        send: Callable[[m.ToRouter], None],
        fingerprint: str,
    ) -> None:
        self._fingerprint = fingerprint
        self.id, self.request_id, self.send = opened.lane, opened.request.id, send
        self.origin = SequenceGroup(opened.request, opened.output_token_ids, opened.order, opened.isolated_until)
        self.kept: Hold | None = None  # the KV of the origin's tokens
        self.stopped: set[int] = set()
        self._steps, self._kv_transfer = steps, kv_transfer
        self._receiver: KVReceiver | None = None
        self._sequences: list[Sequence] = []
        self._suspended: dict[Sequence, Hold] = {}
        self._starting: asyncio.Task[None] | None = None

    def handle(self, message: m.LaneMessage) -> None:
        match message:
            case m.Reserve():
                self._receiver = KVReceiver(
                    self._steps, self._kv_transfer, self.origin.chain, message.length, self._fingerprint
                )
                self.send(m.Reserved(self.id, self._receiver.granted, self._receiver.lacks()))
            case m.Load() if self._receiver:
                self._receiver.offer(message.transfers)
            case m.Publish():
                self.publish(message.transfers, *self._kv_of(message.sample))
            case m.Stop():
                self.stopped.add(message.sample)
                if sequence := self._sequence_of(message.sample):
                    self._steps.remove(sequence)
            case m.Suspend() if self._starting:
                self._starting.add_done_callback(lambda _: self._steps.between_steps(self._suspend))

    def begin(self, job: Job) -> None:
        self._starting = asyncio.create_task(self._start(job))

    def add(self, sequence: Sequence, job: Job) -> None:
        self._sequences.append(sequence)
        self._steps.add(sequence, job)

    def publish(self, transfers: list[m.Transfer], chain: TokenChain, tables: Tables | None) -> None:
        self._kv_transfer.publish(transfers, chain, tables, lambda moved: self.send(m.Published(self.id, moved)))

    def log(self, what: str) -> None:
        logger.info("request %s: %s", self.request_id, what)

    def close(self) -> None:
        if self._starting:
            self._starting.cancel()
        for sequence in self._sequences:
            self._steps.remove(sequence)
        for hold in filter(None, [self.kept, *self._suspended.values()]):
            self._steps.drop(hold)
        if self._receiver:
            self._receiver.close()

    async def _start(self, job: Job) -> None:
        try:
            if self.origin.request.sampling.grammar:
                await asyncio.get_running_loop().run_in_executor(
                    None, self._steps.runner.prepare, self.origin.request.sampling
                )
            if receiver := self._receiver:
                self.kept, self._receiver = await receiver.complete(), None
                self.send(m.Loaded(self.id, receiver.tokens_by_tier, receiver.moved, receiver.seconds))
            job.start(self.kept)
        except RequestError as error:
            self.send(m.Failed(self.id, error.code, error.message))
        except Exception:
            logger.exception("request %s could not start", self.request_id)
            self.send(m.Failed(self.id, "internal_error", "a worker could not start the request; see its log"))

    def _suspend(self) -> None:
        for sequence in self._sequences:
            if hold := self._steps.suspend(sequence):
                self._suspended[sequence] = hold
        self.send(m.Suspended(self.id))

    def _sequence_of(self, sample: int) -> Sequence | None:
        return next((s for s in self._sequences if not s.is_prefill and s.samples == (sample,)), None)

    def _kv_of(self, sample: int) -> tuple[TokenChain, Tables | None]:
        if sequence := self._sequence_of(sample):
            return sequence.chain, self._suspended.get(sequence, sequence).tables
        return self.origin.chain, self.kept.tables if self.kept else None
