"""This module starts the grammar server, connects to it, and defines the messages on such a connection."""

import contextlib
import socket
import subprocess
import sys
import threading
from typing import BinaryIO
from weakref import WeakSet

import msgspec
from msgspec import Struct

from llm_engine.spec.config import EngineConfig
from llm_engine.spec.errors import ErrorCode, RequestError

HEADER_BYTES = 4


class Check(Struct, tag=True):
    """This asks whether a grammar can be enforced. An empty `Answer` confirms it, and a second holds the verdict.

    The connection closes between the two if the check crashes, or has used `cpu_s` seconds of CPU time.
    """

    grammar: str
    cpu_s: float
    low_priority: bool


class Start(Struct, tag=True):
    """This begins a request, in place of the connection's last one. It has no answer."""

    grammar: str
    n: int


class NextMask(Struct, tag=True):
    """This asks for a sample's next mask. `token_ids` are those that the sample has gained since it last asked."""

    sample: int
    token_ids: list[int]


class DraftMasks(Struct, tag=True):
    """This asks for the mask after each token of a draft. Each has an `Answer`, which is empty if there is no mask."""

    sample: int
    token_ids: list[int]


class Answer(Struct):
    """An answer holds a mask or an error. Answers come in the order of their questions."""

    mask: bytes = b""
    error: tuple[ErrorCode, str] | None = None
    low_priority: bool = False  # A process cannot raise its priority again, so it should serve no other request.
    is_fallback: bool = False  # In a verdict, this says that only the grammar's looser form compiles.
    forced: tuple[int, ...] = ()  # as in `TokenMask`


def encode_frame(message: Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(HEADER_BYTES) + body


def read_frame(stream: BinaryIO) -> bytes:
    """Return the body of the next frame, or no bytes if the connection has closed."""
    size = int.from_bytes(stream.read(HEADER_BYTES))
    body = stream.read(size)
    return body if len(body) == size else b""


def server_stopped() -> RequestError:
    return RequestError("internal_error", "the grammar's process stopped; send the request again")


class GrammarServer:
    """This is a thread-safe handle on the grammar server, which forks a process for each connection.

    The server starts with the first connection, and again if it has died. It ends with `close` or with this process.
    """

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._connections: WeakSet[socket.socket] = WeakSet()
        self._lock = threading.Lock()

    def connect(self) -> socket.socket:
        """Return a connection at once, without waiting for the server to load. Closing it ends its process."""
        try:
            ours, theirs = socket.socketpair()
            with self._lock, theirs:
                try:
                    self._hand_over(theirs)
                except ConnectionError:  # The server has died.
                    self._stop()
                    self._hand_over(theirs)
                self._connections.add(ours)
        except OSError as error:
            raise RequestError("overloaded", f"no process can take the grammar now ({error}); retry later") from None
        return ours

    def close(self) -> None:
        with self._lock:
            self._stop()
            for connection in self._connections:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def _hand_over(self, connection: socket.socket) -> None:
        self._running = self._running or self._start()
        socket.send_fds(self._running[1], [b"+"], [connection.fileno()])

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        control, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "llm_engine.frontend.grammar.server", str(theirs.fileno())]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()])
        assert process.stdin
        with process.stdin:
            process.stdin.write(msgspec.json.encode(self._config))
        control.setblocking(False)
        return process, control

    def _stop(self) -> None:
        if self._running:
            (process, control), self._running = self._running, None
            control.close()
            process.kill()
            process.wait()
