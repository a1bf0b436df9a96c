"""A frontend's record of one request. It keeps the tokens, from which the request goes on after any loss.

There is one recovery for a lost worker, a lost token and a lost routing process: `submit` is called again.
"""

import asyncio
import json
import logging
from array import array
from collections.abc import MutableSequence
from dataclasses import dataclass, field
from typing import Protocol

import msgspec

from llm_engine.spec.errors import OVER_OWN_LIMIT, REFUSALS, RequestError
from llm_engine.spec.images import ImageFiles
from llm_engine.spec.objectives import Objectives
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import FinishReason, Output
from llm_engine.weights_id import system_fingerprint
from router.catalog import Deployment
from router.frontend.generation import AnswerSoFar, Generation
from router.messages import (
    EMPTY_QUEUE,
    Cancel,
    EarlierSubmission,
    FinishSample,
    FromFrontend,
    ImageFile,
    ImageFileWanted,
    Interrupted,
    QueueState,
    RequestFailed,
    RouteUpdate,
    Submit,
    TicketMessage,
)
from router.stats.attainment import Latencies, latencies
from router.stats.totals import Totals
from worker_link.messages import StreamedToken

request_log = logging.getLogger("clusterctl.requests")
TOKEN_WAIT_S = 2.0
"""A token that is known to exist, and has not come for this long, was lost with a link."""
DEADLINE_SLACK_S = 0.1
"""gRPC cancels a call at its deadline, before our own timer runs out. A cancel this close to it is a timeout."""
MAX_SUBMISSIONS = 20
"""This does not count those after a lost worker, which the routing process limits by a rule of its own."""


@dataclass
class DeploymentView:
    """What a frontend knows of one deployment by now."""

    deployment: Deployment
    totals: Totals  # of its model
    queue: QueueState = EMPTY_QUEUE


class RequestSender(Protocol):
    """What a request needs of its frontend's `RouterClient`."""

    def view(self, deployment_id: str | None) -> DeploymentView: ...

    def send(self, message: FromFrontend) -> None: ...

    def submit_again(self, request: "FrontendRequest", cause: str) -> None: ...

    def forget(self, request: "FrontendRequest") -> None: ...


@dataclass(slots=True)
class _ReceivedSample:
    """What the frontend has of one of the request's answers."""

    token_ids: list[int] = field(default_factory=list)  # without the prompt
    resumed: int = 0  # The client brought this many of them along.
    read: int = 0  # Its client has this many of them, not counting those that it brought.
    finish_reason: FinishReason | None = None
    # After a hand-off, the new worker's tokens may be read before the last ones on the old worker's link.
    early: dict[int, Output] = field(default_factory=dict)  # by position
    last_token_at: float | None = None
    gaps_s: MutableSequence[float] = field(default_factory=lambda: array("d"))
    drafts: dict[int, tuple[int, int] | None] = field(default_factory=dict)  # of the unread tokens, by position


class FrontendRequest:
    """A request that passes its tokens to its `Generation` in order, and counts and logs how it ends."""

    def __init__(
        self,
        sender: RequestSender,
        ticket: int,
        request: EngineRequest,
        so_far: AnswerSoFar | None,
        image_files: ImageFiles,
    ) -> None:
        self.ticket, self.request, self._image_files = ticket, request, image_files
        self.generation = Generation(request, self._stop, self._close, self._count_read)
        self._sender, self._view = sender, sender.view(request.deployment)
        self._settings, self._totals = self._view.deployment.dispatch, self._view.totals
        self._counters, self._meters = self._totals.counters, self._totals.meters
        fingerprint = system_fingerprint(self._view.deployment.config, request.adapter)
        for route in self.generation.routes:
            route.system_fingerprint = fingerprint
        so_far = so_far or AnswerSoFar([[]] * request.n, [])
        self._samples = [_ReceivedSample(list(token_ids), resumed=len(token_ids)) for token_ids in so_far.token_ids]
        for index in so_far.finished:
            self._samples[index].finish_reason = "stop"
        self._loop = asyncio.get_running_loop()
        self._arrived_at = self._loop.time()
        self._first_token_at: float | None = None
        self._generated = self._delivered = self._submissions = 0
        self._finished_at_router: list[int] = []  # the samples that the routing process has seen end
        self._ended = self._recorded = False
        self._total_s = 0.0
        self._deadline = self._loop.call_later(self._settings.timeout_s(request), self._expire)
        self._token_timer: asyncio.TimerHandle | None = None

    @property
    def admitted(self) -> bool:
        """Whether it has ever been given a worker."""
        return any(route.prefill_worker for route in self.generation.routes)

    def submit(self, ticket: int, cause: str = "") -> None:
        """Have the routing process run the request from the tokens that are here. `cause` explains a repetition."""
        last = EarlierSubmission(self.ticket, self.generation.routes, cause, self._finished_at_router)
        earlier = last if self._submissions else None
        self.ticket, self._finished_at_router = ticket, []
        self._stop_watching()
        for sample in self._samples:
            sample.early.clear()
        token_ids = [sample.token_ids.copy() for sample in self._samples]
        finished = [index for index, sample in enumerate(self._samples) if sample.finish_reason]
        age_s = self._loop.time() - self._arrived_at
        self._sender.send(Submit(ticket, self.request, token_ids, finished, age_s, earlier))
        if cause or not earlier:
            self._submissions += 1
        if self._submissions > MAX_SUBMISSIONS:
            self.end(RequestError("internal_error", f"the request was interrupted {MAX_SUBMISSIONS} times: {cause}"))

    def handle(self, message: TicketMessage) -> None:
        """Act on a message of the routing process."""
        self._totals.save_soon()
        match message:
            case RouteUpdate():
                for new, old in zip(message.routes, self.generation.routes, strict=True):  # Drafts are counted here.
                    new.drafted_tokens, new.accepted_tokens = old.drafted_tokens, old.accepted_tokens
                    new.system_fingerprint = old.system_fingerprint
                self.generation.routes[:] = message.routes
                self.generation.settle_routes(message.finished)
                self._finished_at_router = message.finished
                self._watch_for_lost_tokens()
                self._end_if_done()
            case ImageFileWanted():
                self._sender.send(ImageFile(self.ticket, message.digest, self._image_files[message.digest]))
            case Interrupted():
                self._sender.submit_again(self, cause="")
            case RequestFailed():
                self.end(RequestError(message.code, message.message, retry_after_s=message.retry_after_s))

    def receive(self, streamed: StreamedToken) -> None:
        """Take a token from a worker."""
        self._totals.save_soon()
        if prompt := streamed.prompt:
            self.generation.prefill_cached_tokens = prompt.cached_tokens
            self.generation.prompt_logprobs, self.generation.embedding = prompt.logprobs, prompt.embedding
            now = self._loop.time()
            self._meters.first_token.add(now - self._arrived_at)
            if self._first_token_at is None:  # An embedding has no token.
                self._first_token_at = now
        sample = self._samples[streamed.output.sample]
        if sample.finish_reason or streamed.position < len(sample.token_ids):
            return  # A prefill draws for every sample, even for one that has tokens already.
        sample.drafts[streamed.position] = streamed.draft
        if streamed.position > len(sample.token_ids):
            sample.early[streamed.position] = streamed.output
            self._watch_for_lost_tokens()
            return
        self._emit(sample, streamed.output)
        while sample.early and not self._ended and (following := sample.early.pop(len(sample.token_ids), None)):
            self._emit(sample, following)

    def end(self, error: RequestError | None) -> None:
        """End the request, once. With an error, its unfinished samples fail, and what it holds is freed."""
        if self._ended:
            return
        self._ended, self._total_s = True, self._loop.time() - self._arrived_at
        self._sender.forget(self)
        self.generation.settle_routes(range(self.request.n))
        self._stop_watching()
        if error:
            self._sender.send(Cancel(self.ticket, tuple(len(sample.token_ids) for sample in self._samples)))
        if error and not all(sample.finish_reason for sample in self._samples):
            self.generation.fail(error)
            self._time_last_stage()
            self._record()

    def _record(self) -> None:
        """Count and log the ending, once. A success waits for its reader, who may yet meet a stop string or fail it."""
        if not self._recorded:
            self._recorded = True
            self._deadline.cancel()
            self._count(self.generation.error)
            self._log(self.generation.error)

    def _count_read(self, output: Output) -> None:
        """Count a token as its reader takes it. So one that follows a stop string or a cancel counts nowhere."""
        if output.token:
            sample = self._samples[output.sample]
            if draft := sample.drafts.pop(sample.resumed + sample.read, None):
                for totals in (self._counters, self.generation.routes[output.sample]):
                    totals.drafted_tokens += draft[0]
                    totals.accepted_tokens += draft[1]
            sample.read += 1
            self._delivered += 1
            self._counters.generated_tokens += 1

    def _emit(self, sample: _ReceivedSample, output: Output) -> None:
        """Pass a token to the client. Every token goes this way, the first as much as any other."""
        if output.token:
            now = self._loop.time()
            if sample.last_token_at is not None:
                gap_s = now - sample.last_token_at
                self._meters.token_gap.add(gap_s)
                sample.gaps_s.append(gap_s)
            elif self._first_token_at is None:
                self._first_token_at = now
            sample.last_token_at = now
            sample.token_ids.append(output.token.id)
            self._generated += 1
        self.generation.push(output)
        if output.finish_reason:
            self._finish(sample, output.finish_reason)
        elif self.generation.backed_up:
            self.end(RequestError("client_too_slow", "the client fell too far behind in reading the stream"))

    def _finish(self, sample: _ReceivedSample, reason: FinishReason) -> None:
        sample.finish_reason = reason
        sample.early.clear()
        self._end_if_done()

    def _end_if_done(self) -> None:
        """End once every sample has both its last token and its final route."""
        if len(self._finished_at_router) == self.request.n and all(sample.finish_reason for sample in self._samples):
            self.end(None)

    def _watch_for_lost_tokens(self, generated_before: int | None = None) -> None:
        """Submit the request again if a token is missing, and none has come in the last TOKEN_WAIT_S."""
        if generated_before is not None:
            self._stop_watching()
        lacks_last = any(not self._samples[index].finish_reason for index in self._finished_at_router)
        if self._token_timer or not (lacks_last or any(sample.early for sample in self._samples)):
            return
        if self._generated == generated_before:
            self._sender.submit_again(self, "its tokens were lost on their way to the frontend")
        else:
            self._token_timer = self._loop.call_later(TOKEN_WAIT_S, self._watch_for_lost_tokens, self._generated)

    def _stop_watching(self) -> None:
        if self._token_timer:
            self._token_timer.cancel()
        self._token_timer = None

    def _stop(self, index: int) -> None:
        if not self._samples[index].finish_reason and not self._ended:
            self._sender.send(FinishSample(self.ticket, index, len(self._samples[index].token_ids)))
        self._finish(self._samples[index], "stop")

    def _close(self) -> None:
        if not self._ended:
            self.end(self.generation.error or RequestError("cancelled", "the request was cancelled"))
        self._record()

    def _expire(self) -> None:
        self.end(self._settings.deadline_error(self.request))
        self._record()

    def _time_last_stage(self) -> None:
        """Give each route the time so far of the queue or the prefill, if the request has ended in either."""
        elapsed_ms = (self._loop.time() - self._arrived_at) * 1e3
        for sample, route in zip(self._samples, self.generation.routes, strict=True):
            if not route.prefill_worker:
                route.queue_ms = round(elapsed_ms, 1)
            elif not (route.prefill_ms or sample.token_ids):
                route.prefill_ms = round(elapsed_ms - route.queue_ms, 1)

    def _count(self, error: RequestError | None) -> None:
        """Count the ending, and save the totals, so that any frontend shows them by the time that the client asks."""
        counters, meters = self._counters, self._meters
        if error and error.code == "cancelled":
            counters.cancelled += 1
        elif error and error.code in REFUSALS:
            counters.refused += 1
            if error.code not in OVER_OWN_LIMIT:
                meters.shed += 1
        elif error and error.code in OVER_OWN_LIMIT:
            meters.rejections[error.code] += 1
        elif error:
            counters.failed += 1
        else:
            meters.whole.add(self._total_s)
            for sample in self._samples:
                meters.finish_reasons[sample.finish_reason or "stop"] += 1
                if sample.gaps_s:
                    meters.per_output_token.add(sum(sample.gaps_s) / len(sample.gaps_s))
        ttft_s = None if self._first_token_at is None else self._first_token_at - self._arrived_at
        times = latencies(ttft_s, [sample.gaps_s for sample in self._samples])
        self._judge(error, times)
        if name := self.request.key_name:
            self._count_for_tenant(name, error, times)
        self._totals.save()

    def _judge(self, error: RequestError | None, times: Latencies) -> None:
        """Count whether it met its objectives, if it has any. An error is a miss, unless the client has caused it."""
        if error and error.code in OVER_OWN_LIMIT:
            return
        objectives = self.request.objectives.over(self._view.queue.objectives)
        timed_out = self._total_s >= self._settings.timeout_s(self.request) - DEADLINE_SLACK_S
        was_cancelled = error is not None and error.code == "cancelled" and not timed_out
        if objectives != Objectives() and not was_cancelled:
            self._totals.count_verdict(self.request.key_name, met=not error and times.meet(objectives))

    def _count_for_tenant(self, name: str, error: RequestError | None, times: Latencies) -> None:
        tenant = self._totals.tenant(name)
        tenant.requests += not (error and error.code in OVER_OWN_LIMIT)
        if self.admitted:
            tenant.prompt_tokens += len(self.request.prompt_token_ids) + sum(each.resumed for each in self._samples)
        tenant.generated_tokens += self._delivered
        tenant.add_latencies(times)
        if error and error.code in REFUSALS:
            tenant.refusals[error.code] += 1

    def _log(self, error: RequestError | None) -> None:
        line = {
            "id": self.request.id,
            "label": self.request.label,
            "key": self.request.key_name,
            "model": self._view.deployment.name,
            "error": error and error.code,
            "prompt_tokens": len(self.request.prompt_token_ids),
            "completion_tokens": self._delivered,
            "total_ms": round(self._total_s * 1e3, 1),
            "choices": [
                {"finish_reason": sample.finish_reason, "route": msgspec.to_builtins(route)}
                for sample, route in zip(self._samples, self.generation.routes, strict=True)
            ],
        }
        request_log.info("%s", json.dumps(line))
