"""Keeps a request's routes and the cluster's counters, and writes the request's line in the log."""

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
    def __init__(self, generation: Generation, context: Context) -> None:
        self._job, self._routes = generation.job, generation.routes
        self._counters, self._tiers = context.counters, context.tiers
        self._meters = context.meters
        self._clock = asyncio.get_running_loop().time
        self._arrived_at = self._placed_at = self._clock()
        self._first_token_at: float | None = None
        self._emitted = [0] * self._job.n
        self._emitted_at = [0.0] * self._job.n
        self._hits_counted = False
        self._fetched: dict[int, int] = {}
        self._handoff: RemoteRequest | None = None
        self._written = False

    def placed(self, placement: Placement[Worker], handoff: RemoteRequest | None) -> None:
        if self._routes[0].prefill_worker is None:
            self._placed_at = self._clock()
            self._meters.queue.add(self._placed_at - self._arrived_at)
        self._handoff = handoff
        for route in self._routes:
            route.prefill_worker, route.decode_worker = placement.prefill.id, placement.decode.id
            route.disaggregated, route.reason = placement.prefill is not placement.decode, placement.reason
            route.queue_ms = _ms(self._placed_at - self._arrived_at)

    def emitted(self, sample: int) -> None:
        now = self._clock()
        if self._emitted[sample]:
            self._meters.token_gap.add(now - self._emitted_at[sample])
        self._emitted[sample] += 1
        self._emitted_at[sample] = now
        self._counters.generated_tokens += 1

    def moved(self, samples: Iterable[int], away_from: Worker, to: Worker | None = None) -> None:
        for sample in samples:
            self._event(sample, RouteEvent("migration", away_from.id, away_from.lost or "it is being drained"))
            self._routes[sample].decode_worker = to.id if to else None
        self._counters.migrations += 1

    def observe(self, remote: RemoteRequest, samples: Iterable[int], message: m.LaneMessage) -> None:
        """`samples` are those that the leg serves."""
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
        if self._written:
            return
        self._written = True
        if error and error.code == "cancelled":
            self._counters.cancelled += 1
        elif error and error.code in ("overloaded", "queue_timeout"):
            self._counters.refused += 1
        elif error:
            self._counters.failed += 1
        else:
            self._count_success(outcomes)
        line = {
            "id": self._job.id,
            "label": self._job.label,
            "error": error and error.code,
            "prompt_tokens": len(self._job.prompt_token_ids),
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
        self._hits_counted = True
        self._counters.prompt_tokens += len(self._job.prompt_token_ids)
        self._counters.cached_tokens += found_tokens
        for route in self._routes:
            route.cached_tokens = found_tokens
        for tier, tokens in self._fetched.items():
            credit = min(tokens, found_tokens)  # what lies beyond a chunk that failed was of no use
            self._tiers[tier].hit_tokens += credit
            found_tokens -= credit

    def _loaded(self, remote: RemoteRequest, samples: Iterable[int], message: m.Loaded) -> None:
        tokens = sum(message.tokens.values())
        size = sum(transfer.chunk.payload_bytes for transfer, failure in message.moved if not failure)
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
                cause = remote.trouble or "its blocks were needed by other requests"
                self._event(sample, RouteEvent("recompute", remote.worker.id, cause))

    def _event(self, sample: int, event: RouteEvent) -> None:
        if len(self._routes[sample].events) < MAX_EVENTS:
            self._routes[sample].events.append(event)


def _ms(seconds: float) -> float:
    return round(seconds * 1e3, 1)
