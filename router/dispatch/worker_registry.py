"""The workers that the routing process has links to. It reads what they say, and notices a loss."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence
from itertools import count

from llm_engine.config import EngineConfig
from llm_engine.spec.background import BackgroundTasks
from router.dispatch.kv.speed import TransferSpeed
from router.dispatch.kv.tier import Tier
from router.dispatch.prefix_index import PrefixIndex
from router.dispatch.worker import AttachedWorker
from router.settings import Role
from worker_link import messages as m
from worker_link.stream import Link

logger = logging.getLogger("clusterctl.router")
WATCH_INTERVAL_S = 0.25
STALL_TIMEOUTS = 6
"""A worker that still talks is given this many worker timeouts to get through one layer of a step."""


class WorkerRegistry:
    """A registry that passes each worker's messages to their requests, to the prefix index and to the tiers."""

    def __init__(
        self,
        config: EngineConfig,
        tiers: Sequence[Tier],
        timeout_s: float,
        tasks: BackgroundTasks,
        on_lost: Callable[[str, str], None],
        on_change: Callable[[], None],
        on_report: Callable[[], None],
        on_step: Callable[[AttachedWorker, m.Stepped], None],
    ) -> None:
        """`on_lost` hears of a worker that must be replaced, and `on_change` of each that comes or goes."""
        self.workers: dict[str, AttachedWorker] = {}
        self.absent: set[str] = set()  # workers that were lost or drained, and are not yet replaced
        self.index = PrefixIndex(config.layout.hit_tokens if config.layout.state else config.layout.block_size)
        self._config, self._tiers, self._timeout_s = config, tiers, timeout_s
        self._tasks, self._on_lost, self._on_change, self._on_step = tasks, on_lost, on_change, on_step
        self._on_report = on_report
        self._unexplained: dict[str, AttachedWorker] = {}  # lost workers, until the supervisor says what became of them
        self._readers: dict[AttachedWorker, asyncio.Task[None]] = {}

    @property
    def ready(self) -> list[AttachedWorker]:
        """List the workers that may be given new requests."""
        return [worker for worker in self.workers.values() if not worker.draining]

    def add(
        self,
        worker_id: str,
        role: Role,
        link: Link[m.ToRouter, m.ToWorker],
        unreachable: Iterable[int],
        address: tuple[str, int],
    ) -> None:
        """Start to use a worker, in place of any earlier one with its id."""
        self.remove(worker_id, "it was replaced")
        taken = {worker.bit for worker in self.workers.values()}
        bit = next(1 << i for i in count() if 1 << i not in taken)
        worker = self.workers[worker_id] = AttachedWorker(worker_id, role, bit, link, address, self._config)
        worker.unreachable = frozenset(unreachable)
        if self._config.device == "cpu":
            for other in self.workers.values():
                if other is not worker and other.address[0] == address[0]:
                    worker.neighbours.append(other)
                    other.neighbours.append(worker)
        self.absent.discard(worker_id)
        self._unexplained.pop(worker_id, None)
        self._readers[worker] = self._tasks.start(f"link to {worker_id}", lambda: self._read(worker))
        for other in self.workers.values():
            other.wake_remotes()  # those of a draining worker may now have somewhere to go
        self._on_change()

    def remove(self, worker_id: str, cause: str, is_missed: bool = True) -> None:
        """Stop using a worker. With its link closed, one that wakes again can write into no stream."""
        if worker := self.workers.pop(worker_id, None):
            worker.lost = cause
            while worker.neighbours:
                worker.neighbours.pop().neighbours.remove(worker)
            worker.link.close()
            worker.wake_remotes()
            worker.emptied.set()
            self._readers.pop(worker).cancel()
            self.index.forget(worker.bit)
            if is_missed:
                self.absent.add(worker_id)
            self._on_change()

    def detach(self, worker_id: str, cause: str) -> None:
        """Remove a worker for the supervisor. If it was lost already, the supervisor knows the cause better."""
        if worker := self._unexplained.pop(worker_id, None):
            worker.lost = cause
        self.remove(worker_id, cause)

    async def all_reported(self) -> None:
        """Wait until every worker has sent its first report, which lists its whole prefix cache."""
        for worker in list(self.workers.values()):
            await worker.reported.wait()

    def lose_silent_workers(self) -> None:
        """Give up on each worker that has gone silent, or whose step hangs. Call this every WATCH_INTERVAL_S."""
        for worker in list(self.workers.values()):
            # Counted in ticks, so that a pause of the router itself is not held against the workers.
            worker.silent_s += WATCH_INTERVAL_S
            if worker.silent_s > self._timeout_s:
                self._lose(worker, f"it was silent for {self._timeout_s:g} s")
            elif worker.report.stalled_s > STALL_TIMEOUTS * self._timeout_s:
                self._lose(worker, f"its step made no progress for {worker.report.stalled_s:.0f} s")

    def _lose(self, worker: AttachedWorker, cause: str) -> None:
        logger.warning("%s is lost: %s", worker.id, cause)
        self.remove(worker.id, cause)
        self._unexplained[worker.id] = worker
        self._on_lost(worker.id, cause)

    async def _read(self, worker: AttachedWorker) -> None:
        try:
            while True:
                for message in await worker.link.receive():
                    if isinstance(message, m.Crashed):
                        raise ConnectionError(message.cause)
                    self._handle(worker, message)
        except ConnectionError as error:
            self._lose(worker, str(error))
        except Exception:
            # The rest of the frame is lost, so the link cannot be read on. The task ends with the worker's removal.
            self._lose(worker, "a message from it could not be handled")
            raise

    def _handle(self, worker: AttachedWorker, message: m.RequestMessage | m.Stepped | m.WorkerReport) -> None:
        if isinstance(message, m.Stepped):
            worker.stepping_alone = None
            self._on_step(worker, message)
        elif isinstance(message, m.WorkerReport):
            is_first = not worker.reported.is_set()
            worker.on_report(message)
            if is_first:
                self._on_change()  # Its costs are known now.
            self.index.update(worker.bit, message.cached, message.evicted)
            self._on_report()
        else:
            if isinstance(message, m.Published):
                for transfer, failure in message.results:
                    awaited = message.remote_id in worker.remotes
                    self._tiers[transfer.tier].on_put(transfer.chunk, failure, awaited, self._config.prefix_cache)
                self._observe_speed(message, lambda tier: tier.publish_speed)
            elif isinstance(message, m.Loaded):
                for transfer, failure in message.results:
                    self._tiers[transfer.tier].on_get(transfer.chunk, failure)
                self._observe_speed(message, lambda tier: tier.load_speed)
            elif isinstance(message, m.ImageLoaded):
                transfer, failure = message.result
                self._tiers[transfer.tier].on_get(transfer.chunk, failure)
            if remote := worker.remotes.get(message.remote_id):
                remote.handle(message)

    def _observe_speed(self, message: m.Published | m.Loaded, speed_of: Callable[[Tier], TransferSpeed]) -> None:
        """Count the time of transfers that a request has waited for against the slowest of their tiers."""
        moved = [transfer for transfer, failure in message.results if transfer.urgent and not failure]
        if moved and len(moved) == len(message.results):
            speed = speed_of(self._tiers[max(transfer.tier for transfer in moved)])
            size_bytes = sum(transfer.chunk.payload_bytes for transfer in moved)
            speed.observe(size_bytes, message.seconds, asyncio.get_running_loop().time())
