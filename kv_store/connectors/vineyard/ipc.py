"""A client for vineyardd's IPC protocol: length-prefixed JSON, and shared memory passed as file descriptors.

The official Python client has no timeouts, and holds the GIL while it waits: with the server stopped for 30 s, no other
thread ran once. That would freeze a worker's decode loop. The tests check that it can list and read what this writes.
"""

import mmap
import os
import select
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakValueDictionary

import msgspec
import numpy as np

JSONObject = dict[str, Any]

NOT_FOUND = 12
OUT_OF_MEMORY = 41
_PROTOCOL_VERSION = "0.24.2"
_LENGTH = struct.Struct("=Q")

_LISTING_TIMEOUT_FACTOR = 10
_PREFAULT_DELAY_S = 0.02  # By then a hand-off has been read.


class _SharedMemory(mmap.mmap):
    prefaulted_bytes = 0  # This process has prefaulted the pages up to this offset.

    def prefault(self, start: int, end: int) -> None:
        start = max(start, self.prefaulted_bytes)
        if start < end:
            self.prefaulted_bytes = end
            # Reading faults a page in. NumPy frees the GIL only for over 500 elements, so each page gives eight.
            pages = np.frombuffer(self, np.uint8)[start : end : mmap.PAGESIZE // 8]
            timer = threading.Timer(_PREFAULT_DELAY_S, pages.sum)
            timer.daemon = True
            timer.start()


# The keys are device and inode. Connections share a mapping and its page faults, and the last one unmaps it.
_mappings: WeakValueDictionary[tuple[int, int], _SharedMemory] = WeakValueDictionary()


def request(name: str, **fields: object) -> JSONObject:
    return {"type": f"{name}_request", **fields}


class VineyardConnection:
    """A connection for one thread at a time. It raises OSError, or ValueError if the server reports an error."""

    def __init__(self, path: str, timeout_s: float, username: str = "", password: str = "") -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(timeout_s)
        self._timeout_s = timeout_s
        self._received = bytearray()
        self._descriptors: deque[int] = deque()
        self._memory: dict[int, _SharedMemory] = {}  # by the server's descriptor number
        try:
            self.sock.connect(path)
            self.instance_id = self._register(username, password)
        except BaseException:
            self.close()
            raise

    def call(self, requests: Sequence[JSONObject], tolerate: int | None = None) -> list[JSONObject]:
        """Send all the requests at once, and return their replies. An error code other than `tolerate` raises."""
        replies = self._exchange(requests)
        for reply in replies:
            if reply.get("code") and reply["code"] != tolerate:
                raise ValueError(f"vineyardd answered {reply.get('message')!r}")
        return replies

    def call_slow(self, slow_request: JSONObject) -> JSONObject:
        """Send a request that walks the whole store. A server that has just answered gets a longer timeout for it."""
        self.call([request("instance_status")])
        self.sock.settimeout(self._timeout_s * _LISTING_TIMEOUT_FACTOR)
        (reply,) = self.call([slow_request])
        self.sock.settimeout(self._timeout_s)
        return reply

    def view(self, blob: JSONObject) -> memoryview:
        start = blob["data_offset"]
        return memoryview(self._memory[blob["store_fd"]])[start : start + blob["data_size"]]

    def memory(self) -> np.ndarray:
        """Return all of the server's shared memory, which it hands out only with a blob."""
        (reply,) = self.call([request("create_buffer", size=1)])
        self.call([request("drop_buffer", id=reply["created"]["object_id"])])
        return np.frombuffer(self._memory[reply["created"]["store_fd"]], np.uint8)

    def prefault_after(self, blob: JSONObject, size_bytes: int) -> None:
        """Prefault the memory after `blob` in the background. While the store fills, the next blobs land there.

        A page fault costs many times the copy into the page, and the last put of a hand-off is waited for.
        """
        end = blob["data_offset"] + blob["data_size"]
        self._memory[blob["store_fd"]].prefault(end, end + size_bytes)

    def closed_by_server(self) -> bool:
        """Return True if an idle connection has something to read, which can only be the server's close."""
        poller = select.poll()
        poller.register(self.sock, select.POLLIN)
        return bool(poller.poll(0))

    def close(self) -> None:
        self.sock.close()
        self._memory.clear()
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _register(self, username: str, password: str) -> int:
        """Log in, check the server's version, and return its instance id."""
        login = {"username": username, "password": password}
        hello = request("register", version=_PROTOCOL_VERSION, store_type="Normal", session_id=0, **login)
        (reply,) = self._exchange([hello])
        if reply.get("code") and not username:
            raise ValueError(
                f"vineyardd answered {reply.get('message')!r}; "
                "if it needs a login, write vineyard://USER@/path.sock and set $CLUSTERCTL_STORE_PASSWORD"
            )
        if reply.get("code"):  # The server's own message is left out, because it could quote the password.
            raise ValueError(f"vineyardd refused the password of the user {username!r}")
        series = _PROTOCOL_VERSION.rpartition(".")[0]
        version = str(reply.get("version"))
        if not version.startswith(f"{series}."):
            raise ValueError(f"vineyardd has version {version!r}, but clusterctl needs {series}")
        return reply["instance_id"]

    def _exchange(self, requests: Sequence[JSONObject]) -> list[JSONObject]:
        if requests:
            bodies = map(msgspec.json.encode, requests)
            self.sock.sendall(b"".join(_LENGTH.pack(len(body)) + body for body in bodies))
        return [self._read_reply() for _ in requests]

    def _read_reply(self) -> JSONObject:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        reply: JSONObject = msgspec.json.decode(self._read(length), type=dict)
        # Memory that this connection has not seen follows the reply: one byte that carries each descriptor.
        for number in reply.get("fds", [reply.get("fd", -1)]):
            if number != -1:
                self._read(1)
                self._memory[number] = self._map_next()
        return reply

    def _read(self, count: int) -> bytearray:
        while len(self._received) < count:
            data, descriptors, _, _ = socket.recv_fds(self.sock, 1 << 16, 1)
            self._descriptors.extend(descriptors)
            if not data:
                raise ConnectionError("the server closed the connection")
            self._received += data
        data_read = self._received[:count]
        del self._received[:count]
        return data_read

    def _map_next(self) -> _SharedMemory:
        if not self._descriptors:
            raise ConnectionError("the server's shared memory did not arrive; is this process out of descriptors?")
        descriptor = self._descriptors.popleft()
        try:
            status = os.fstat(descriptor)
            return _mappings.setdefault((status.st_dev, status.st_ino), _SharedMemory(descriptor, status.st_size))
        finally:
            os.close(descriptor)


class VineyardPool:
    """A pool that lends each thread a connection of its own, so that a slow call delays no other."""

    def __init__(self, connect: Callable[[], VineyardConnection]) -> None:
        self._connect = connect
        self._idle: deque[VineyardConnection] = deque()

    @contextmanager
    def borrow(self) -> Iterator[VineyardConnection]:
        connection = self._take()
        try:
            yield connection
        except BaseException:
            connection.close()  # A reply may still be on its way.
            self.close()  # The other connections lead to the same server.
            raise
        self._idle.append(connection)

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _take(self) -> VineyardConnection:
        with suppress(IndexError):
            connection = self._idle.pop()
            if not connection.closed_by_server():
                return connection
            connection.close()
            self.close()  # The server may have restarted.
        return self._connect()
