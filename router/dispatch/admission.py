"""Requests wait in this bounded queue, holding nothing, until workers and stores have room for them."""

import asyncio
import math
from bisect import insort
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from llm_engine.spec.errors import RequestError
from router.settings import DispatchSettings

T = TypeVar("T")
Order = tuple[float, float]


@dataclass(eq=False)
class _Waiter:
    order: Order
    current_order: Callable[[], Order]
    attempt: Callable[[], object]
    placed: asyncio.Future[Any]


class AdmissionQueue:
    """A queue that admits requests strictly in order, so a large one is never passed over for good."""

    def __init__(self, settings: DispatchSettings, on_change: Callable[[], None]) -> None:
        """`on_change` is called when the queue has grown or shrunk."""
        self._settings, self._on_change = settings, on_change
        self._waiters: list[_Waiter] = []
        self._interval_s = 0.0  # the mean time between admissions while requests wait
        self._moved_at = 0.0
        self._retry_due = False

    def __len__(self) -> int:
        return len(self._waiters)

    @property
    def full(self) -> bool:
        """Tell whether a new request would find no room in the queue, or would time out in it."""
        settings, waiting = self._settings, len(self._waiters)
        return waiting >= max(1, settings.max_queued) or waiting * self._interval_s > settings.queue_timeout_s

    def check_room(self) -> None:
        if self.full:
            raise self._overloaded()

    async def admit(
        self,
        current_order: Callable[[], Order],
        attempt: Callable[[], T | None],
        admitted_before: bool,
        queued_before: bool = False,
    ) -> T:
        """Wait until `attempt`, which is tried only at the head of the queue, has taken what it needs.

        A request that was `admitted_before` has lost its worker: it goes first, even into a full queue. One that
        was `queued_before`, under an earlier submission, gets its place back.
        """
        if admitted_before:
            current_order = lambda: (-math.inf, 0.0)  # noqa: E731
        tried = None
        while (order := current_order()) != tried and (not self._waiters or order < self._waiters[0].order):
            if placed := attempt():
                return placed
            tried = order
        if len(self._waiters) >= self._settings.max_queued and not (admitted_before or queued_before):
            raise self._overloaded()
        loop = asyncio.get_running_loop()
        if not self._waiters:
            self._moved_at = loop.time()
        waiter = _Waiter(order, current_order, attempt, loop.create_future())
        insort(self._waiters, waiter, key=lambda waiter: waiter.order)
        self._on_change()
        limit_s = self._settings.queue_timeout_s
        try:
            async with asyncio.timeout(limit_s):
                return await waiter.placed
        except TimeoutError:
            message = f"no worker had room within {limit_s:g} s; retry later, or add workers"
            raise RequestError("queue_timeout", message) from None
        finally:
            if waiter.placed.cancelled():
                self._waiters.remove(waiter)
                self.retry()
            self._on_change()

    def retry(self) -> None:
        """Try the head of the queue again soon. Call this whenever room may have appeared."""
        if self._waiters and not self._retry_due:
            self._retry_due = True
            asyncio.get_running_loop().call_soon(self._admit)

    def _admit(self) -> None:
        self._retry_due = False
        # A waiter that has given up must take nothing. It is about to leave, and then has the queue tried again.
        while self._waiters and not self._waiters[0].placed.cancelled():
            try:
                placed = self._waiters[0].attempt()
            except Exception as error:  # it fails that request, which would otherwise block the queue
                self._waiters.pop(0).placed.set_exception(error)
                continue
            if not placed:
                if (order := self._waiters[0].current_order()) == self._waiters[0].order:
                    return
                self._waiters[0].order = order
                self._waiters.sort(key=lambda waiter: waiter.order)
                continue
            self._waiters.pop(0).placed.set_result(placed)
            now = asyncio.get_running_loop().time()
            self._interval_s += 0.02 * (now - self._moved_at - self._interval_s)
            self._moved_at = now

    def _overloaded(self) -> RequestError:
        return RequestError("overloaded", f"the cluster is full and {len(self._waiters)} requests wait; retry later")
