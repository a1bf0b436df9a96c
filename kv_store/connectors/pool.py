"""Connections to one server, lent to one thread at a time."""

import select
import socket
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Generic, Protocol, TypeVar

from kv_store.connector import StoreError
from kv_store.spec import StoreSpec


class Connection(Protocol):
    sock: socket.socket

    def close(self) -> None: ...


C = TypeVar("C", bound=Connection)


def unavailable(spec: StoreSpec, error: Exception) -> StoreError:
    if isinstance(error, TimeoutError):
        return StoreError(f"{spec.url} did not answer within {spec.timeout_s:g} s")
    return StoreError(f"{spec.url}: {getattr(error, 'strerror', None) or error}")


def connect_unix(path: str, timeout_s: float) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    sock.settimeout(timeout_s)
    try:
        sock.connect(path)
    except OSError:
        sock.close()
        raise
    return sock


class Pool(Generic[C]):
    """Connections raise OSError, or ValueError on a reply that makes no sense. Both become StoreError."""

    def __init__(self, spec: StoreSpec, connect: Callable[[], C]) -> None:
        self._spec, self._connect = spec, connect
        self._idle: deque[C] = deque()

    @contextmanager
    def borrow(self) -> Iterator[C]:
        try:
            connection = self._take()
            try:
                yield connection
            except BaseException:
                connection.close()  # a reply may still be on its way
                raise
        except (OSError, ValueError) as error:
            self.close()  # the others lead to the same server
            raise unavailable(self._spec, error) from error
        self._idle.append(connection)

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _take(self) -> C:
        try:
            connection = self._idle.pop()
        except IndexError:
            return self._connect()
        # An idle connection has nothing to read, unless the server has hung up: it may have restarted.
        poller = select.poll()
        poller.register(connection.sock, select.POLLIN)
        if poller.poll(0):
            connection.close()
            self.close()
            return self._connect()
        return connection
