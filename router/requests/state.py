"""This module holds the state of one request: its samples, and what it holds on workers and in stores.

`lifecycle.py` drives the request through that state.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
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
from router.requests.suspects import DeathRecord
from router.routing.worker import RemoteRequest, RemoteRequestEnded, Worker
from worker_link import messages as m


@dataclass(eq=False)
class Sample:
    """A sample is one of the request's `n` answers. Each migrates by itself."""

    index: int
    token_ids: list[int] = field(default_factory=list)  # from its first token on: the prompt, then its output
    names: ChunkNames | None = None
    remote: RemoteRequest | None = None
    finish_reason: FinishReason | None = None
    isolated_until: int = 0  # as a suspect, it shares no step until it has this many tokens


class RequestState:
    """This class owns all that a request holds. Whichever way the request goes, `end` frees that, once."""

    def __init__(self, request: EngineRequest, context: Context, on_end: Callable[["RequestState"], None]) -> None:
        self.request, self.context, self._on_end = request, context, on_end
        self.generation = Generation(request, self._stop, self._cancel)
        self.recorder = RequestRecorder(self.generation, context)
        self.samples = [Sample(index) for index in range(request.n)]
        chain = TokenChain(request.prompt_token_ids, request.cache_salt, request.adapter)
        self.names = ChunkNames(context.config, context.settings.kv_shards, chain)
        self.ended = asyncio.Event()
        loop = asyncio.get_running_loop()
        timeout_s = min(context.settings.request_timeout_s, request.timeout_s or context.settings.request_timeout_s)
        self.order, self._deadline = queue_order(loop.time(), request.priority), loop.time() + timeout_s
        late = RequestError("deadline_exceeded", f"the request did not finish within {timeout_s:g} s")
        self._timer = loop.call_later(timeout_s, self.end, late)
        self._tasks: list[asyncio.Task[None]] = []
        self._remotes: list[RemoteRequest] = []
        self._transfer_plans: dict[KVTransferPlan, None] = {}
        self._deaths = DeathRecord()

    @property
    def unfinished(self) -> list[Sample]:
        return [sample for sample in self.samples if not sample.finish_reason]

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` as a task of the request, which lasts until all its tasks are done, or one fails."""
        task = asyncio.create_task(work)
        self._tasks.append(task)
        if self.ended.is_set():
            task.cancel()
        task.add_done_callback(self._on_task_done)

    def open_remote(self, worker: Worker, samples: list[Sample], output_token_ids: Iterable[int] = ()) -> RemoteRequest:
        """Open the request on a worker, for these samples. It stays open until it is closed, or the request ends."""
        on_message = partial(self._on_message, [sample.index for sample in samples])
        remote = RemoteRequest(worker, on_message, self._on_output, self.context.admission.retry)
        isolated_until = max(sample.isolated_until for sample in samples)
        remote.send(m.Open(remote.id, self.request, list(output_token_ids), self.order, isolated_until))
        self._remotes.append(remote)
        return remote

    def transfer_plan(self, names: ChunkNames, length: int) -> KVTransferPlan:
        """Make a plan for the KV of the first `length` tokens. Its leases end with the request at the latest."""
        plan = KVTransferPlan(self.context.tiers, names, length, self._deadline)
        self._transfer_plans[plan] = None
        return plan

    def release(self, plan: KVTransferPlan) -> None:
        """End a plan's leases, which may make room for a waiting request."""
        self._transfer_plans.pop(plan, None)
        plan.release()
        self.context.admission.retry()

    def emit(self, output: Output) -> None:
        """Pass a token to the client. Every token goes this way, the first as much as any other."""
        sample = self.samples[output.sample]
        if not sample.token_ids:
            sample.token_ids = self.request.prompt_token_ids.copy()
        if output.token:
            sample.token_ids.append(output.token.id)
            self.recorder.emitted(output.sample)
        self.generation.push(output)
        if output.finish_reason:
            self._finish(sample, output.finish_reason)
        elif self.generation.backed_up:
            self.end(RequestError("client_too_slow", "the client fell too far behind in reading the stream"))

    def names_of(self, sample: Sample) -> ChunkNames:
        """Return the names of the sample's KV chunks, which cover its output too."""
        sample.names = sample.names or self.names.fork(sample.token_ids)
        return sample.names

    def note_death(self, remote: RemoteRequest) -> None:
        """Count the loss of a worker against the request. Raises RequestError if the request looks like its cause."""
        if probation_tokens := self._deaths.note(remote):
            for sample in self.samples:
                sample.isolated_until = len(sample.token_ids or self.request.prompt_token_ids) + probation_tokens

    def end(self, error: RequestError | None) -> None:
        """Cancel the request's tasks and free what it holds. Unfinished samples fail with `error`."""
        if self.ended.is_set():
            return
        self.ended.set()
        self._on_end(self)
        self._timer.cancel()
        for task in self._tasks:
            task.cancel()
        for remote in self._remotes:
            remote.close()
        for plan in list(self._transfer_plans):
            self.release(plan)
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
            task.get_loop().call_exception_handler({"message": f"request {self.request.id} failed", "exception": error})
            self.end(RequestError("internal_error", "the router failed on this request; see its log"))
        elif not self._tasks:
            self.end(None)

    def _on_message(self, samples: list[int], remote: RemoteRequest, message: m.RequestMessage) -> None:
        if isinstance(message, m.Failed):
            self.end(RequestError(message.code, message.message))
        else:
            self.recorder.observe(remote, samples, message)

    def _on_output(self, remote: RemoteRequest, output: Output) -> None:
        """Emit a decoded token, and have the chunk that it completes published to the prefix cache."""
        sample = self.samples[output.sample]
        if sample.finish_reason:
            return  # it was stopped while this token was on its way
        self.emit(output)
        computed = len(sample.token_ids) - 1
        if computed % CHUNK_TOKENS == 0 and self.context.caching and not remote.closed:
            plan = self.transfer_plan(self.names_of(sample), computed)
            if fills := plan.cache_fills(remote.worker, start=computed - CHUNK_TOKENS):
                remote.send(m.Publish(remote.id, sample.index, remote.expect(fills)))
            self.spawn(self._release_once_published(plan, remote, fills))

    async def _release_once_published(
        self, plan: KVTransferPlan, remote: RemoteRequest, fills: list[m.Transfer]
    ) -> None:
        with suppress(RemoteRequestEnded):
            await remote.until(lambda: remote.unpublished.isdisjoint(fills))
        self.release(plan)
        await plan.look_up()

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
                sample.remote.send(m.Stop(sample.remote.id, index))

    def _cancel(self) -> None:
        if self.unfinished:  # else the cache is still being filled, and that ends by itself
            self.end(RequestError("cancelled", "the request was cancelled"))

    def _record_end(self, error: RequestError | None) -> None:
        self.recorder.close([sample.finish_reason for sample in self.samples], error)
