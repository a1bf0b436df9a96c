"""Keep a request's routes, and count what it costs the workers and the stores."""

import asyncio
from collections.abc import Callable, Iterable

from router.dispatch.placement.policy import Placement
from router.dispatch.worker import AttachedWorker, RemoteRequest
from router.messages import Submit
from router.route import Route, RouteEvent
from router.stats.totals import Totals
from worker_link import messages as m


class RouteRecorder:
    """The record of all that happens to one request in the routing process. It decides nothing."""

    def __init__(self, submit: Submit, arrived_at: float, totals: Totals, on_change: Callable[[], None]) -> None:
        self.on_change = on_change
        self._routes = submit.earlier.routes if submit.earlier else [Route() for _ in range(submit.request.n)]
        self._prompt_len = len(submit.request.prompt_token_ids)
        self._counters, self._meters = totals.counters, totals.meters
        self._clock = asyncio.get_running_loop().time
        self._arrived_at, self._placed_at = arrived_at, self._clock()
        self._first_token_at: float | None = None
        self._prefilling = self._hits_counted = False
        self._fetched: dict[int, int] = {}
        self._handoff: RemoteRequest | None = None
        self._losses: list[tuple[RouteEvent, AttachedWorker]] = []
        self._left_workers: dict[int, str] = {}  # where each sample was before it had to wait for room

    @property
    def admitted(self) -> bool:
        """Whether the request has ever been given a worker."""
        return any(route.prefill_worker for route in self._routes)

    def awaits_room(self, sample: int) -> bool:
        """Tell whether a sample was admitted and now has no worker, as a successor of this process can tell too."""
        return self.admitted and not self._routes[sample].decode_worker

    def current_routes(self) -> list[Route]:
        for event, worker in self._losses:
            event.cause = worker.lost or event.cause  # The supervisor may have found the true cause since.
        return self._routes

    def submitted(self, submit: Submit, lost: AttachedWorker | None) -> None:
        """Record a submission. If it repeats an earlier one, its unfinished samples have had to leave their workers."""
        unfinished = [index for index in range(len(self._routes)) if index not in submit.finished]
        self._prefilling = not all(submit.output_token_ids[index] for index in unfinished)
        if not submit.earlier:
            return
        for index in unfinished:
            route = self._routes[index]
            if lost and route.decode_worker:
                self._leave(index, lost)
            elif route.decode_worker:
                route.add(RouteEvent("migration", route.decode_worker, submit.earlier.cause or "a worker was lost"))
        if lost and self._prefilling:  # A sample with tokens is counted as it resumes.
            self._counters.migrations += 1
        self.on_change()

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
        self.on_change()

    def resumed(self, sample: int, worker: AttachedWorker, was_preempted: bool) -> None:
        """Record where a sample goes on that was preempted, or was submitted with tokens."""
        route = self._routes[sample]
        if route.prefill_worker is None:
            route.queue_ms = _ms(self._clock() - self._arrived_at)
        route.prefill_worker, route.decode_worker = route.prefill_worker or worker.id, worker.id
        route.reason = route.reason or "its client resumed it"
        if not was_preempted:
            self._counters.migrations += 1
        self.on_change()

    def preempted(self, sample: int, worker: AttachedWorker, cause: str) -> None:
        """Record that a sample gives up its room on a worker, and waits."""
        self._counters.preemptions += 1
        self._event(sample, RouteEvent("preemption", worker.id, cause))
        self._routes[sample].decode_worker, self._left_workers[sample] = None, worker.id

    def finished(self, sample: int) -> None:
        """Give a sample its last worker back, if it ended just as it was preempted."""
        route = self._routes[sample]
        route.decode_worker = route.decode_worker or self._left_workers.get(sample, route.prefill_worker)

    def migrated(self, sample: int, source: AttachedWorker, target: AttachedWorker) -> None:
        """Record that a sample moves away from a worker that is drained, or that changes its pool."""
        self._leave(sample, source)
        self._routes[sample].decode_worker = target.id
        self._counters.migrations += 1

    def encoded(self, worker: AttachedWorker) -> None:
        """Record that a worker has encoded one of the request's images."""
        for route in self._routes:
            route.image_workers.append(worker.id)
        self.on_change()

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
                self.on_change()

    def _leave(self, sample: int, worker: AttachedWorker) -> None:
        event = RouteEvent("migration", worker.id, worker.lost or "it is being drained")
        self._event(sample, event)
        self._routes[sample].decode_worker = None
        if worker.lost:
            self._losses.append((event, worker))

    def _count_hits(self, found_tokens: int) -> None:
        """Count a prefix cache hit, and credit it to the tiers that it was loaded from."""
        self._hits_counted = True
        self._counters.prompt_tokens += self._prompt_len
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
        self.on_change()

    def _recomputed(self, remote: RemoteRequest, samples: Iterable[int], tokens: int) -> None:
        if tokens:
            self._counters.recomputed_tokens += tokens
            for sample in samples:
                self._routes[sample].recomputed_tokens += tokens
                cause = remote.recompute_cause or "its blocks were needed by other requests"
                self._event(sample, RouteEvent("recompute", remote.worker.id, cause))

    def _event(self, sample: int, event: RouteEvent) -> None:
        self._routes[sample].add(event)
        self.on_change()


def _ms(seconds: float) -> float:
    return round(seconds * 1e3, 1)
