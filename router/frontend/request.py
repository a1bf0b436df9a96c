"""A frontend owns each of its requests through this module: it keeps the tokens, from which the request can resume.

Tokens come from the workers, and the first and the last through the routing process. So each names its position, and
one that is early waits here for those before it.
"""

import asyncio
import json
import logging
from dataclasses import dataclass, field
from typing import Protocol

import msgspec

from llm_engine.spec.errors import RequestError
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import FinishReason, Output
from router import messages as f
from router.frontend.generation import AnswerSoFar, Generation
from router.route import RouteEvent
from router.settings import DispatchSettings
from router.stats.totals import Totals
from worker_link.messages import Streamed

request_log = logging.getLogger("clusterctl.requests")
GAP_S = 2.0
"""A token that is this much later than the one after it was lost with a link."""
MAX_SUBMISSIONS = 20


class Frontend(Protocol):
    """A request needs this much of its frontend's `RouterClient`."""

    settings: DispatchSettings
    totals: Totals

    def send(self, message: f.FromFrontend) -> None: ...

    def resubmit(self, request: "FrontendRequest", cause: str) -> None: ...

    def forget(self, request: "FrontendRequest") -> None: ...


@dataclass(slots=True)
class _Sample:
    """The frontend knows this of one of the request's answers."""

    token_ids: list[int] = field(default_factory=list)  # without the prompt
    resumed: int = 0  # The client brought this many of them along.
    finish_reason: FinishReason | None = None
    epoch: int = 0  # It counts the recalls. A token of an earlier epoch comes from a worker that was given up on.
    early: dict[int, Output] = field(default_factory=dict)  # by position
    last_token_at: float | None = None
    read: int = 0  # Its client has this many of them, not counting those that it brought.
    drafts: dict[int, tuple[int, int] | None] = field(default_factory=dict)  # of the unread tokens, by position


class FrontendRequest:
    """This class passes a request's tokens to its `Generation` in order, and counts and logs how the request ends."""

    def __init__(self, frontend: Frontend, ticket: int, request: EngineRequest, so_far: AnswerSoFar | None) -> None:
        self.ticket, self.request = ticket, request
        self.generation = Generation(request, self._stop, self._close, self._count_read)
        self._frontend, self._counters, self._meters = frontend, frontend.totals.counters, frontend.totals.meters
        self._samples = [_Sample(list(ids), len(ids)) for ids in (so_far.token_ids if so_far else [()] * request.n)]
        for index in so_far.finished if so_far else ():
            self._samples[index].finish_reason = "stop"
        self._loop = asyncio.get_running_loop()
        self._arrived_at = self._loop.time()
        self._first_token_at: float | None = None
        self._generated = self._delivered = self._submissions = 0
        self._ended = self._recorded = False
        self._total_s = 0.0
        self._deadline = self._loop.call_later(frontend.settings.timeout_s(request), self._expire)
        self._gap: asyncio.TimerHandle | None = None

    @property
    def admitted(self) -> bool:
        """Tell whether it has ever been given a worker."""
        return any(route.prefill_worker for route in self.generation.routes)

    def submit(self, cause: str) -> None:
        """Have the routing process run the request from the tokens that are here. `cause` explains a repetition."""
        if self._submissions == MAX_SUBMISSIONS:
            self.end(RequestError("internal_error", f"the request was interrupted {MAX_SUBMISSIONS} times: {cause}"))
            return
        for sample, route in zip(self._samples, self.generation.routes, strict=True):
            sample.epoch, sample.early = 0, {}
            if route.decode_worker and not sample.finish_reason:
                route.add(RouteEvent("migration", route.decode_worker, cause))
        finished = [index for index, sample in enumerate(self._samples) if sample.finish_reason]
        token_ids = [sample.token_ids.copy() for sample in self._samples]
        so_far = AnswerSoFar(token_ids, finished) if any(token_ids) or finished else None
        routes = self.generation.routes if self._submissions else None
        self._submissions += 1
        self._frontend.send(f.Submit(self.ticket, self.request, self._loop.time() - self._arrived_at, so_far, routes))

    def handle(self, message: f.RequestMessage) -> None:
        """Act on a message of the routing process."""
        match message:
            case f.Routed():
                for new, old in zip(message.routes, self.generation.routes, strict=True):  # Drafts are counted here.
                    new.drafted_tokens, new.accepted_tokens = old.drafted_tokens, old.accepted_tokens
                self.generation.routes[:] = message.routes
            case f.Prefilled():
                self.generation.prompt_logprobs, self.generation.embedding = message.prompt_logprobs, message.embedding
                self._meters.first_token.add(self._loop.time() - self._arrived_at)
                for output in message.outputs:
                    self.receive(Streamed(self.ticket, 0, 0, output))
            case f.Relayed():
                self.receive(message.streamed)
            case f.Recall():
                for index in message.samples:
                    self._samples[index].epoch += 1
                    self._samples[index].early.clear()
                self._frontend.send(f.Recalled(self.ticket, {i: self._samples[i].token_ids for i in message.samples}))
            case f.Failed():
                self.end(RequestError(message.code, message.message))

    def receive(self, streamed: Streamed) -> None:
        """Take a token, by whichever way it has come."""
        output = streamed.output
        sample = self._samples[output.sample]
        if streamed.epoch != sample.epoch or sample.finish_reason or self._ended:
            return
        sample.drafts[streamed.position] = streamed.draft
        if streamed.position != len(sample.token_ids):
            sample.early[streamed.position] = output
            self._gap = self._gap or self._loop.call_later(GAP_S, self._check_gap, self._generated)
            return
        self._emit(sample, output)
        while sample.early and not self._ended and (following := sample.early.pop(len(sample.token_ids), None)):
            self._emit(sample, following)

    def end(self, error: RequestError | None) -> None:
        """End the request, once. With an error, its unfinished samples fail, and what it holds is freed."""
        if self._ended:
            return
        self._ended, self._total_s = True, self._loop.time() - self._arrived_at
        self._frontend.forget(self)
        if self._gap:
            self._gap.cancel()
        if error:
            self._frontend.send(f.Cancel(self.ticket))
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

    def _emit(self, sample: _Sample, output: Output) -> None:
        """Pass a token to the client. Every token goes this way, the first as much as any other."""
        if output.token:
            now = self._loop.time()
            if sample.last_token_at is not None:
                self._meters.token_gap.add(now - sample.last_token_at)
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

    def _finish(self, sample: _Sample, reason: FinishReason) -> None:
        sample.finish_reason, sample.early = reason, {}
        if all(other.finish_reason for other in self._samples):
            self.end(None)

    def _check_gap(self, generated_before: int) -> None:
        """Submit the request again if a token is still missing, and none has come since the last check."""
        self._gap = None
        if any(sample.early for sample in self._samples):
            if self._generated == generated_before:
                self._frontend.resubmit(self, "its tokens were lost on their way to the frontend")
            else:
                self._gap = self._loop.call_later(GAP_S, self._check_gap, self._generated)

    def _stop(self, index: int) -> None:
        if not self._samples[index].finish_reason and not self._ended:
            self._frontend.send(f.Stop(self.ticket, index))
        self._finish(self._samples[index], "stop")

    def _close(self) -> None:
        if not self._ended:
            self.end(self.generation.error or RequestError("cancelled", "the request was cancelled"))
        self._record()

    def _expire(self) -> None:
        self.end(self._frontend.settings.deadline_error(self.request))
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
        elif error and error.code in ("overloaded", "queue_timeout"):
            counters.refused += 1
        elif error:
            counters.failed += 1
        else:
            meters.whole.add(self._total_s)
            for sample in self._samples:
                meters.finish_reasons[sample.finish_reason or "stop"] += 1
                gaps = len(sample.token_ids) - sample.resumed - 1
                if sample.last_token_at and self._first_token_at and gaps:
                    meters.per_output_token.add((sample.last_token_at - self._first_token_at) / gaps)
        if name := self.request.key_name:
            meters.key_requests[name] += 1
            given = len(self.request.prompt_token_ids) + sum(sample.resumed for sample in self._samples)
            meters.key_prompt_tokens[name] += given * self.admitted
            meters.key_generated_tokens[name] += self._delivered
        self._frontend.totals.save()

    def _log(self, error: RequestError | None) -> None:
        line = {
            "id": self.request.id,
            "label": self.request.label,
            "key": self.request.key_name,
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
