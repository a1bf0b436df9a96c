"""The client's side of the grammar server: starting it, connecting to it, and the messages on a connection.

A frame has the bytes of `worker_link`'s: its length, and then MessagePack. That code cannot serve here, since it lies
above the engine and needs an event loop, and a check blocks on a plain socket while it watches its process.
"""

import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar
from weakref import WeakSet

import msgspec
import psutil
from msgspec import Struct

from llm_engine.config import EngineConfig
from llm_engine.spec.errors import ErrorCode, RequestError
from llm_engine.text.result import FinishedJson

T = TypeVar("T")

HEADER_BYTES = 4
PID_BYTES = 4  # A connection begins with the id of its process, which the server sends. Nothing is asked before that.
MAX_ATTEMPTS = 3  # A request fails once this many processes have died or stalled on it.
WATCH_S = 0.5  # A process that owes an answer is looked at this often.
# It is given up after this long without CPU time: the first if a signal has stopped it, and the second in any case.
STOPPED_S, STALLED_S = 2.0, 30.0


class Check(Struct, tag=True):
    """A question: whether a grammar can be enforced.

    The connection closes without a reply if the check crashes, or has used `cpu_s` seconds of CPU time.
    """

    grammar: str
    cpu_s: float
    low_priority: bool


class Validate(Check, tag=True):
    """A question: whether finished JSON fits the grammar's whole schema for it, under the same limits."""

    finished: FinishedJson


class Start(Struct, tag=True):
    """The start of a request, in place of the connection's last one. It has no reply."""

    grammar: str
    n: int


class NextMask(Struct, tag=True):
    """A question: a sample's next mask. `token_ids` are the sample's tokens since its last question."""

    sample: int
    token_ids: list[int]


class DraftMasks(Struct, tag=True):
    """A question: the mask after each token of a draft. Each has a reply, which is empty if there is no mask."""

    sample: int
    token_ids: list[int]


class GrammarReply(Struct):
    """A mask, a verdict or an error. Replies come in the order of their questions."""

    mask: bytes = b""
    error: tuple[ErrorCode, str] | None = None
    low_priority: bool = False  # A process cannot raise its priority again, so it should serve no other request.
    is_fallback: bool = False  # In a verdict, this says that only the grammar's looser form compiles.
    forced: tuple[int, ...] = ()  # as in `TokenMask`


def encode_frame(message: Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(HEADER_BYTES) + body


def server_stopped() -> RequestError:
    return RequestError("internal_error", "the grammar's process stopped; send the request again")


class GrammarProcess:
    """The connection to one process of the grammar server, which it watches for stalls.

    Until the server has forked that process, the server is watched instead.
    """

    def __init__(self, connection: socket.socket, server: psutil.Process, stop_server: Callable[[], None]) -> None:
        self.socket = connection
        self._server, self._stop_server = server, stop_server
        self._fork: psutil.Process | None = None
        self._progress: tuple[float, float] | None = None  # its CPU time, and when that was first seen

    def forked(self, pid: bytes) -> None:
        """Take the first bytes of the connection. Raise ConnectionError if there is no such process."""
        try:
            self._fork, self._progress = psutil.Process(int.from_bytes(pid)), None
        except psutil.Error:
            raise ConnectionError from None

    def answered(self) -> None:
        self._progress = None

    def give_up_if_stalled(self) -> bool:
        """Tell whether it has stalled, and then end it. Call this every `WATCH_S` while it owes an answer."""
        watched, now = self._fork or self._server, time.monotonic()
        with suppress(psutil.Error):  # If it has died, its connection says so.
            cpu_s = sum(watched.cpu_times()[:2])
            if self._progress is None or self._progress[0] != cpu_s:
                self._progress = cpu_s, now
            limit_s = STOPPED_S if watched.status() == psutil.STATUS_STOPPED else STALLED_S
            if now - self._progress[1] >= limit_s:
                if not self._fork:
                    self._stop_server()
                self.kill()
                return True
        return False

    def ask(self, question: Check) -> bytes:
        """Wait for the reply's body, which is empty if the question ends the process. Any other loss is an OSError."""
        self.socket.settimeout(WATCH_S)
        self.answered()
        if not self._fork:
            if not (pid := self._read(PID_BYTES)):
                raise ConnectionError
            self.forked(pid)
        unsent = memoryview(encode_frame(question))
        while unsent:
            sent_bytes = self._wait_unless_stalled(partial(self.socket.send, unsent))
            unsent = unsent[sent_bytes:]
        return self._read(int.from_bytes(self._read(HEADER_BYTES)))

    def kill(self) -> None:
        """End the process, even a stopped one, and wake whoever waits for it."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        if self._fork:
            with suppress(psutil.Error):
                self._fork.kill()

    def close(self) -> None:
        self.kill()
        self.socket.close()

    def _read(self, size: int) -> bytes:
        """Return `size` bytes, or none if the connection closes first."""
        data = b""
        while len(data) < size:
            if not (piece := self._wait_unless_stalled(partial(self.socket.recv, size - len(data)))):
                return b""
            data += piece
        return data

    def _wait_unless_stalled(self, wait: Callable[[], T]) -> T:
        while True:
            try:
                return wait()
            except TimeoutError:
                if self.give_up_if_stalled():
                    raise


class GrammarServer:
    """A thread-safe handle on the grammar server, which forks a process for each connection.

    The server starts with the first connection, and again if it has died or stalled. It ends with `close` or with this
    process.
    """

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._running: tuple[psutil.Popen, socket.socket] | None = None
        self._processes: WeakSet[GrammarProcess] = WeakSet()
        self._lock = threading.Lock()

    def connect(self) -> GrammarProcess:
        """Return a connection at once, without waiting for the server to load."""
        try:
            ours, theirs = socket.socketpair()
            with self._lock, theirs:
                try:
                    server = self._hand_over(theirs)
                except (ConnectionError, psutil.NoSuchProcess):
                    self._stop()
                    server = self._hand_over(theirs)
                process = GrammarProcess(ours, server, partial(self._stop_stalled, server))
                self._processes.add(process)
        except (OSError, psutil.Error) as error:
            raise RequestError("overloaded", f"no process can take the grammar now ({error}); retry later") from None
        return process

    def close(self) -> None:
        with self._lock:
            self._stop()
            for process in self._processes:
                process.kill()

    def _stop_stalled(self, server: psutil.Popen) -> None:
        with self._lock:
            if self._running and self._running[0] is server:
                self._stop()

    def _hand_over(self, connection: socket.socket) -> psutil.Popen:
        """Return the server that has got the connection. Raise an error if it has died or is stopped."""
        server, control = self._running = self._running or self._start()
        if server.status() == psutil.STATUS_STOPPED:
            raise ConnectionError("the grammar server is stopped")
        socket.send_fds(control, [b"+"], [connection.fileno()])
        return server

    def _start(self) -> tuple[psutil.Popen, socket.socket]:
        control, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "llm_engine.text.grammar.server", str(theirs.fileno())]
            process = psutil.Popen(command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()])
        assert process.stdin
        with process.stdin:
            process.stdin.write(msgspec.json.encode(self._config))
        control.setblocking(False)
        return process, control

    def _stop(self) -> None:
        if self._running:
            process, control = self._running
            self._running = None
            control.close()
            with suppress(psutil.NoSuchProcess):
                process.kill()
            process.wait()
