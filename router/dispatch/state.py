"""What the routing process holds for one request: its samples, and what it has on workers and in stores.

`lifecycle.py` drives the request through that state, anew for each time that its frontend submits it.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import Any

from llm_engine.cache.layout import CHUNK_TOKENS
from llm_engine.spec.errors import RequestError
from llm_engine.spec.images import PromptImage
from llm_engine.spec.precedence import Precedence
from llm_engine.spec.request import EngineRequest
from router.dispatch.context import DispatchContext
from router.dispatch.images import ImageOrder
from router.dispatch.kv.transfer_plan import ChunkNames, KVTransferPlan
from router.dispatch.placement.policy import Placement
from router.dispatch.recorder import RouteRecorder
from router.dispatch.seats import SampleState, Seat
from router.dispatch.suspects import DeathRecord
from router.dispatch.tenants.shares import Claim
from router.dispatch.worker import AttachedWorker, RemoteRequest, RemoteRequestEnded
from router.messages import ImageFileWanted, Interrupted, RequestFailed, RouteUpdate, Submit, ToFrontend
from worker_link import messages as m

MAX_RESTARTS = 2
"""A request is preempted this often at most before its first token, since its prompt may be computed anew each time."""


@dataclass(eq=False)
class ConnectedFrontend:
    """A frontend as its requests know it. One without an id takes no tokens."""

    send: Callable[[ToFrontend], None]
    id: str = ""
    requests: dict[int, "RequestState"] = field(default_factory=dict)  # by ticket


class RequestState:
    """The owner of all that a request holds. Whichever way the request goes, `end` frees that, once."""

    def __init__(
        self,
        request: EngineRequest,
        submit: Submit,
        frontend: ConnectedFrontend,
        context: DispatchContext,
        on_end: Callable[["RequestState"], None],
    ) -> None:
        loop = asyncio.get_running_loop()
        arrived_at = loop.time() - submit.age_s
        self.request, self.context = request, context
        self.claim = Claim(context.tenants, request, arrived_at, loop.time())
        self.set_due(is_late=False)
        self.samples = [SampleState(index) for index in range(request.n)]
        self.names = ChunkNames(context.config, context.settings.kv_shards, request.chain(request.prompt_token_ids))
        self.recorder = RouteRecorder(submit, arrived_at, context.totals, self._send_routes_soon)
        self.handoff_plan: KVTransferPlan | None = None  # Its chunks outlive a lost decode worker, for the next one.
        self.lost_worker: AttachedWorker | None = None  # from its loss until the request is submitted again
        self.ended = asyncio.Event()
        self._frontend, self._ticket, self._on_end = frontend, submit.ticket, on_end
        self._deadline = arrived_at + context.settings.timeout_s(request)
        self._timer = loop.call_at(self._deadline, self._expire)  # The frontend has one too, but it may be stopped.
        self._tasks: list[asyncio.Task[None]] = []
        self._remotes: list[RemoteRequest] = []
        self._transfer_plans: dict[KVTransferPlan, None] = {}
        self._awaited_files: dict[asyncio.Future[bytes], bytes] = {}  # each with its image's digest
        self._deaths = DeathRecord()
        self._routes_due = self._interrupted = False
        self._restarts = 0
        self._clock = loop.time
        self._charged_input = 0 if submit.earlier else submit.input_tokens
        self.claim.tenant.limits.spend(self._charged_input, loop.time())
        for sample, output in zip(self.samples, submit.output_token_ids, strict=True):
            is_charged = submit.earlier and sample.index in submit.earlier.charged
            sample.charged_tokens = request.sampling.max_tokens if is_charged else len(output)
            sample.preempted = self.recorder.awaits_room(sample.index)

    @property
    def precedence(self) -> Precedence:
        claim, tenant = self.claim, self.claim.tenant
        is_urgent = self.context.tenants.is_under_share(tenant)
        # The queue has divided the work between tenants that flood it, so a worker must not prefer one of them.
        load = inf if tenant.num_waiting > 1 and not is_urgent else tenant.load
        return Precedence(claim.priority, claim.due_s, tenant.name, tenant.weight, load, is_urgent)

    @property
    def unfinished(self) -> list[SampleState]:
        return [sample for sample in self.samples if not sample.finished]

    @property
    def unstarted(self) -> list[SampleState]:
        """The samples that still need their first token."""
        return [sample for sample in self.unfinished if not sample.token_ids]

    @property
    def can_restart(self) -> bool:
        """Whether it may be preempted as a whole before its first token."""
        return self._restarts < MAX_RESTARTS and not any(sample.token_ids for sample in self.samples)

    def set_due(self, is_late: bool) -> None:
        """Set its place in the order, which is later once it can meet its TTFT nowhere."""
        self.is_late = is_late
        self.claim.due_s = self.claim.arrived_at_s + self.context.policy.due_after_s(self.request.objectives, is_late)

    def take_submission(self, submit: Submit) -> None:
        """Drop the work on any earlier submission, and set the samples to the tokens that the frontend has."""
        self._stop_work()
        self._frontend.requests.pop(self._ticket, None)
        self._ticket, self._interrupted = submit.ticket, False
        self._frontend.requests[submit.ticket] = self
        if self.claim.is_closed:  # Its last tokens were lost on their way.
            self.claim = Claim(self.context.tenants, self.request, self.claim.arrived_at_s, self._clock())
            self.set_due(self.is_late)
        prompt = self.request.prompt_token_ids
        probation_tokens = self._deaths.take_probation()
        for sample, output in zip(self.samples, submit.output_token_ids, strict=True):
            sample.token_ids = prompt + output if output else []
            sample.names = sample.remote = None
            sample.finished = sample.index in submit.finished
            self._charge_output(sample, len(output))
            if sample.finished:
                self.recorder.finished(sample.index)
            if probation_tokens:
                sample.isolated_until = len(prompt) + len(output) + probation_tokens
        if self.handoff_plan and (self.unstarted or any(sample.preempted for sample in self.unfinished)):
            self.release(self.handoff_plan)  # What waits for its turn in the queue must hold nothing.
        self.recorder.submitted(submit, self.lost_worker)
        self.lost_worker = None

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` as a task of the request, which lasts until all its tasks are done, or one fails."""
        task = asyncio.create_task(work)
        self._tasks.append(task)
        task.add_done_callback(self._on_task_done)
        return task

    def open_remote(
        self,
        worker: AttachedWorker,
        samples: list[SampleState],
        placement: Placement[AttachedWorker],
        step_limit_s: float,
        output_token_ids: Iterable[int] = (),
    ) -> RemoteRequest:
        """Open the request on a worker, for these samples. It stays open until it is closed, or the request ends."""
        on_message = partial(self._on_message, [sample.index for sample in samples])
        remote = RemoteRequest(worker, on_message, self.context.admission.retry)
        isolated_until = max(sample.isolated_until for sample in samples)
        sequence = self.request, list(output_token_ids), placement.prompt.precedence, isolated_until
        remote.send(m.Open(remote.id, *sequence, self._frontend.id, self._ticket, step_limit_s, placement.min_slice))
        self._remotes.append(remote)
        return remote

    def preempt(self, seat: Seat, cause: str) -> None:
        """Take a seat away. The lifecycle stops its sample on the worker, and has it wait for room."""
        for sample in seat.samples:
            self.leave_waiting(sample, seat.remote, cause)
        seat.remote.wake()
        if seat.has_prompt and not seat.samples[0].token_ids:
            self._restarts += 1
            self._ask_for_resubmission()  # Its first tokens may be on their way to the frontend.

    def leave_waiting(self, sample: SampleState, remote: RemoteRequest, cause: str) -> None:
        """Leave a sample of an admitted request without a seat, so that it must wait for room."""
        self.context.seating.unseat(sample)
        sample.preempted = True
        self.recorder.preempted(sample.index, remote.worker, cause)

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

    def names_of(self, sample: SampleState) -> ChunkNames:
        """Return the names of the sample's KV chunks, which cover its output too."""
        sample.names = sample.names or self.names.fork(sample.token_ids)
        return sample.names

    def take_image_file(self, digest: bytes, file: bytes) -> None:
        for future, wanted in self._awaited_files.items():
            if wanted == digest and not future.done():
                future.set_result(file)

    def finish(self, sample: SampleState) -> None:
        """End a sample, and send the route that its closing event waits for."""
        sample.finished = True
        self.recorder.finished(sample.index)
        self.context.seating.unseat(sample)
        if sample.remote:
            sample.remote.wake()
        if sample.waiting:
            sample.waiting.cancel()
        if not self.unfinished:
            self.claim.close(self._clock())  # Its client may send the next request before the cache is filled.
        self._send_routes_soon()

    def stop(self, sample: SampleState, tokens: int) -> None:
        """End a sample whose text has met a stop string, after so many tokens."""
        self._charge_output(sample, tokens)
        if sample.remote and not sample.finished:
            sample.remote.send(m.StopSample(sample.remote.id, sample.index))
        self.finish(sample)
        if self._interrupted and not self.unfinished:
            self.end(None)

    def cancel(self, tokens: Sequence[int] = ()) -> None:
        """End the request for its client. `tokens` is how many each sample has made, if that is known."""
        for sample, count in zip(self.samples, tokens, strict=False):
            self._charge_output(sample, count)
        if self.unfinished:  # else the cache is still being filled, and that ends by itself
            self.end(RequestError("cancelled", "the request was cancelled"))

    def end(self, error: RequestError | None) -> None:
        """Cancel the request's tasks and free what it holds. Unfinished samples fail with `error`."""
        if self.ended.is_set():
            return
        self.ended.set()
        self._on_end(self)
        del self._frontend.requests[self._ticket]
        self._timer.cancel()
        self.handoff_plan = None
        self._stop_work()
        self.claim.close(self._clock())
        if not self.recorder.admitted:
            self.claim.tenant.limits.spend(-self._charged_input, self._clock())
        self._send_routes()
        self.recorder.on_change = lambda: None  # Without this cycle, the request needs no garbage collector.
        if self.unfinished:
            error = error or RequestError("internal_error", "the request ended without an answer")
            self._frontend.send(RequestFailed(self._ticket, error.code, error.message))

    def _stop_work(self) -> None:
        while self._tasks:
            self._tasks.pop().cancel()
        for sample in self.samples:
            self.context.seating.unseat(sample)
            sample.waiting = None
        while self._remotes:
            self._remotes.pop().close()
        for plan in list(self._transfer_plans):
            if plan is not self.handoff_plan:
                self.release(plan)

    def _interrupt(self, worker: AttachedWorker) -> None:
        """Stop all work, since a worker is lost. Only the frontend knows which of its tokens the client has."""
        for remote in self._remotes:
            if remote.worker is worker:
                self._deaths.note(remote)
        if (error := self._deaths.error()) or not self.unfinished:
            self.end(error)
        else:
            self.lost_worker = worker
            self._ask_for_resubmission()

    def _ask_for_resubmission(self) -> None:
        self._interrupted = True
        self._stop_work()
        self._frontend.send(Interrupted(self._ticket))

    def _charge_output(self, sample: SampleState, tokens: int) -> None:
        """Charge the tenant for a sample's first `tokens` output tokens, each only once."""
        if tokens > sample.charged_tokens:
            self.claim.charge_output(tokens - sample.charged_tokens, self._clock())
            sample.charged_tokens = tokens

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, RequestError | RemoteRequestEnded):
            task.get_loop().call_exception_handler({"message": f"request {self.request.id} failed", "exception": error})
            error = RequestError("internal_error", "the router failed on this request; see its log")
        if task not in self._tasks:
            return  # It worked on an earlier submission.
        self._tasks.remove(task)
        if isinstance(error, RemoteRequestEnded):
            self._interrupt(error.worker)
        elif isinstance(error, RequestError):
            self.end(error)
        elif not self._tasks:
            self.end(None)

    def _on_message(self, samples: list[int], remote: RemoteRequest, message: m.RequestMessage) -> None:
        if isinstance(message, m.Failed):
            self.end(RequestError(message.code, message.message))
        elif isinstance(message, m.Decoded):
            self._on_decoded(remote, message)
        elif isinstance(message, m.ImagesWanted):
            self.spawn(self._supply_images(remote, message.images))
        elif isinstance(message, m.Stopped):
            if self.samples[message.sample].remote is remote:
                self.samples[message.sample].remote = None
        else:
            self.recorder.observe(remote, samples, message)
        if isinstance(message, m.Prefilled):
            self._on_prefilled(samples, message)

    async def _supply_images(self, remote: RemoteRequest, images: list[PromptImage]) -> None:
        """Deliver one image after another, so that a request with many takes turns with the others."""
        with suppress(RemoteRequestEnded):
            for image in images:
                record = self._deaths, self._fetch_image_file, self.recorder.encoded
                await self.context.images.deliver(ImageOrder(self.request, image, remote, self._deadline, *record))

    async def _fetch_image_file(self, digest: bytes) -> bytes:
        future: asyncio.Future[bytes] = asyncio.Future()
        self._awaited_files[future] = digest
        self._frontend.send(ImageFileWanted(self._ticket, digest))
        try:
            return await future
        finally:
            del self._awaited_files[future]

    def _on_prefilled(self, samples: list[int], prefilled: m.Prefilled) -> None:
        """Take note of the first tokens. The next message may already have more."""
        for sample in (self.samples[index] for index in samples):
            first = prefilled.token_ids[sample.index : sample.index + 1]  # none if `max_tokens` is 0
            sample.token_ids = self.request.prompt_token_ids + first
            self._charge_output(sample, len(first))
            if not first or self.request.sampling.finish_reason(first[0], generated=1):
                self.finish(sample)

    def _on_decoded(self, remote: RemoteRequest, decoded: m.Decoded) -> None:
        """Take note of a sample's tokens, and have the chunk that they complete published to the prefix cache."""
        sample = self.samples[decoded.sample]
        if sample.finished:
            return  # it was stopped while these tokens were on their way
        sample.token_ids += decoded.token_ids
        self._charge_output(sample, len(sample.token_ids) - len(self.request.prompt_token_ids))
        if sample.seat:
            self.context.seating.count(sample.seat)
        if decoded.finished:
            self.finish(sample)
        computed = len(sample.token_ids) - 1
        if computed % CHUNK_TOKENS == 0 and self.context.caching:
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

    def _send_routes_soon(self) -> None:
        if not self._routes_due:
            self._routes_due = True
            asyncio.get_running_loop().call_soon(self._send_routes)

    def _send_routes(self) -> None:
        if self._routes_due:
            self._routes_due = False
            finished = [sample.index for sample in self.samples if sample.finished]
            self._frontend.send(RouteUpdate(self._ticket, self.recorder.current_routes(), finished))
            self.context.totals.save_soon()

    def _expire(self) -> None:
        self.end(self.context.settings.deadline_error(self.request))
