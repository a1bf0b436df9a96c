"""Requests wait in this bounded queue, holding nothing, until workers and stores have room for them."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeVar

from llm_engine.spec.errors import RequestError
from llm_engine.spec.request import EngineRequest
from router.dispatch.tenants.fair_queue import Entry, FairQueue
from router.dispatch.tenants.shares import Claim
from router.messages import Refusal
from router.settings import DispatchSettings

T = TypeVar("T")
REPORT_RETRY_S = 0.005
"""Many workers report thousands of times a second, and each try of the queue costs a routing decision."""


class Standing(Enum):
    """What has become of a request before it joins the queue."""

    NEW = auto()
    QUEUED = auto()  # It was queued under an earlier submission, so a full queue takes it back.
    ADMITTED = auto()  # It lost its worker before its first token. It is never shed.
    PREEMPTED = auto()  # It is never shed, and only its deadline ends its wait.
    DISPLACED = auto()  # It is a stream that has lost its worker, and needs no room. It goes before all others.


@dataclass(eq=False)
class _Waiter(Entry):
    attempt: Callable[[], object]
    take_back: Callable[[], object]
    placed: asyncio.Future[Any]
    has_waited: bool = False


class AdmissionQueue:
    """A queue that admits requests in the order of a `FairQueue`, and ends the wait of those that it sheds."""

    def __init__(self, settings: DispatchSettings, on_change: Callable[[], None]) -> None:
        """`on_change` is called when `refusals` has changed."""
        self.refusals: dict[str, Refusal] = {}  # by the tenant's name; empty unless the queue is full
        self.settings, self._on_change = settings, on_change
        self._queue: FairQueue[_Waiter] = FairQueue()
        self._displaced: dict[_Waiter, None] = {}
        self._interval_s = 0.0  # the mean time between admissions while new requests wait
        self._moved_at = 0.0
        self._retry_due = False
        self._retry_at = 0.0  # of the latest try that a worker's report has asked for

    def __len__(self) -> int:
        return len(self._queue) + len(self._displaced)

    def check_room(self, request: EngineRequest) -> None:
        """Raise RequestError for a new request that a full queue would shed at once."""
        refusal = self.refusals.get(request.tenant)
        if refusal and refusal.applies_to(request.fairness_id, request.priority):
            raise self._overloaded()

    async def admit(
        self,
        claim: Claim,
        standing: Standing,
        attempt: Callable[[], T | None],
        take_back: Callable[[], T | None] = lambda: None,
    ) -> T:
        """Wait until the request has what it needs. Both functions are tried only at the head of its tenant's queue.

        `attempt` takes free room, in the tenant's turn. `take_back` preempts, and need not wait for that turn.
        """
        loop = asyncio.get_running_loop()
        waiter = _Waiter(claim, standing in (Standing.NEW, Standing.QUEUED), attempt, take_back, loop.create_future())
        if not self._queue.num_new:
            self._moved_at = loop.time()
        if standing is Standing.DISPLACED:
            self._displaced[waiter] = None
        else:
            self._queue.push(waiter, loop.time())
        if standing is Standing.DISPLACED or self._queue.head(claim.tenant) is waiter:
            claim.tenant.next_search_s = 0.0
            self._admit()
        if not waiter.placed.done() and standing is Standing.NEW and self._is_full_at(self._queue.num_new - 1):
            self._settle(self._queue.to_shed(waiter), self._overloaded())
        self._update_refusals()
        limit_s = self.settings.queue_timeout_s
        try:
            if waiter.placed.done():
                return waiter.placed.result()
            waiter.has_waited = True
            async with asyncio.timeout(None if standing is Standing.PREEMPTED else limit_s):
                return await waiter.placed
        except TimeoutError:
            message = f"no worker had room within {limit_s:g} s; retry later, or see `clusterctl status` for the cause"
            raise RequestError("queue_timeout", message) from None
        finally:
            if waiter.placed.cancelled():
                self._settle(waiter, None)
                self._update_refusals()
                self.retry()
            del waiter  # Its error's traceback holds this frame.

    def retry(self) -> None:
        """Try the heads of the queue again soon. Call this whenever room may have appeared."""
        if not self._retry_due and len(self):
            self._retry_due = True
            asyncio.get_running_loop().call_soon(self._admit)

    def reconsider(self) -> None:
        """Follow a change of the settings."""
        self._update_refusals()
        self.retry()

    def retry_after_report(self) -> None:
        """Try the heads of the queue again, but at most once in REPORT_RETRY_S."""
        loop = asyncio.get_running_loop()
        if len(self) and self._retry_at <= loop.time():
            self._retry_at = max(loop.time(), self._retry_at + REPORT_RETRY_S)
            loop.call_at(self._retry_at, self.retry)

    def _admit(self) -> None:
        self._retry_due = False
        moved = False
        while self._try_next():
            moved = True
        if moved:
            self._update_refusals()

    def _try_next(self) -> bool:
        """Try the waiters that may go next, until one has left or moved. Return whether one has."""
        if self._displaced:
            waiter = next(iter(self._displaced))
            return self._try(waiter, waiter.attempt)
        now_s = asyncio.get_running_loop().time()
        blocked: list[_Waiter] = []
        for head in self._queue.heads():
            if all(other.lets_pass(head, now_s) for other in blocked):
                waiters = dict.fromkeys([self._queue.overdue(head.claim.tenant, now_s) or head, head])
                if any(self._try(waiter, waiter.attempt) or self._queue.reorder(waiter) for waiter in waiters):
                    for other in blocked:
                        other.passed_at_s = other.passed_at_s or now_s
                    return True
            if self._try(head, head.take_back):
                return True
            blocked.append(head)
        return False

    def _try(self, waiter: _Waiter, place: Callable[[], object]) -> bool:
        """Return whether the waiter has left the queue, as it does if `place` succeeds or raises."""
        try:
            outcome = waiter.placed.cancelled() or place()  # A waiter that has given up must take nothing.
        except Exception as error:  # it fails that request, which would otherwise block the queue
            outcome = error
        if not outcome:
            return False
        if waiter.has_waited and waiter.is_new and not waiter.placed.cancelled():
            now = asyncio.get_running_loop().time()
            self._interval_s += 0.02 * (now - self._moved_at - self._interval_s)
            self._moved_at = now
        self._settle(waiter, outcome)
        return True

    def _settle(self, waiter: _Waiter, outcome: object) -> None:
        """Take a waiter out of the queue, if it is still there, and give it its result or its error."""
        if waiter in self._displaced:
            del self._displaced[waiter]
        elif waiter in self._queue:
            self._queue.remove(waiter)
        if waiter.placed.done():
            return
        if isinstance(outcome, Exception):
            waiter.placed.set_exception(outcome)
        else:
            waiter.placed.set_result(outcome)

    def _is_full_at(self, num_new: int) -> bool:
        """Tell whether a request behind so many would find no room in the queue, or would time out in it."""
        settings = self.settings
        return num_new >= settings.max_queued or num_new * self._interval_s > settings.queue_timeout_s

    def _update_refusals(self) -> None:
        refusals = self._queue.refusals() if self._is_full_at(self._queue.num_new) else {}
        if refusals != self.refusals:
            self.refusals = refusals
            self._on_change()

    def _overloaded(self) -> RequestError:
        return RequestError("overloaded", f"the cluster is full and {len(self)} requests wait; retry later")
