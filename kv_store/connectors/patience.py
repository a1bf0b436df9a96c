"""A timeout for system calls that have none: those on a hung file system, and name look-ups."""

import threading
import time
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


class Patience:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._stuck: threading.Thread | None = None

    def collect(self, steps: Iterable[T]) -> list[T]:
        """Runs `steps` on a thread of its own. Raises TimeoutError if one step takes too long."""
        if self._stuck and self._stuck.is_alive():
            raise TimeoutError  # one stuck thread is enough to learn when the hang ends
        results: list[T] = []
        errors: list[Exception] = []
        deadline = time.monotonic() + self._timeout_s
        given_up = False

        def run() -> None:
            nonlocal deadline
            try:
                for result in steps:
                    if given_up:
                        return
                    results.append(result)
                    deadline = time.monotonic() + self._timeout_s
            except Exception as error:
                errors.append(error)

        thread = threading.Thread(target=run, name="store-io", daemon=True)
        thread.start()
        while thread.is_alive():
            if (left_s := deadline - time.monotonic()) <= 0:
                given_up, self._stuck = True, thread
                raise TimeoutError
            thread.join(left_s)
        if errors:
            raise errors[0]
        return results
