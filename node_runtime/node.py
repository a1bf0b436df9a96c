"""A node: a worker without its socket. It takes the router's messages to their requests, and batches the answers."""

import asyncio
from collections.abc import Sequence
from typing import cast

from llm_engine.backends.base import AdaptableModel
from llm_engine.checkpoint.lora.holds import AdapterHolds
from llm_engine.config import EngineConfig
from llm_engine.core.runner import ModelRunner
from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.chain import short_digest
from llm_engine.spec.costs import Calibration
from llm_engine.speculation.draft_model import DraftModel
from node_runtime.images import WorkerImages
from node_runtime.kv_transfer.copier import Copier
from node_runtime.kv_transfer.manager import KVTransferManager
from node_runtime.step_loop import StepLoop
from node_runtime.token_stream import FrontendLinks, TokenStream
from node_runtime.worker_request import Job, WorkerRequest
from worker_link import messages as m
from worker_link.stream import Link

HEARTBEAT_S = 0.25
SHRINK_POLL_S = 0.02
MAX_ERROR_CHARS = 200


class Node:
    """One worker's scheduler, step loop and KV transfers, joined to a router's link."""

    def __init__(
        self,
        config: EngineConfig,
        runner: ModelRunner,
        copier: Copier,
        cores: CoreShare,
        jobs: Sequence[type[Job]],
        draft_model: DraftModel | None = None,
        images: WorkerImages | None = None,
    ) -> None:
        """`jobs` are the classes of the prefill job and the decode job."""
        self._steps = StepLoop(config, runner, cores, self._send, self._flush, draft_model)
        self.scheduler, self.frontends = self._steps.scheduler, FrontendLinks()
        self._pool = self.scheduler.allocator.pool
        self._kv_transfer = KVTransferManager(copier, self._steps, cores.host_cores)
        self._fingerprint = config.fingerprint
        self._jobs = {job.starts_with: job for job in jobs}
        self._requests: dict[int, WorkerRequest] = {}
        self.images = images
        self._encoding: dict[int, asyncio.Task[None]] = {}  # by remote id
        self._adapters = AdapterHolds()
        self._leaving_adapters: set[str] = set()  # held only until their last steps here have ended
        self._link: Link[m.ToWorker, m.ToRouter] | None = None
        self._outbox: list[m.ToRouter] = []
        self._flush_due = False
        self.idle_heartbeat_s = HEARTBEAT_S  # It may be raised for a router that waits long enough.

    async def calibrate(self, earlier: Calibration | None = None) -> Calibration:
        """Take the first measurements of the worker's costs, before `run`, unless a like worker has."""
        return await self._steps.calibrate(earlier)

    async def run(self) -> None:
        """Step and send heartbeats until cancelled. Any failure is reported, and must end the worker's process."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._steps.run())
                while True:
                    await asyncio.sleep(HEARTBEAT_S if self._requests or self._pool.held else self.idle_heartbeat_s)
                    self._flush()
        except ExceptionGroup as group:
            self.report_crash(_describe("a step", group.exceptions[0]))
            raise
        finally:
            self._drop_link()
            self._kv_transfer.close()
            self._adapters.close()
            if self.images:
                self.images.close()

    async def serve(self, link: Link[m.ToWorker, m.ToRouter]) -> None:
        """Serve one router. Its requests end with its link, or when another router takes its place."""
        self._drop_link()
        self._link = link
        self._pool.report_whole_index()
        self._flush(is_first=True)
        try:
            while (frame := await link.receive()) and self._link is link:
                for message in frame:
                    self._handle(message)
        except ConnectionError:
            pass
        except Exception as error:
            if self._link is link:
                self.report_crash(_describe("handling a message", error))
            raise
        finally:
            if self._link is link:
                self._drop_link()

    async def resize_pool(self, num_blocks: int) -> list[range]:
        """Return the blocks that are out of use, once the pool has this size. Calls must not overlap.

        A pool that holds too many has none free, so the scheduler preempts as soon as a sequence needs another.
        """
        self._pool.resize(num_blocks)
        self._steps.wake()
        while self._pool.size > num_blocks:
            await asyncio.sleep(SHRINK_POLL_S)
        self._flush()
        return self._pool.unused_runs()

    def report_crash(self, cause: str) -> None:
        """Tell the router why this worker cannot go on. The router then has it replaced."""
        if self._link:
            frame, self._outbox = self._outbox, []
            self._link.send([*frame, m.Crashed(cause)])

    def _handle(self, message: m.ToWorker) -> None:
        if isinstance(message, m.ClearCache):
            self._pool.clear_index()
            self._steps.speculator.clear()
            self._flush_soon()
        elif isinstance(message, m.KeepAdapters):
            for adapter_id in message.ids:
                self._adapters.hold(adapter_id)
            self._leaving_adapters = self._adapters.ids - message.ids
            self._steps.between_steps(self._drop_adapters)
        elif isinstance(message, m.Open):
            stream = TokenStream(message, self.frontends, self._send)
            self._requests[message.remote_id] = WorkerRequest(
                message, self._steps, self._kv_transfer, self._send, stream, self._fingerprint, self._jobs, self.images
            )
        elif isinstance(message, m.Encode):
            assert self.images
            self._encoding[message.remote_id] = asyncio.create_task(self.images.encode(message, self._send))
        elif isinstance(message, m.Release) and message.remote_id not in self._requests:
            if encoding := self._encoding.pop(message.remote_id, None):  # It may end before `Encode` is sent.
                encoding.cancel()
        elif isinstance(message, m.Release):
            self._requests.pop(message.remote_id).close()
            self._flush_soon()  # The report tells of the room that this has made.
            if self._leaving_adapters:
                self._steps.between_steps(self._drop_adapters)
        else:
            self._requests[message.remote_id].handle(message)

    def _drop_adapters(self) -> None:
        """Free the adapters that the cluster no longer needs, but for those of requests that are still open here."""
        if unused := self._leaving_adapters - {request.group.request.adapter for request in self._requests.values()}:
            self._leaving_adapters -= unused
            cast(AdaptableModel, self._steps.runner.model).drop_adapters(unused)
            self._adapters.release(unused)

    def _drop_link(self) -> None:
        """Close the link, and end the requests that came by it."""
        if self._link:
            self._link.close()
        self._link = None
        self._outbox.clear()
        while self._requests:
            self._requests.popitem()[1].close()
        while self._encoding:
            self._encoding.popitem()[1].cancel()

    def _send(self, message: m.ToRouter) -> None:
        self._outbox.append(message)
        if not m.can_wait(message):
            self._flush_soon()

    def _flush_soon(self) -> None:
        # By then the next step is under way, so that sending overlaps with it.
        if not self._flush_due:
            self._flush_due = True
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self, is_first: bool = False) -> None:
        """Send the waiting messages as one frame, which ends with a report of the load and the prefix cache."""
        frame, self._outbox, self._flush_due = self._outbox, [], False
        if self._link:
            changes = self._pool.take_changes()
            first_group = [(digest, entered) for (digest, group), entered in changes.items() if group == 0]
            report = m.WorkerReport(
                running=len(self.scheduler.running),
                waiting=len(self.scheduler.waiting),
                blocks_held=self._pool.held,
                stalled_s=self._steps.stalled_s(),
                cached=[short_digest(digest) for digest, entered in first_group if entered],
                evicted=[short_digest(digest) for digest, entered in first_group if not entered],
                blocks_total=self._pool.size,
                costs=self._steps.take_costs(even_if_old=is_first),
            )
            self._link.send([*frame, report])


def _describe(work: str, error: Exception) -> str:
    """Put an error in one line, for `status` and for the routes of the requests that must migrate."""
    kind, line = type(error).__name__, str(error).partition("\n")[0][:MAX_ERROR_CHARS]
    # On a GPU, torch raises its own OutOfMemoryError, and this package does not import torch.
    verdict = "ran out of memory" if isinstance(error, MemoryError) or kind == "OutOfMemoryError" else "failed"
    return f"{work} {verdict} ({kind}: {line})" if line else f"{work} {verdict} ({kind})"
