"""These threads run KV copies, so that one request's slow store call does not delay the copies of another."""

import asyncio
from collections import Counter
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

MAX_THREADS = 4
"""The copies compete with the model for cores, so further sequences share these threads."""


class TransferThreads:
    """Each owner's calls run in order on one thread, which no other owner gets while another thread is idle."""

    def __init__(self) -> None:
        # An executor starts its thread on first use.
        self._pending: dict[ThreadPoolExecutor, Counter[Hashable]] = {
            ThreadPoolExecutor(1, "kv"): Counter() for _ in range(MAX_THREADS)
        }

    def run(self, owner: Hashable, call: Callable[[], T]) -> asyncio.Future[T]:
        thread, pending = min(self._pending.items(), key=lambda item: (owner not in item[1], item[1].total()))
        pending[owner] += 1

        def finish(_: object) -> None:
            pending[owner] -= 1
            if not pending[owner]:
                del pending[owner]

        future = asyncio.get_running_loop().run_in_executor(thread, call)
        future.add_done_callback(finish)
        return future

    def close(self) -> None:
        for thread in self._pending:
            thread.shutdown(cancel_futures=True)
