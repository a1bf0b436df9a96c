"""vineyardd's IPC protocol: JSON with a length before it, and shared memory passed as file descriptors.

Vineyard's own client has no timeouts, and importing it loads pandas and pyarrow.
"""

import mmap
import os
import socket
import struct
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import msgspec
import numpy as np

from kv_store.connectors.pool import connect_unix

Message = dict[str, Any]

NOT_FOUND = 12
OUT_OF_MEMORY = 41
_PROTOCOL_VERSION = "0.24.2"
_LENGTH = struct.Struct("=Q")

_SLOW_FACTOR = 10
_WARM_DELAY_S = 0.02  # by then a hand-off has been read


class _SharedMemory(mmap.mmap):
    warm_bytes = 0  # how far this process has seen to it that the pages exist

    def warm(self, start: int, end: int) -> None:
        start = max(start, self.warm_bytes)
        if start < end:
            self.warm_bytes = end
            pages = np.frombuffer(self, np.uint8)[start : end : mmap.PAGESIZE]
            timer = threading.Timer(_WARM_DELAY_S, pages.sum)  # a read makes the page, without the GIL
            timer.daemon = True
            timer.start()


# By device and inode. Connections share a mapping, and so its page faults; it goes with the last of them.
_mappings: WeakValueDictionary[tuple[int, int], _SharedMemory] = WeakValueDictionary()


def request(name: str, **fields: object) -> Message:
    return {"type": f"{name}_request", **fields}


class VineyardConnection:
    def __init__(self, path: str, timeout_s: float) -> None:
        self.sock = connect_unix(path, timeout_s)
        self._timeout_s = timeout_s
        self._received = bytearray()
        self._descriptors: deque[int] = deque()
        self._memory: dict[int, _SharedMemory] = {}  # by the server's number for the descriptor
        try:
            self.call([request("register", version=_PROTOCOL_VERSION, store_type="Normal", session_id=0)])
        except BaseException:
            self.close()
            raise

    def call(self, requests: Sequence[Message], tolerate: int | None = None) -> list[Message]:
        """Sends all the requests at once. An error code other than `tolerate` raises."""
        if requests:
            bodies = map(msgspec.json.encode, requests)
            self.sock.sendall(b"".join(_LENGTH.pack(len(body)) + body for body in bodies))
        replies = [self._read_reply() for _ in requests]
        for reply in replies:
            if reply.get("code") and reply["code"] != tolerate:
                raise ValueError(f"vineyardd answered {reply.get('message')!r}")
        return replies

    def call_slow(self, slow_request: Message) -> Message:
        """For a request that walks the whole store in silence. A server that has just answered gets longer."""
        self.call([request("instance_status")])
        self.sock.settimeout(self._timeout_s * _SLOW_FACTOR)
        (reply,) = self.call([slow_request])
        self.sock.settimeout(self._timeout_s)
        return reply

    def view(self, blob: Message) -> memoryview:
        start = blob["data_offset"]
        return memoryview(self._memory[blob["store_fd"]])[start : start + blob["data_size"]]

    def memory(self) -> np.ndarray:
        """All of the server's shared memory, which it hands out only with a blob."""
        (reply,) = self.call([request("create_buffer", size=1)])
        self.call([request("drop_buffer", id=reply["created"]["object_id"])])
        return np.frombuffer(self._memory[reply["created"]["store_fd"]], np.uint8)

    def warm_after(self, blob: Message, size_bytes: int) -> None:
        """Has the memory after `blob` made in the background. While the store fills, the next blobs land there.

        Making a page costs many times the copy into it, and the last put of a hand-off is waited for.
        """
        end = blob["data_offset"] + blob["data_size"]
        self._memory[blob["store_fd"]].warm(end, end + size_bytes)

    def close(self) -> None:
        self.sock.close()
        self._memory.clear()
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _read_reply(self) -> Message:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        reply: Message = msgspec.json.decode(self._read(length), type=dict)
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
