"""The router's side of one worker: its link, its load, and the legs that requests have on it."""

import asyncio
from collections.abc import Callable
from itertools import count

from llm_engine.spec.config import EngineConfig
from llm_engine.spec.layout import Roi
from llm_engine.spec.sampling import Output
from router.routing.policy import Load
from router.settings import Role
from worker_link import messages as m
from worker_link.stream import Link

_lanes = count()


class RemoteRequestEnded(Exception):
    """The leg was closed, or its worker was lost, before what was awaited."""


class Worker(Load):
    def __init__(
        self, worker_id: str, role: Role, bit: int, link: Link[m.ToRouter, m.ToWorker], config: EngineConfig
    ) -> None:
        super().__init__(role, bit, config.max_num_seqs, config.num_blocks)
        self.id, self.link = worker_id, link
        self.remotes: dict[int, RemoteRequest] = {}
        self.report = m.Report(0, 0, 0, 0.0, [], [])
        self.unreachable: frozenset[int] = frozenset()  # tiers that belong to other hosts
        self.draining = False
        self.lost: str | None = None  # the cause
        self.stepping_alone: int | None = None  # a lane
        self.silent_s = 0.0
        self.emptied = asyncio.Event()
        self._outbox: list[m.ToWorker] = []

    def send(self, message: m.ToWorker) -> None:
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(message)

    def on_report(self, report: m.Report) -> None:
        self.free_blocks += self.report.blocks_held - report.blocks_held
        self.report, self.silent_s = report, 0.0

    def wake_remotes(self) -> None:
        for remote in self.remotes.values():
            remote.wake()

    def send_streams_away(self) -> None:
        for remote in self.remotes.values():
            remote.asked_to_leave = True
            remote.wake()

    def _flush(self) -> None:
        frame, self._outbox = self._outbox, []
        self.link.send(frame)


class RemoteRequest:
    """One lane, seen from the router. It counts towards its worker's load until it is closed."""

    def __init__(
        self,
        worker: Worker,
        on_message: Callable[["RemoteRequest", m.LaneMessage], None],
        on_output: Callable[["RemoteRequest", Output], None],
        on_close: Callable[[], None],
    ) -> None:
        self.worker, self.lane, self.on_output = worker, next(_lanes), on_output
        self.lacks: list[Roi] | None = None
        self.loaded = self.suspended = self.closed = False
        self.asked_to_leave = False  # its streams should move, once they have somewhere to go
        self.working = False  # it has been asked to compute
        self.prefilled: m.Prefilled | None = None
        self.recipient: RemoteRequest | None = None  # is told of each urgent chunk that this leg publishes
        self.trouble: str | None = None  # why KV that it should have had may be missing
        self.unpublished: set[m.Transfer] = set()
        self._on_message, self._on_close = on_message, on_close
        self._seats = self._blocks = self._tokens = 0
        self._changed = asyncio.Event()
        worker.remotes[self.lane] = self
        worker.requests += 1
        worker.last_turn = self.lane + 1
        worker.emptied.clear()

    def charge(self, seats: int | None = None, blocks: int | None = None, tokens: int | None = None) -> None:
        """Set what this leg adds to its worker's load: seats, blocks not yet reported, and tokens to prefill."""
        if seats is not None:
            self.worker.streams += seats - self._seats
            self.worker.free_seats -= seats - self._seats
            self._seats = seats
        if blocks is not None:
            self.worker.free_blocks -= blocks - self._blocks
            self._blocks = blocks
        if tokens is not None:
            self.worker.queued_tokens += tokens - self._tokens
            self._tokens = tokens

    def send(self, kind: Callable[..., m.ToWorker], *fields: object) -> None:
        if not self.closed:
            self.worker.send(kind(self.lane, *fields))

    def expect(self, transfers: list[m.Transfer]) -> list[m.Transfer]:
        """Note that the worker is being asked to publish these."""
        self.unpublished.update(transfers)
        return transfers

    def handle(self, message: m.LaneMessage) -> None:
        match message:
            case m.Reserved():
                self.lacks = message.lacks
                if message.granted:
                    self.charge(blocks=0)
            case m.Loaded():
                self.loaded = True
                self.trouble = _first_failure(message.moved) or self.trouble
            case m.Started() if self.prefilled or self.loaded:
                self.charge(blocks=0)
            case m.Preempted():
                self.trouble = "it was preempted"
            case m.Prefilled():
                self.prefilled = message
                self.charge(blocks=0, tokens=0)
            case m.Published():
                self._on_published(message.moved)
            case m.Suspended():
                self.suspended = True
            case m.SteppingAlone():
                self.worker.stepping_alone = self.lane
        self._on_message(self, message)
        self.wake()

    async def until(self, done: Callable[[], object]) -> None:
        while not done():
            if self.closed or self.worker.lost:
                raise RemoteRequestEnded(self.worker.lost)
            await self._changed.wait()

    def wake(self) -> None:
        self._changed.set()
        self._changed.clear()

    def close(self) -> None:
        if self.closed:
            return
        self.send(m.Release)
        self.charge(0, 0, 0)
        self.closed = True
        del self.worker.remotes[self.lane]
        self.worker.requests -= 1
        if not self.worker.remotes:
            self.worker.emptied.set()
        self.wake()
        self._on_close()
        # Without these cycles, the request is freed at once and not by the garbage collector.
        self._on_message, self.on_output = lambda *_: None, lambda *_: None

    def _on_published(self, moved: list[m.Moved]) -> None:
        self.unpublished.difference_update(move.transfer for move in moved)
        if self.recipient and (urgent := [move for move in moved if move.transfer.urgent]):
            self.recipient.send(m.Load, [transfer for transfer, failure in urgent if not failure])
            self.recipient.trouble = _first_failure(urgent) or self.recipient.trouble


def _first_failure(moved: list[m.Moved]) -> str | None:
    return next((f"a chunk was {failure.kind}: {failure.detail}" for _, failure in moved if failure), None)
