"""The recorder keeps a request's routes and the cluster's counters, and writes the request's line in the log."""

import asyncio
import json
import logging
from collections.abc import Iterable
from dataclasses import asdict

from llm_engine.spec.errors import RequestError
from router.requests.context import Context
from router.requests.generation import Generation, RouteEvent
from router.routing.policy import Placement
from router.routing.worker import RemoteRequest, Worker
from worker_link import messages as m

request_log = logging.getLogger("clusterctl.requests")
MAX_EVENTS = 64


class RequestRecorder:
    """This class is told all that happens to one request. It only records, and decides nothing."""

    def __init__(self, generation: Generation, context: Context) -> None:
        self._request, self._routes = generation.request, generation.routes
        self._counters, self._tiers = context.counters, context.tiers
        self._meters = context.meters
        self._clock = asyncio.get_running_loop().time
        self._arrived_at = self._placed_at = self._clock()
        self._first_token_at: float | None = None
        self._emitted = [0] * self._request.n
        self._emitted_at = [0.0] * self._request.n
        self._hits_counted = False
        self._fetched: dict[int, int] = {}
        self._handoff: RemoteRequest | None = None
        self._losses: list[tuple[RouteEvent, Worker]] = []
        self._written = False

    def placed(self, placement: Placement[Worker], handoff: RemoteRequest | None) -> None:
        """Record the choice of workers. `handoff` is the request on the decode worker, if KV is handed off to it."""
        if self._routes[0].prefill_worker is None:
            self._placed_at = self._clock()
            self._meters.queue.add(self._placed_at - self._arrived_at)
        self._handoff = handoff
        for route in self._routes:
            route.prefill_worker, route.decode_worker = placement.prefill.id, placement.decode.id
            route.disaggregated, route.reason = placement.prefill is not placement.decode, placement.reason
            route.queue_ms = _ms(self._placed_at - self._arrived_at)

    def emitted(self, sample: int) -> None:
        """Count a token, and its inter-token latency."""
        now = self._clock()
        if self._emitted[sample]:
            self._meters.token_gap.add(now - self._emitted_at[sample])
        self._emitted[sample] += 1
        self._emitted_at[sample] = now
        self._counters.generated_tokens += 1

    def migrated(self, samples: Iterable[int], away_from: Worker, to: Worker | None = None) -> None:
        """Record that samples leave a worker. `to` is None for a prefill that goes back to the queue."""
        for sample in samples:
            event = RouteEvent("migration", away_from.id, away_from.lost or "it is being drained")
            self._event(sample, event)
            if away_from.lost:
                self._losses.append((event, away_from))
            self._routes[sample].decode_worker = to.id if to else None
        self._counters.migrations += 1

    def observe(self, remote: RemoteRequest, samples: Iterable[int], message: m.RequestMessage) -> None:
        """Record a worker's message. `samples` are those that `remote` serves."""
        prefilling = self._first_token_at is None
        match message:
            case m.Loaded() if prefilling:
                self._fetched = message.tokens
            case m.Loaded():
                self._loaded(remote, samples, message)
            case m.Started():
                if prefilling and not self._hits_counted:
                    self._count_hits(message.found_tokens)
                self._recomputed(remote, samples if prefilling else message.samples, message.recomputed_tokens)
            case m.Drafted():
                for totals in (self._counters, self._routes[message.sample]):
                    totals.drafted_tokens += message.drafted_tokens
                    totals.accepted_tokens += message.accepted_tokens
            case m.Preempted():
                self._counters.preemptions += 1
                for sample in samples if prefilling else message.samples:
                    self._event(sample, RouteEvent("preemption", remote.worker.id, "its KV pool was full"))
            case m.Prefilled():
                self._first_token_at = self._clock()
                self._meters.first_token.add(self._first_token_at - self._arrived_at)
                self._meters.prefill.add(self._first_token_at - self._placed_at)
                for route in self._routes:
                    route.prefill_ms = _ms(self._first_token_at - self._placed_at)

    def close(self, outcomes: list[str | None], error: RequestError | None) -> None:
        """Count how the request ended and write its log line, once. `outcomes` are the samples' finish reasons."""
        if self._written:
            return
        self._written = True
        for event, worker in self._losses:
            event.cause = worker.lost or event.cause  # the supervisor may have found the true cause since
        if error and error.code == "cancelled":
            self._counters.cancelled += 1
        elif error and error.code in ("overloaded", "queue_timeout"):
            self._counters.refused += 1
        elif error:
            self._counters.failed += 1
        else:
            self._count_success(outcomes)
        line = {
            "id": self._request.id,
            "label": self._request.label,
            "error": error and error.code,
            "prompt_tokens": len(self._request.prompt_token_ids),
            "completion_tokens": sum(self._emitted),
            "total_ms": _ms(self._clock() - self._arrived_at),
            "choices": [
                {"finish_reason": outcome, "route": asdict(route)}
                for outcome, route in zip(outcomes, self._routes, strict=True)
            ],
        }
        request_log.info("%s", json.dumps(line))

    def _count_success(self, outcomes: list[str | None]) -> None:
        self._meters.whole.add(self._clock() - self._arrived_at)
        self._meters.finish_reasons.update(filter(None, outcomes))
        for tokens, last_at in zip(self._emitted, self._emitted_at, strict=True):
            if tokens > 1 and self._first_token_at is not None:
                self._meters.per_output_token.add((last_at - self._first_token_at) / (tokens - 1))

    def _count_hits(self, found_tokens: int) -> None:
        """Count a prefix cache hit, and credit it to the tiers that it was loaded from."""
        self._hits_counted = True
        self._counters.prompt_tokens += len(self._request.prompt_token_ids)
        self._counters.cached_tokens += found_tokens
        for route in self._routes:
            route.cached_tokens = found_tokens
        for tier, tokens in self._fetched.items():
            credit = min(tokens, found_tokens)  # what lies beyond a chunk that failed was of no use
            self._tiers[tier].hit_tokens += credit
            found_tokens -= credit

    def _loaded(self, remote: RemoteRequest, samples: Iterable[int], message: m.Loaded) -> None:
        tokens = sum(message.tokens.values())
        size = sum(transfer.chunk.payload_bytes for transfer, failure in message.results if not failure)
        self._counters.transferred_tokens += tokens
        self._counters.transferred_bytes += size
        handoff_s = None
        if remote is self._handoff and self._first_token_at is not None:
            self._meters.handoff.add(handoff_s := self._clock() - self._first_token_at)
        for route in (self._routes[sample] for sample in samples):
            route.transferred_tokens += tokens
            route.transferred_bytes += size
            if handoff_s is not None:
                route.handoff_ms = _ms(handoff_s)

    def _recomputed(self, remote: RemoteRequest, samples: Iterable[int], tokens: int) -> None:
        if tokens:
            self._counters.recomputed_tokens += tokens
            for sample in samples:
                self._routes[sample].recomputed_tokens += tokens
                cause = remote.recompute_cause or "its blocks were needed by other requests"
                self._event(sample, RouteEvent("recompute", remote.worker.id, cause))

    def _event(self, sample: int, event: RouteEvent) -> None:
        if len(self._routes[sample].events) < MAX_EVENTS:
            self._routes[sample].events.append(event)


def _ms(seconds: float) -> float:
    return round(seconds * 1e3, 1)
