"""Spread a tower's work over threads, so that their number changes no bit.

Torch and its libraries divide a sum by the number of their threads. So here each operation runs on one thread, and the
work is cut into pieces by its shape alone.
"""

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")

_MAX_THREADS = 256
_local = threading.local()


class TowerThreads:
    """Threads that run torch single-threaded. Only they are set so, and the rest of the process is left as it is."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_MAX_THREADS, "vision", initializer=self._set_up_thread)
        self._one_job = threading.Lock()
        self._counting = threading.Lock()
        self._working = 0
        self._stopped = False
        self._limit: Callable[[], int] = lambda: 1

    def run(self, job: Callable[[], R], threads: Callable[[], int]) -> R:
        """Run a job that may call `spread`. `threads` is asked before each piece, and may raise to end the job."""
        with self._one_job:
            self._limit = threads
            self._count(+1)
            result = self._pool.submit(self._work, job)
            try:
                return result.result()
            finally:
                if not result.done():  # The caller was interrupted.
                    self._stopped = True
                    wait([result])
                    self._stopped = False

    def close(self) -> None:
        """End the threads. A job that is running raises `CancelledError` at its next piece."""
        self._stopped = True
        self._pool.shutdown(wait=False)

    def spread(self, compute: Callable[[T], R], pieces: Sequence[T], max_threads: int) -> list[R]:
        results: dict[int, R] = {}
        waiting = deque(enumerate(pieces))
        helpers: list[Future[None]] = []

        def take_piece() -> None:
            try:
                index, piece = waiting.popleft()
            except IndexError:  # Another thread took the last.
                return
            try:
                if self._stopped:
                    raise CancelledError
                results[index] = compute(piece)
            except BaseException:
                waiting.clear()
                raise

        def help_out() -> None:
            while waiting and not self._is_over_limit():
                take_piece()

        try:
            while waiting:
                wanted = min(len(waiting), max_threads) - 1 - sum(not each.done() for each in helpers)
                helpers += [self._pool.submit(self._work, help_out) for _ in range(self._reserve(wanted))]
                take_piece()
        finally:
            if helpers:
                self._count(-1)  # While this thread waits, the last pieces may spread their own work further.
                wait(helpers)
                self._count(+1)
        for helper in helpers:
            helper.result()
        return [results[index] for index in range(len(pieces))]

    def _work(self, job: Callable[[], R]) -> R:
        try:
            with torch.inference_mode():
                return job()
        finally:
            self._count(-1)

    def _reserve(self, wanted: int) -> int:
        """Count up to `wanted` more threads as working, and return how many the limit allowed."""
        with self._counting:
            granted = max(0, min(wanted, self._limit() - self._working))
            self._working += granted
            return granted

    def _is_over_limit(self) -> bool:
        return self._working > self._limit()

    def _count(self, change: int) -> None:
        with self._counting:
            self._working += change

    def _set_up_thread(self) -> None:
        _local.threads = self
        torch.get_num_threads()  # A thread's first call takes over the process's setting, which must not come later.
        # `torch.set_num_threads` would also set the number for every thread that starts afterwards.
        libraries = ctypes.CDLL(torch._C.__file__)
        for setter in ("omp_set_num_threads", "MKL_Set_Num_Threads_Local"):
            with suppress(AttributeError):  # Not every build has both.
                getattr(libraries, setter)(1)


def spread(compute: Callable[[T], R], pieces: Sequence[T], max_threads: int = _MAX_THREADS) -> list[R]:
    """Within a job of `TowerThreads`, compute the pieces on this thread and on those that are free. It may nest."""
    if len(pieces) == 1:
        return [compute(pieces[0])]
    threads: TowerThreads = _local.threads
    return threads.spread(compute, pieces, max_threads)
