"""Blocking work runs on threads, where no tenant's flood holds up or keeps out the calls of another."""

import asyncio
import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from llm_engine.spec.errors import RequestError

T = TypeVar("T")


class FairExecutor:
    """A thread pool with a bounded queue for each tenant, which it serves round-robin."""

    def __init__(self, work: str, threads: int, max_waiting: int) -> None:
        self._work, self.max_waiting = work, max_waiting
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix=work)
        self._open_calls: Counter[str] = Counter()  # by tenant
        self._queues: dict[str, deque[tuple[Future[Any], Callable[[], Any]]]] = {}  # in the order of their turns
        self._lock = threading.Lock()

    async def run(self, tenant: str, call: Callable[[], T]) -> T:
        if self._open_calls[tenant] >= self.max_waiting:
            message = f"more than --max-queued requests are waiting for {self._work}; retry later"
            raise RequestError("overloaded", message)
        self._open_calls[tenant] += 1
        try:
            return await asyncio.wrap_future(self._submit(tenant, call))
        finally:
            self._open_calls[tenant] -= 1

    def close(self) -> None:
        with self._lock:
            for queue in self._queues.values():
                for future, _ in queue:
                    future.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _submit(self, tenant: str, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._queues.setdefault(tenant, deque()).append((future, call))
        self._threads.submit(self._run_next)
        return future

    def _run_next(self) -> None:
        """Run one call. The thread chooses it, so that a busy event loop leaves no thread idle."""
        with self._lock:
            tenant = next(iter(self._queues))
            queue = self._queues.pop(tenant)
            future, call = queue.popleft()
            if queue:
                self._queues[tenant] = queue
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
                del future  # The error's traceback holds this frame.
