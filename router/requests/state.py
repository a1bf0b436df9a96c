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
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import FinishReason, Output
from router.kv.transfer_plan import ChunkNames, KVTransferPlan
from router.requests.admission import queue_order
from router.requests.context import Context
from router.requests.generation import Generation
from router.requests.recorder import RequestRecorder
from router.routing.worker import RemoteRequest, RemoteRequestEnded, Worker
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
    remote: RemoteRequest | None = None
    finish_reason: FinishReason | None = None


class RequestState:
    """Whichever way a request goes, `end` frees all that it holds, once."""

    def __init__(self, job: EngineRequest, context: Context, on_end: Callable[["RequestState"], None]) -> None:
        self.job, self.context, self._on_end = job, context, on_end
        self.generation = Generation(job, self._stop, self._cancel)
        self.recorder = RequestRecorder(self.generation, context)
        self.samples = [Sample(index) for index in range(job.n)]
        self.names = ChunkNames(
            context.config, context.settings.kv_shards, TokenChain(job.prompt_token_ids, job.cache_salt)
        )
        self.ended = asyncio.Event()
        loop = asyncio.get_running_loop()
        timeout_s = min(context.settings.request_timeout_s, job.timeout_s or context.settings.request_timeout_s)
        self.order, self._deadline = queue_order(loop.time(), job.priority), loop.time() + timeout_s
        late = RequestError("deadline_exceeded", f"the request did not finish within {timeout_s:g} s")
        self._timer = loop.call_later(timeout_s, self.end, late)
        self._tasks: list[asyncio.Task[None]] = []
        self._remotes: list[RemoteRequest] = []
        self._transfer_plans: dict[KVTransferPlan, None] = {}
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

    def open_remote(self, worker: Worker, samples: list[Sample], token_ids: list[int]) -> RemoteRequest:
        indexes = [sample.index for sample in samples]
        remote = RemoteRequest(
            worker, partial(self._on_message, indexes), self._on_output, self.context.admission.retry
        )
        job, alone = self.job, len(self._deaths) >= DEATHS_TO_SUSPECT
        remote.send(m.Open, job, token_ids[len(job.prompt_token_ids) :], self.order, alone * 2**31)
        self._remotes.append(remote)
        return remote

    def transfer_plan(self, names: ChunkNames, length: int) -> KVTransferPlan:
        transfer_plan = KVTransferPlan(self.context.tiers, names, length, self._deadline)
        self._transfer_plans[transfer_plan] = None
        return transfer_plan

    def release(self, transfer_plan: KVTransferPlan) -> None:
        self._transfer_plans.pop(transfer_plan, None)
        transfer_plan.release()
        self.context.admission.retry()

    def emit(self, output: Output) -> None:
        """The one way out for tokens, the first as much as any other."""
        sample = self.samples[output.sample]
        if not sample.token_ids:
            sample.token_ids = self.job.prompt_token_ids.copy()
        if output.token:
            sample.token_ids.append(output.token.id)
            self.recorder.emitted(output.sample)
        self.generation.push(output)
        if output.finish_reason:
            self._finish(sample, output.finish_reason)
        elif self.generation.backed_up:
            self.end(RequestError("client_too_slow", "the client fell too far behind in reading the stream"))

    def names_of(self, sample: Sample) -> ChunkNames:
        sample.names = sample.names or self.names.fork(sample.token_ids)
        return sample.names

    def note_death(self, remote: RemoteRequest) -> None:
        """Raises if the request looks like the cause of the deaths around it."""
        if remote.working:
            self._deaths[remote.worker] = (
                self._deaths.get(remote.worker, False) or remote.worker.stepping_alone == remote.lane
            )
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
        for remote in self._remotes:
            remote.close()
        for transfer_plan in list(self._transfer_plans):
            self.release(transfer_plan)
        if self.unfinished:
            error = error or RequestError("internal_error", "the request ended without an answer")
            self.generation.fail(error)
            self._record_end(error)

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

    def _on_message(self, samples: list[int], remote: RemoteRequest, message: m.LaneMessage) -> None:
        if isinstance(message, m.Failed):
            self.end(RequestError(message.code, message.message))
        else:
            self.recorder.observe(remote, samples, message)

    def _on_output(self, remote: RemoteRequest, output: Output) -> None:
        sample = self.samples[output.sample]
        if sample.finish_reason:
            return  # it was stopped while this token was on its way
        self.emit(output)
        computed = len(sample.token_ids) - 1
        if computed % CHUNK_TOKENS == 0 and self.context.caching and not remote.closed:
            transfer_plan = self.transfer_plan(self.names_of(sample), computed)
            if fills := transfer_plan.cache_fills(remote.worker, start=computed - CHUNK_TOKENS):
                remote.send(m.Publish, sample.index, remote.expect(fills))
            self.spawn(self._release_once_published(transfer_plan, remote, fills))

    async def _release_once_published(
        self, transfer_plan: KVTransferPlan, remote: RemoteRequest, fills: list[m.Transfer]
    ) -> None:
        with suppress(RemoteRequestEnded):
            await remote.until(lambda: remote.unpublished.isdisjoint(fills))
        self.release(transfer_plan)
        await transfer_plan.look_up()

    def _finish(self, sample: Sample, reason: FinishReason) -> None:
        sample.finish_reason = reason
        if sample.remote:
            sample.remote.wake()
        if not self.unfinished:
            self._record_end(None)

    def _stop(self, index: int) -> None:
        sample = self.samples[index]
        if not sample.finish_reason and not self.ended.is_set():
            self._finish(sample, "stop")
            if sample.remote:
                sample.remote.send(m.Stop, index)

    def _cancel(self) -> None:
        if self.unfinished:  # else the cache is still being filled, and that ends by itself
            self.end(RequestError("cancelled", "the request was cancelled"))

    def _record_end(self, error: RequestError | None) -> None:
        self.recorder.close([sample.finish_reason for sample in self.samples], error)
