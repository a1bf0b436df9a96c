"""A frontend's record of one request. It keeps the tokens, from which the request goes on after any loss.

There is one recovery for a lost worker, a lost token and a lost routing process: `submit` is called again.
"""

import asyncio
from dataclasses import dataclass, field
from typing import Protocol

from llm_engine.spec.errors import RequestError
from llm_engine.spec.images import ImageFiles
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import FinishReason, Output
from llm_engine.weights_id import system_fingerprint
from router.frontend.accounting import DeploymentView, account_for
from router.frontend.generation import AnswerSoFar, Generation
from router.frontend.progress import Progress, SampleProgress
from router.messages import (
    Cancel,
    EarlierSubmission,
    FinishSample,
    FromFrontend,
    ImageFile,
    ImageFileWanted,
    Interrupted,
    RequestFailed,
    RouteUpdate,
    Submit,
    TicketMessage,
)
from router.stats.requests import RequestRecord
from worker_link.messages import StreamedToken

TOKEN_WAIT_S = 2.0
"""A token that is known to exist, and has not come for this long, was lost with a link."""
MAX_SUBMISSIONS = 20
"""This does not count those after a lost worker, which the routing process limits by a rule of its own."""


class RequestSender(Protocol):
    """What a request needs of its frontend's `RouterClient`."""

    def view(self, deployment_id: str | None) -> DeploymentView: ...

    def send(self, message: FromFrontend) -> None: ...

    def submit_again(self, request: "FrontendRequest", cause: str) -> None: ...

    def forget(self, request: "FrontendRequest") -> None: ...

    def remember(self, record: RequestRecord) -> None: ...


@dataclass(slots=True)
class _ReceivedSample:
    """What the frontend has of one of the request's answers."""

    progress: SampleProgress
    token_ids: list[int]  # without the prompt
    read: int  # Its client has this many of them.
    # After a hand-off, the new worker's tokens may be read before the last ones on the old worker's link.
    early: dict[int, Output] = field(default_factory=dict)  # by position
    drafts: dict[int, tuple[int, int] | None] = field(default_factory=dict)  # of the unread tokens, by position

    @property
    def is_finished(self) -> bool:
        return self.progress.finish_reason is not None


class FrontendRequest:
    """A request that passes its tokens to its `Generation` in order, and ends once."""

    def __init__(
        self,
        sender: RequestSender,
        ticket: int,
        request: EngineRequest,
        so_far: AnswerSoFar | None,
        image_files: ImageFiles,
    ) -> None:
        self.ticket, self.request, self._image_files = ticket, request, image_files
        self._sender, self._view = sender, sender.view(request.deployment)
        self._settings, self._totals = self._view.deployment.dispatch, self._view.totals
        self._counters, self._meters = self._totals.counters, self._totals.meters
        so_far = so_far or AnswerSoFar([[]] * request.n, [])
        self.progress = Progress(request, self._view.deployment.name, list(map(len, so_far.token_ids)))
        self.generation = Generation(self.progress, self._stop, self._close, self._count_read)
        fingerprint = system_fingerprint(self._view.deployment.config, request.adapter)
        for route in self.generation.routes:
            route.system_fingerprint = fingerprint
        self._samples = [
            _ReceivedSample(progress, list(token_ids), read=len(token_ids))
            for progress, token_ids in zip(self.progress.samples, so_far.token_ids, strict=True)
        ]
        for index in so_far.finished:
            self.progress.finish(index, "stop")
        self._loop = asyncio.get_running_loop()
        self._generated = self._submissions = 0
        self._finished_at_router: list[int] = []  # the samples that the routing process has seen end
        self._ended = False
        self._deadline = self._loop.call_later(self._settings.timeout_s(request), self._expire)
        self._token_timer: asyncio.TimerHandle | None = None

    def submit(self, ticket: int, cause: str = "") -> None:
        """Have the routing process run the request from the tokens that are here. `cause` explains a repetition."""
        last = EarlierSubmission(self.ticket, self.generation.routes, cause, self._finished_at_router)
        earlier = last if self._submissions else None
        self.ticket, self._finished_at_router = ticket, []
        self._stop_watching()
        for sample in self._samples:
            sample.early.clear()
        token_ids = [sample.token_ids.copy() for sample in self._samples]
        finished = [index for index, sample in enumerate(self._samples) if sample.is_finished]
        self._sender.send(Submit(ticket, self.request, token_ids, finished, self.progress.age_s, earlier))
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
                self.progress.follow_routes()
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
            self._meters.first_token.add(self.progress.age_s)
        sample = self._samples[streamed.output.sample]
        if sample.is_finished or streamed.position < len(sample.token_ids):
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
        self._ended = True
        self.progress.end()
        self._sender.forget(self)
        self.generation.settle_routes(range(self.request.n))
        self._stop_watching()
        if error:
            self._sender.send(Cancel(self.ticket, tuple(len(sample.token_ids) for sample in self._samples)))
        if error and not self.progress.is_complete:
            self.generation.fail(error)
            self._record()

    def _record(self) -> None:
        """Count and log the ending, once. A success waits for its reader, who may yet meet a stop string or fail it."""
        if not self.progress.ending:
            self._deadline.cancel()
            error = self.generation.error
            account_for(self.progress, error.code if error else None, self._view)
            self._sender.remember(self.progress.record())

    def _count_read(self, output: Output) -> None:
        """Count a token as its reader takes it. So one that follows a stop string or a cancel counts nowhere."""
        if output.token:
            sample = self._samples[output.sample]
            if draft := sample.drafts.pop(sample.read, None):
                for totals in (self._counters, self.generation.routes[output.sample]):
                    totals.drafted_tokens += draft[0]
                    totals.accepted_tokens += draft[1]
            sample.read += 1
            self.progress.delivered_tokens += 1
            self._counters.generated_tokens += 1

    def _emit(self, sample: _ReceivedSample, output: Output) -> None:
        """Pass a token to the client. Every token goes this way, the first as much as any other."""
        if (gap_s := self.progress.add_output(output)) is not None:
            self._meters.token_gap.add(gap_s)
        if output.token:
            sample.token_ids.append(output.token.id)
            self._generated += 1
        self.generation.push(output)
        if output.finish_reason:
            self._finish(output.sample, output.finish_reason)
        elif self.generation.backed_up:
            self.end(RequestError("client_too_slow", "the client fell too far behind in reading the stream"))

    def _finish(self, index: int, reason: FinishReason) -> None:
        self.progress.finish(index, reason)
        self._samples[index].early.clear()
        self._end_if_done()

    def _end_if_done(self) -> None:
        """End once every sample has both its last token and its final route."""
        if len(self._finished_at_router) == self.request.n and self.progress.is_complete:
            self.end(None)

    def _watch_for_lost_tokens(self, generated_before: int | None = None) -> None:
        """Submit the request again if a token is missing, and none has come in the last TOKEN_WAIT_S."""
        if generated_before is not None:
            self._stop_watching()
        lacks_last = any(not self._samples[index].is_finished for index in self._finished_at_router)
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
        if not self._samples[index].is_finished and not self._ended:
            self._sender.send(FinishSample(self.ticket, index, len(self._samples[index].token_ids)))
        self._finish(index, "stop")

    def _close(self) -> None:
        if not self._ended:
            self.end(self.generation.error or RequestError("cancelled", "the request was cancelled"))
        self._record()

    def _expire(self) -> None:
        self.end(self._settings.deadline_error(self.request))
        self._record()
