"""A timeout for system calls that have none, such as DNS look-ups and I/O on a hung file system."""

import threading
import time
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


class TimeoutRunner:
    """Run blocking work on another thread, and abandon that thread if the work stops making progress."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._abandoned: threading.Thread | None = None

    def run_with_timeout(self, steps: Iterable[T]) -> list[T]:
        """Return what the lazy iterable `steps` yields. Raise TimeoutError if one step takes too long."""
        if self._abandoned and self._abandoned.is_alive():
            raise TimeoutError  # One blocked thread is enough to learn when the hang ends.
        results: list[T] = []
        errors: list[Exception] = []
        deadline = time.monotonic() + self._timeout_s
        timed_out = False

        def run() -> None:
            nonlocal deadline
            try:
                for result in steps:
                    if timed_out:
                        return
                    results.append(result)
                    deadline = time.monotonic() + self._timeout_s
            except Exception as error:
                errors.append(error)

        thread = threading.Thread(target=run, name="store-io", daemon=True)
        thread.start()
        while thread.is_alive():
            if (left_s := deadline - time.monotonic()) <= 0:
                timed_out, self._abandoned = True, thread
                raise TimeoutError
            thread.join(left_s)
        if errors:
            raise errors[0]
        return results
