"""The state of one request: its samples, and the legs and leases that it holds. `flight.py` tells its story."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from llm_engine.spec.chain import TokenChain
from llm_engine.spec.errors import RequestError
from llm_engine.spec.layout import CHUNK_TOKENS
from llm_engine.spec.sampling import FinishReason, Output
from router.dispatch.admission import queue_order
from router.dispatch.context import Context
from router.dispatch.journal import Journal
from router.dispatch.shipment import ChunkNames, Shipment
from router.dispatch.worker import Leg, LegEnded, Worker
from router.generation import Generation, Job
from worker_link import messages as m

DEATHS_TO_SUSPECT = 2
"""After this many of its workers have died, a request shares no step with others."""
DEATHS_ALONE_TO_END = 2
DEATHS_TO_END = 10


@dataclass(eq=False)
class Sample:
    index: int
    token_ids: list[int] = field(default_factory=list)  # from its first token on: the prompt, then its output
    names: ChunkNames | None = None
    leg: Leg | None = None
    finish_reason: FinishReason | None = None


class Trip:
    """Whichever way a request goes, `end` frees all that it holds, once."""

    def __init__(self, job: Job, context: Context, on_end: Callable[["Trip"], None]) -> None:
        self.job, self.context, self._on_end = job, context, on_end
        self.generation = Generation(job, self._stop, self._cancel)
        self.journal = Journal(self.generation, context)
        self.samples = [Sample(index) for index in range(job.n)]
        self.names = ChunkNames(context.config, context.settings.kv_shards, TokenChain(job.token_ids, job.cache_salt))
        self.ended = asyncio.Event()
        loop = asyncio.get_running_loop()
        timeout_s = min(context.settings.request_timeout_s, job.timeout_s or context.settings.request_timeout_s)
        self.order, self._deadline = queue_order(loop.time(), job.priority), loop.time() + timeout_s
        late = RequestError("deadline_exceeded", f"the request did not finish within {timeout_s:g} s")
        self._timer = loop.call_later(timeout_s, self.end, late)
        self._tasks: list[asyncio.Task[None]] = []
        self._legs: list[Leg] = []
        self._shipments: dict[Shipment, None] = {}
        self._deaths: dict[Worker, bool] = {}  # whether it was computing this request alone

    @property
    def unfinished(self) -> list[Sample]:
        return [sample for sample in self.samples if not sample.finish_reason]

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """The request lasts until all its tasks are done, or one fails."""
        task = asyncio.create_task(work)
        self._tasks.append(task)
        if self.ended.is_set():
            task.cancel()
        task.add_done_callback(self._on_task_done)

    def open_leg(self, worker: Worker, samples: list[Sample], token_ids: list[int]) -> Leg:
        indexes = [sample.index for sample in samples]
        leg = Leg(worker, partial(self._on_message, indexes), self._on_output, self.context.admission.retry)
        job, alone = self.job, len(self._deaths) >= DEATHS_TO_SUSPECT
        leg.send(m.Open, job.id, token_ids, len(job.token_ids), job.cache_salt, job.sampling, self.order, alone)
        self._legs.append(leg)
        return leg

    def shipment(self, names: ChunkNames, length: int) -> Shipment:
        shipment = Shipment(self.context.tiers, names, length, self._deadline)
        self._shipments[shipment] = None
        return shipment

    def release(self, shipment: Shipment) -> None:
        self._shipments.pop(shipment, None)
        shipment.release()
        self.context.admission.retry()

    def emit(self, output: Output) -> None:
        """The one way out for tokens, the first as much as any other."""
        sample = self.samples[output.sample]
        if not sample.token_ids:
            sample.token_ids = self.job.token_ids.copy()
        if output.token:
            sample.token_ids.append(output.token.id)
            self.journal.emitted(output.sample)
        self.generation.push(output)
        if output.finish_reason:
            self._finish(sample, output.finish_reason)
        elif self.generation.backed_up:
            self.end(RequestError("client_too_slow", "the client fell too far behind in reading the stream"))

    def names_of(self, sample: Sample) -> ChunkNames:
        sample.names = sample.names or self.names.fork(sample.token_ids)
        return sample.names

    def note_death(self, leg: Leg) -> None:
        """Raises if the request looks like the cause of the deaths around it."""
        if leg.working:
            self._deaths[leg.worker] = self._deaths.get(leg.worker, False) or leg.worker.stepping_alone == leg.lane
        if sum(self._deaths.values()) >= DEATHS_ALONE_TO_END or len(self._deaths) >= DEATHS_TO_END:
            message = f"{len(self._deaths)} workers died while computing this request, so it is not tried again"
            raise RequestError("request_kills_workers", message)

    def end(self, error: RequestError | None) -> None:
        if self.ended.is_set():
            return
        self.ended.set()
        self._on_end(self)
        self._timer.cancel()
        for task in self._tasks:
            task.cancel()
        for leg in self._legs:
            leg.close()
        for shipment in list(self._shipments):
            self.release(shipment)
        if self.unfinished:
            error = error or RequestError("internal_error", "the request ended without an answer")
            self.generation.fail(error)
            self._write_journal(error)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, RequestError):
            self.end(error)
        elif error:
            task.get_loop().call_exception_handler({"message": f"request {self.job.id} failed", "exception": error})
            self.end(RequestError("internal_error", "the router failed on this request; see its log"))
        elif not self._tasks:
            self.end(None)

    def _on_message(self, samples: list[int], leg: Leg, message: m.LaneMessage) -> None:
        if isinstance(message, m.Failed):
            self.end(RequestError(message.code, message.message))
        else:
            self.journal.observe(leg, samples, message)

    def _on_output(self, leg: Leg, output: Output) -> None:
        sample = self.samples[output.sample]
        if sample.finish_reason:
            return  # it was stopped while this token was on its way
        self.emit(output)
        computed = len(sample.token_ids) - 1
        if computed % CHUNK_TOKENS == 0 and self.context.caching and not leg.closed:
            shipment = self.shipment(self.names_of(sample), computed)
            if fills := shipment.cache_fills(leg.worker, start=computed - CHUNK_TOKENS):
                leg.send(m.Publish, sample.index, leg.expect(fills))
            self.spawn(self._release_once_published(shipment, leg, fills))

    async def _release_once_published(self, shipment: Shipment, leg: Leg, fills: list[m.Transfer]) -> None:
        with suppress(LegEnded):
            await leg.until(lambda: leg.unpublished.isdisjoint(fills))
        self.release(shipment)
        await shipment.look_up()

    def _finish(self, sample: Sample, reason: FinishReason) -> None:
        sample.finish_reason = reason
        if sample.leg:
            sample.leg.wake()
        if not self.unfinished:
            self._write_journal(None)

    def _stop(self, index: int) -> None:
        sample = self.samples[index]
        if not sample.finish_reason and not self.ended.is_set():
            self._finish(sample, "stop")
            if sample.leg:
                sample.leg.send(m.Stop, index)

    def _cancel(self) -> None:
        if self.unfinished:  # else the cache is still being filled, and that ends by itself
            self.end(RequestError("cancelled", "the request was cancelled"))

    def _write_journal(self, error: RequestError | None) -> None:
        self.journal.close([sample.finish_reason for sample in self.samples], error)
