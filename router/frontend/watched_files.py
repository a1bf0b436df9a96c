"""Key files and certificates are read again when they change, so that neither needs a restart."""

import logging
import os
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from llm_engine.spec.errors import StartError

logger = logging.getLogger("clusterctl.router")
T = TypeVar("T")


class WatchedFiles(Generic[T]):
    """What was last read from some files. If `read` refuses a change, the earlier value stays."""

    def __init__(self, paths: Sequence[str], read: Callable[[], T], initial: T) -> None:
        self._paths, self._read, self._value = paths, read, initial
        self._seen: list[tuple[int, int, int] | None] = []

    def current(self) -> T:
        if (now := [_version(path) for path in self._paths]) != self._seen:
            self._seen = now
            try:
                self._value = self._read()
            except StartError as error:
                logger.warning("%s; what was read before stays in force", error)
        return self._value


def _version(path: str) -> tuple[int, int, int] | None:
    """Return what differs once a file has been written or replaced, or None if there is no file."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_ctime_ns
