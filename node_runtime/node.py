"""A worker, less its socket: it takes the router's messages to their lanes, and batches the answers."""

import asyncio
from collections.abc import Sequence

from kv_store.buffer import KVBuffer
from llm_engine.core.runner import Runner
from llm_engine.core.scheduler import Scheduler
from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.chain import short_digest
from llm_engine.spec.config import EngineConfig
from node_runtime.kv_transfer.manager import KVTransferManager
from node_runtime.step_loop import StepLoop
from node_runtime.worker_request import Job, WorkerRequest
from worker_link import messages as m
from worker_link.stream import Link

HEARTBEAT_S = 0.25


class Node:
    def __init__(
        self,
        config: EngineConfig,
        runner: Runner,
        buffers: Sequence[KVBuffer],
        cores: CoreShare,
        jobs: Sequence[type[Job]],
    ) -> None:
        self.scheduler = Scheduler(config)
        self._pool = self.scheduler.allocator.pool
        self._steps = StepLoop(self.scheduler, runner, cores, self._send, self._flush)
        self._kv_transfer = KVTransferManager(buffers, self._steps)
        self._fingerprint = config.fingerprint
        self._jobs = {job.starts_with: job for job in jobs}
        self._lanes: dict[int, WorkerRequest] = {}
        self._link: Link[m.ToWorker, m.ToRouter] | None = None
        self._outbox: list[m.ToRouter] = []
        self._flush_due = False

    async def run(self) -> None:
        """Ends only by cancellation, or with the error of a step."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._steps.run())
                while True:
                    await asyncio.sleep(HEARTBEAT_S)
                    self._flush()
        finally:
            self._drop_link()
            self._kv_transfer.close()

    async def serve(self, link: Link[m.ToWorker, m.ToRouter]) -> None:
        """Serve one router. Its requests end with its link, or when another router takes its place."""
        self._drop_link()
        self._link = link
        self._pool.retell_index()
        self._flush()
        try:
            while (frame := await link.receive()) and self._link is link:
                for message in frame:
                    self._handle(message)
                self._flush_soon()
        except ConnectionError:
            pass
        finally:
            if self._link is link:
                self._drop_link()

    def _handle(self, message: m.ToWorker) -> None:
        if isinstance(message, m.ClearCache):
            self._pool.clear_index()
        elif isinstance(message, m.Open):
            self._lanes[message.lane] = WorkerRequest(
                message, self._steps, self._kv_transfer, self._send, self._fingerprint
            )
        elif isinstance(message, m.Release):
            self._lanes.pop(message.lane).close()
        elif job := self._jobs.get(type(message)):
            lane = self._lanes[message.lane]
            lane.begin(job(lane, message))
        else:
            self._lanes[message.lane].handle(message)

    def _drop_link(self) -> None:
        if self._link:
            self._link.close()
        self._link = None
        self._outbox.clear()
        while self._lanes:
            self._lanes.popitem()[1].close()

    def _send(self, message: m.ToRouter) -> None:
        self._outbox.append(message)
        self._flush_soon()

    def _flush_soon(self) -> None:
        # By then the next step is under way, so that sending overlaps with it.
        if not self._flush_due:
            self._flush_due = True
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        frame, self._outbox, self._flush_due = self._outbox, [], False
        if self._link:
            changes = [
                (short_digest(d), entered) for (d, group), entered in self._pool.take_changes().items() if not group
            ]
            report = m.Report(
                running=len(self.scheduler.running),
                waiting=len(self.scheduler.waiting),
                blocks_held=self._pool.held,
                stalled_s=self._steps.stalled_s(),
                cached=[digest for digest, entered in changes if entered],
                evicted=[digest for digest, entered in changes if not entered],
            )
            self._link.send([*frame, report])
