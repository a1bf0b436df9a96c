"""The routing process holds this state for one request: its samples, and what it holds on workers and in stores.

`lifecycle.py` drives the request through that state.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from llm_engine.cache.layout import CHUNK_TOKENS
from llm_engine.spec.errors import RequestError
from llm_engine.spec.sampling import FinishReason
from router import messages as f
from router.dispatch.admission import queue_order
from router.dispatch.context import DispatchContext
from router.dispatch.kv.transfer_plan import ChunkNames, KVTransferPlan
from router.dispatch.recorder import RequestRecorder
from router.dispatch.suspects import DeathRecord
from router.dispatch.worker import AttachedWorker, RemoteRequest, RemoteRequestEnded
from worker_link import messages as m


class Frontend(Protocol):
    """A request's frontend owns its tokens and its client."""

    id: str

    def send(self, message: f.ToFrontend, /) -> None: ...

    def forget(self, ticket: int) -> None: ...


@dataclass(eq=False)
class SampleState:
    """A sample is one of the request's `n` answers. Each migrates by itself."""

    index: int
    token_ids: list[int] = field(default_factory=list)  # from its first token on: the prompt, then the output heard of
    epoch: int = 0  # how often its tokens have been recalled
    names: ChunkNames | None = None
    remote: RemoteRequest | None = None
    finish_reason: FinishReason | None = None
    isolated_until: int = 0  # as a suspect, it shares no step until it has this many tokens


class RequestState:
    """This class owns all that a request holds. Whichever way the request goes, `end` frees that, once."""

    def __init__(
        self, submit: f.Submit, frontend: Frontend, context: DispatchContext, on_end: Callable[["RequestState"], None]
    ) -> None:
        self.request = request = submit.request
        self.context, self._frontend, self._ticket, self._on_end = context, frontend, submit.ticket, on_end
        self.queued_before = submit.routes is not None  # These two tell of an earlier submission.
        self.admitted_before = any(route.prefill_worker for route in submit.routes or ())
        self.recorder = RequestRecorder(submit, context, frontend.send)
        self.samples = [SampleState(index) for index in range(request.n)]
        if so_far := submit.so_far:
            for sample, token_ids in zip(self.samples, so_far.token_ids, strict=True):
                sample.token_ids = token_ids and request.prompt_token_ids + token_ids
                sample.finish_reason = "stop" if sample.index in so_far.finished else None
        chain = request.chain(request.prompt_token_ids)
        self.names = ChunkNames(context.config, context.settings.kv_shards, chain)
        self.ended = asyncio.Event()
        loop = asyncio.get_running_loop()
        arrived_at = loop.time() - submit.age_s
        self.order = queue_order(arrived_at, request.priority)
        self._deadline = arrived_at + context.settings.timeout_s(request)
        self._timer = loop.call_at(self._deadline, self._expire)  # The frontend has one too, but it may be stopped.
        self._recalls: list[asyncio.Event] = []  # The frontend answers them in order.
        self._tasks: list[asyncio.Task[None]] = []
        self._remotes: list[RemoteRequest] = []
        self._transfer_plans: dict[KVTransferPlan, None] = {}
        self._deaths = DeathRecord()

    @property
    def unfinished(self) -> list[SampleState]:
        return [sample for sample in self.samples if not sample.finish_reason]

    @property
    def unstarted(self) -> list[SampleState]:
        """List the samples that still need their first token."""
        return [sample for sample in self.unfinished if not sample.token_ids]

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` as a task of the request, which lasts until all its tasks are done, or one fails."""
        task = asyncio.create_task(work)
        self._tasks.append(task)
        if self.ended.is_set():
            task.cancel()
        task.add_done_callback(self._on_task_done)

    def open_remote(
        self, worker: AttachedWorker, samples: list[SampleState], output_token_ids: Iterable[int] = ()
    ) -> RemoteRequest:
        """Open the request on a worker, for these samples. It stays open until it is closed, or the request ends."""
        on_message = partial(self._on_message, [sample.index for sample in samples])
        remote = RemoteRequest(worker, on_message, self.context.admission.retry)
        isolated_until = max(sample.isolated_until for sample in samples)
        destination = m.Destination(self._frontend.id, self._ticket, samples[0].epoch)
        token_ids, caching = list(output_token_ids), self.context.caching
        remote.send(m.Open(remote.id, self.request, token_ids, self.order, isolated_until, destination, caching))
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

    def emit_first(self, prefilled: m.Prefilled) -> None:
        """Pass the first token of each sample to the frontend."""
        outputs = self.request.sampling.first_outputs(prefilled.tokens, self.request.n)
        outputs = [outputs[sample.index] for sample in self.unstarted]
        for index, token, finish_reason in outputs:
            self.samples[index].token_ids = self.request.prompt_token_ids + ([token.id] if token else [])
            self.samples[index].finish_reason = finish_reason
        self.recorder.send_routes()
        self._frontend.send(f.Prefilled(self._ticket, outputs, prefilled.prompt_logprobs, prefilled.embedding))

    async def recall(self, samples: list[SampleState]) -> None:
        """Learn from the frontend which tokens the samples have, now that their worker is lost."""
        self._recalls.append(answered := asyncio.Event())
        if self.unfinished:  # A frontend forgets a finished request, and would never answer.
            self._frontend.send(f.Recall(self._ticket, [sample.index for sample in samples]))
            await answered.wait()

    def handle(self, message: f.RequestMessage) -> None:
        """Act on a message of the request's frontend."""
        match message:
            case f.Stop():
                self._stop(self.samples[message.sample])
            case f.Cancel():
                self.cancel()
            case f.Recalled():
                for index, token_ids in message.token_ids.items():
                    sample = self.samples[index]
                    sample.token_ids, sample.names = self.request.prompt_token_ids + token_ids, None
                    sample.epoch += 1
                self._recalls.pop(0).set()

    def cancel(self) -> None:
        if self.unfinished:  # else the cache is still being filled, and that ends by itself
            self.end(RequestError("cancelled", "the request was cancelled"))

    def names_of(self, sample: SampleState) -> ChunkNames:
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
        self._frontend.forget(self._ticket)
        self._timer.cancel()
        for task in self._tasks:
            task.cancel()
        for remote in self._remotes:
            remote.close()
        for plan in list(self._transfer_plans):
            self.release(plan)
        if self.unfinished:
            error = error or RequestError("internal_error", "the request ended without an answer")
            self.recorder.send_routes()
            self._frontend.send(f.Failed(self._ticket, error.code, error.message))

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
        elif isinstance(message, m.Decoded):
            self._on_decoded(remote, message)
        else:
            self.recorder.observe(remote, samples, message)

    def _on_decoded(self, remote: RemoteRequest, decoded: m.Decoded) -> None:
        """Take note of a sample's tokens, and have the chunk that they complete published to the prefix cache."""
        sample = self.samples[decoded.sample]
        if sample.finish_reason:
            return  # it was stopped while these tokens were on their way
        sample.token_ids += decoded.token_ids
        if streamed := decoded.undelivered:
            self.recorder.send_routes()
            self._frontend.send(f.Relayed(self._ticket, streamed))
            sample.finish_reason = streamed.output.finish_reason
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

    def _stop(self, sample: SampleState) -> None:
        if not sample.finish_reason:
            sample.finish_reason = "stop"
            if sample.remote:
                sample.remote.send(m.StopSample(sample.remote.id, sample.index))
                sample.remote.wake()
        if not self.unfinished:  # A recall may have crossed this message, and then gets no answer.
            for answered in self._recalls:
                answered.set()

    def _expire(self) -> None:
        self.end(self.context.settings.deadline_error(self.request))
