"""The routing process's side of one worker: its link, its load, and the requests that are open on it."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

from llm_engine.cache.layout import Roi
from llm_engine.config import EngineConfig
from router.dispatch.placement.load import QueuedPrompt, Streams, WorkerLoad
from router.settings import Role
from router.stats.status import WorkerStatus
from worker_link import messages as m
from worker_link.stream import Link, Outbox

_remote_ids = count()


class RemoteRequestEnded(Exception):
    """The remote request was closed, or its worker was lost, before what was awaited."""

    def __init__(self, worker: "AttachedWorker") -> None:
        self.worker = worker


class AttachedWorker(WorkerLoad):
    """One worker that the router has a link to. A replacement is a new object."""

    def __init__(
        self,
        worker_id: str,
        role: Role,
        bit: int,
        link: Link[m.ToRouter, m.ToWorker],
        address: tuple[str, int],
        config: EngineConfig,
    ) -> None:
        super().__init__(role, bit, config.max_num_seqs, config.num_blocks, total_blocks=config.num_blocks)
        self.id, self.link = worker_id, link
        self.remotes: dict[int, RemoteRequest] = {}
        self.report = m.WorkerReport(0, 0, 0, 0.0, [], [])
        self.unreachable: frozenset[int] = frozenset()  # tiers that belong to other hosts
        self.draining = False
        self.lost: str | None = None  # the cause
        self.stepping_alone: int | None = None  # the id of the remote request that has the current step to itself
        self.silent_s = 0.0
        self.emptied, self.reported = asyncio.Event(), asyncio.Event()
        self.address = address  # where the frontends dial it
        self.send: Callable[[m.ToWorker], None] = Outbox(link).send

    def status(self) -> WorkerStatus:
        state = "draining" if self.draining else "ready"
        load = self.report
        blocks = load.blocks_held, self.total_blocks
        costs = {"alone": self.costs_alone._asdict(), "shared": self.costs_shared._asdict()}
        return WorkerStatus(self.id, self.role, state, load.running, load.waiting, *blocks, self.works_as, costs)

    def on_report(self, report: m.WorkerReport) -> None:
        self.free_blocks += self.report.blocks_held - report.blocks_held
        if report.blocks_total:  # Each worker's pool is sized on its own host. The config has the smallest.
            self.free_blocks += report.blocks_total - self.total_blocks
            self.total_blocks = report.blocks_total
        if report.costs:
            self.set_costs(report.costs)
        self.report, self.silent_s = report, 0.0
        self.reported.set()

    def wake_remotes(self) -> None:
        """Make every request that waits on this worker check its condition again."""
        for remote in self.remotes.values():
            remote.wake()

    def migrate_streams(self) -> None:
        """Ask every stream to move to another worker, as soon as there is one."""
        for remote in self.remotes.values():
            remote.asked_to_leave = True
            remote.wake()


class RemoteRequest:
    """The mirror of a request that is open on one worker. It counts towards the worker's load until it closes."""

    def __init__(
        self,
        worker: AttachedWorker,
        on_message: Callable[["RemoteRequest", m.RequestMessage], None],
        on_close: Callable[[], None],
    ) -> None:
        self.worker, self.id = worker, next(_remote_ids)
        self.lacks: list[Roi] | None = None  # what the worker must load, once it has answered a reservation
        self.loaded = self.suspended = self.closed = False
        self.asked_to_leave = False  # its streams should move, once they have somewhere to go
        self.working = False  # it has been asked to compute, and has not yet stopped
        self.prefilled: m.Prefilled | None = None
        self.encoded: m.Encoded | m.Failed | None = None  # how its `Encode` has ended
        self.loaded_images: dict[bytes, bool] = {}  # by digest: whether a load that has ended has succeeded
        self.recipient: RemoteRequest | None = None  # is told of each urgent chunk that this one publishes
        self.recompute_cause: str | None = None  # why KV that it should have had may be missing
        self.unpublished: set[m.Transfer] = set()
        self._on_message, self._on_close = on_message, on_close
        self.streams: Streams | None = None
        self._slots = self._blocks = 0
        self._changed = asyncio.Event()
        worker.remotes[self.id] = self
        worker.requests += 1
        worker.last_chosen = self.id + 1
        worker.emptied.clear()

    def charge(self, *, slots: int | None = None, blocks: int | None = None) -> None:
        """Set its part of the worker's room: batch slots, and blocks that are not yet reported."""
        if slots is not None:
            self.worker.free_slots -= slots - self._slots
            self._slots = slots
        if blocks is not None:
            self.worker.free_blocks -= blocks - self._blocks
            self._blocks = blocks

    def charge_prompt(self, prompt: QueuedPrompt | None) -> None:
        if self in self.worker.prompts or (prompt and not self.worker.prompts):
            self.worker.progress_at_s = asyncio.get_running_loop().time()
        self.worker.set_prompt(self, prompt)

    def charge_streams(self, streams: Streams | None) -> None:
        if streams != self.streams:
            self.streams = streams
            self.worker.set_streams(self, streams)

    def free_slot(self) -> None:
        """Take one stream out of the worker's load or, if it has none, its one slot."""
        self.charge_streams(self.streams.without_one() if self.streams else None)
        self.charge(slots=self.streams.rows if self.streams else 0)

    @contextmanager
    def without_slots(self, count: int) -> Iterator[None]:
        """Take some of its streams out of the worker's load for a moment."""
        slots, streams = self._slots, self.streams
        for _ in range(count):
            self.free_slot()
        try:
            yield
        finally:
            self.charge(slots=slots)
            self.charge_streams(streams)

    def send(self, message: m.ToWorker) -> None:
        """Send a message about this request, unless it has been released."""
        if not self.closed:
            self.worker.send(message)

    def expect(self, transfers: list[m.Transfer]) -> list[m.Transfer]:
        """Note that the worker is being asked to publish these, and return them."""
        self.unpublished.update(transfers)
        return transfers

    def handle(self, message: m.RequestMessage) -> None:
        """Record what the worker says, and wake whoever waits in `until`."""
        match message:
            case m.Reserved():
                self.lacks = message.lacks
                if message.granted:
                    self.charge(blocks=0)
            case m.Loaded():
                if self not in self.worker.prompts:
                    self._start_streams()
                self.loaded = True
                self.recompute_cause = _first_failure(message.results) or self.recompute_cause
            case m.Started() if self.prefilled or self.loaded:
                self.charge(blocks=0)
            case m.Computed() if prompt := self.worker.prompts.get(self):
                self.charge_prompt(prompt._replace(start=message.tokens))
            case m.Decoded() if self.streams:
                self.charge_streams(self.streams.grown(len(message.token_ids)))
            case m.Preempted():
                self.recompute_cause = "it was preempted"
            case m.Prefilled():
                self.prefilled, self.working = message, False
                self.charge(blocks=0)
                self.charge_prompt(None)
                self._start_streams()
            case m.Published():
                self._on_published(message.results)
            case m.Encoded() | m.Failed():
                self.encoded = message
            case m.ImageLoaded():
                self.loaded_images[message.digest] = not message.result.failure
            case m.Suspended():
                self.suspended = True
            case m.SteppingAlone():
                self.worker.stepping_alone = self.id
        self._on_message(self, message)
        if not isinstance(message, m.Started | m.Computed | m.Decoded):
            self.wake()

    async def until(self, done: Callable[[], object]) -> None:
        """Wait until `done()` is true. Raises RemoteRequestEnded if it no longer can become so."""
        while not done():
            if self.closed or self.worker.lost:
                raise RemoteRequestEnded(self.worker)
            await self._changed.wait()

    def wake(self) -> None:
        self._changed.set()
        self._changed.clear()

    def close(self) -> None:
        """Release the request on the worker, and take it out of the worker's load."""
        if self.closed:
            return
        self.send(m.Release(self.id))
        self.charge(slots=0, blocks=0)
        self.charge_prompt(None)
        self.charge_streams(None)
        self.closed = True
        del self.worker.remotes[self.id]
        self.worker.requests -= 1
        if not self.worker.remotes:
            self.worker.emptied.set()
        self.wake()
        self._on_close()
        # Without this cycle, the request is freed at once and not by the garbage collector.
        self._on_message = lambda *_: None

    def _start_streams(self) -> None:
        if self.streams:
            self.charge_streams(self.streams.started(asyncio.get_running_loop().time()))

    def _on_published(self, results: list[m.TransferResult]) -> None:
        """Tell the recipient of a hand-off to load each chunk as soon as it is in the store."""
        self.unpublished.difference_update(result.transfer for result in results)
        if (recipient := self.recipient) and (urgent := [result for result in results if result.transfer.urgent]):
            recipient.send(m.LoadChunks(recipient.id, [transfer for transfer, failure in urgent if not failure]))
            recipient.recompute_cause = _first_failure(urgent) or recipient.recompute_cause


def _first_failure(results: list[m.TransferResult]) -> str | None:
    return next((f"a chunk was {failure.kind}: {failure.detail}" for _, failure in results if failure), None)
