"""This module starts the grammar server, connects to it, and defines the messages on such a connection."""

import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import BinaryIO, TypeVar
from weakref import WeakSet

import msgspec
import psutil
from msgspec import Struct

from llm_engine.config import EngineConfig
from llm_engine.spec.errors import ErrorCode, RequestError
from llm_engine.text.result import Finished

T = TypeVar("T")

HEADER_BYTES = 4
PID_BYTES = 4  # A connection begins with the id of its process, which the server sends. Nothing is asked before that.
MAX_ATTEMPTS = 3  # So many processes may die or stall on one request.
WATCH_S = 0.5  # A process that owes an answer is looked at this often.
# It is given up after this long without CPU time: the first if a signal has stopped it, and the second in any case.
STOPPED_S, STALLED_S = 2.0, 30.0


class Check(Struct, tag=True):
    """This asks whether a grammar can be enforced.

    The connection closes without an `Answer` if the check crashes, or has used `cpu_s` seconds of CPU time.
    """

    grammar: str
    cpu_s: float
    low_priority: bool


class Validate(Check, tag=True):
    """This asks whether finished JSON fits the whole schema that the grammar holds for it, under the same limits."""

    finished: Finished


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


class GrammarProcess:
    """This is the connection to one process of the grammar server, and the watch on that process.

    Until the server has forked it, the watch is on the server.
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
            if now - self._progress[1] >= (STOPPED_S if watched.status() == psutil.STATUS_STOPPED else STALLED_S):
                if not self._fork:
                    self._stop_server()
                self.kill()
                return True
        return False

    def ask(self, question: Check) -> bytes:
        """Wait for the answer's body, which is empty if the question ends the process. Any other loss is an OSError."""
        self.socket.settimeout(WATCH_S)
        self.answered()
        if not self._fork:
            if not (pid := self._read(PID_BYTES)):
                raise ConnectionError
            self.forked(pid)
        unsent = memoryview(encode_frame(question))
        while unsent:
            unsent = unsent[self._watching(partial(self.socket.send, unsent)) :]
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
        """Return so many bytes, or none if the connection closes first."""
        data = b""
        while len(data) < size:
            if not (piece := self._watching(partial(self.socket.recv, size - len(data)))):
                return b""
            data += piece
        return data

    def _watching(self, wait: Callable[[], T]) -> T:
        while True:
            try:
                return wait()
            except TimeoutError:
                if self.give_up_if_stalled():
                    raise


class GrammarServer:
    """This is a thread-safe handle on the grammar server, which forks a process for each connection.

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
            (process, control), self._running = self._running, None
            control.close()
            with suppress(psutil.NoSuchProcess):
                process.kill()
            process.wait()
