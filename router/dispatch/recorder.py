"""The recorder keeps a request's routes, and counts what it costs the workers and the stores."""

import asyncio
from collections.abc import Callable, Iterable

from router import messages as f
from router.dispatch.context import DispatchContext
from router.dispatch.policy import Placement
from router.dispatch.worker import AttachedWorker, RemoteRequest
from router.route import Route, RouteEvent
from worker_link import messages as m


class RequestRecorder:
    """This class is told all that happens to one request in the routing process. It only records."""

    def __init__(self, submit: f.Submit, context: DispatchContext, send: Callable[[f.ToFrontend], None]) -> None:
        self._request, self._ticket, self._send = submit.request, submit.ticket, send
        self._routes = submit.routes or [Route() for _ in range(submit.request.n)]
        self._totals, self._counters, self._meters = context.totals, context.totals.counters, context.totals.meters
        self._loop = asyncio.get_running_loop()
        self._clock = self._loop.time
        self._placed_at = self._clock()
        self._arrived_at = self._placed_at - submit.age_s
        self._first_token_at: float | None = None
        self._prefilling = not (submit.so_far and all(submit.so_far.token_ids))
        self._hits_counted = self._unsent = False
        self._fetched: dict[int, int] = {}
        self._handoff: RemoteRequest | None = None
        self._losses: list[tuple[RouteEvent, AttachedWorker]] = []

    def send_routes(self) -> None:
        """Send the routes to the frontend now, if they have changed. Call it before a message that may end a sample."""
        for event, worker in self._losses:
            if worker.lost and event.cause != worker.lost:  # The supervisor has found the true cause since.
                event.cause, self._unsent = worker.lost, True
        if self._unsent:
            self._unsent = False
            self._send(f.Routed(self._ticket, self._routes))
            self._totals.save_soon()

    def placed(self, placement: Placement[AttachedWorker], handoff: RemoteRequest | None) -> None:
        """Record the choice of workers. `handoff` is the request on the decode worker, if KV is handed off to it."""
        if self._routes[0].prefill_worker is None:
            self._placed_at = self._clock()
            self._meters.queue.add(self._placed_at - self._arrived_at)
        self._handoff = handoff
        for route in self._routes:
            route.prefill_worker, route.decode_worker = placement.prefill.id, placement.decode.id
            route.disaggregated, route.reason = placement.prefill is not placement.decode, placement.reason
            route.queue_ms = _ms(self._placed_at - self._arrived_at)
        self._changed()

    def resumed(self, sample: int, worker: AttachedWorker) -> None:
        """Record where a sample goes on that was submitted with tokens."""
        route = self._routes[sample]
        if route.prefill_worker is None:
            route.queue_ms = _ms(self._clock() - self._arrived_at)
        route.prefill_worker, route.decode_worker = route.prefill_worker or worker.id, worker.id
        route.reason = route.reason or "its client resumed it"
        self._counters.migrations += 1
        self._changed()

    def migrated(self, samples: Iterable[int], away_from: AttachedWorker, to: AttachedWorker | None = None) -> None:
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
        prefilling = self._prefilling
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
                self._first_token_at, self._prefilling = self._clock(), False
                self._meters.prefill.add(self._first_token_at - self._placed_at)
                for route in self._routes:
                    route.prefill_ms = _ms(self._first_token_at - self._placed_at)
                self._changed()

    def _changed(self) -> None:
        if not self._unsent:
            self._unsent = True
            self._loop.call_soon(self.send_routes)

    def _count_hits(self, found_tokens: int) -> None:
        """Count a prefix cache hit, and credit it to the tiers that it was loaded from."""
        self._hits_counted = True
        self._counters.prompt_tokens += len(self._request.prompt_token_ids)
        self._counters.cached_tokens += found_tokens
        for route in self._routes:
            route.cached_tokens = found_tokens
        for tier, tokens in self._fetched.items():
            credit = min(tokens, found_tokens)  # what lies beyond a chunk that failed was of no use
            self._meters.hit_tokens[tier] += credit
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
        self._changed()

    def _recomputed(self, remote: RemoteRequest, samples: Iterable[int], tokens: int) -> None:
        if tokens:
            self._counters.recomputed_tokens += tokens
            for sample in samples:
                self._routes[sample].recomputed_tokens += tokens
                cause = remote.recompute_cause or "its blocks were needed by other requests"
                self._event(sample, RouteEvent("recompute", remote.worker.id, cause))

    def _event(self, sample: int, event: RouteEvent) -> None:
        self._routes[sample].add(event)
        self._changed()


def _ms(seconds: float) -> float:
    return round(seconds * 1e3, 1)
