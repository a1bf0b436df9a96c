"""Valkey's wire protocol, RESP2.

valkey-py copies a large value several times on its way in. Here it is received where it is needed.
"""

import socket
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

Command = Sequence[bytes | memoryview | str | int]

_MAX_LINE_BYTES = 4096
_LARGE_BYTES = 1 << 16  # a larger argument is sent from where it lies


class Refusal(NamedTuple):
    """An error reply."""

    message: str


class RespConnection:
    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self._reader = sock.makefile("rb")

    def call(self, commands: Sequence[Command]) -> list[Any]:
        """Sends all the commands at once. An error reply raises ValueError."""
        self.send(commands)
        replies = [self.read() for _ in commands]
        for reply in replies:
            if isinstance(reply, Refusal):
                raise ValueError(f"the server answered {reply.message!r}")
        return replies

    def send(self, commands: Iterable[Command]) -> None:
        pending = bytearray()
        for command in commands:
            pending += b"*%d\r\n" % len(command)
            for argument in command:
                data = argument if isinstance(argument, bytes | memoryview) else str(argument).encode()
                pending += b"$%d\r\n" % len(data)
                if len(data) > _LARGE_BYTES:
                    self._send(pending)
                    self._send(data)
                    pending = bytearray()
                else:
                    pending += data
                pending += b"\r\n"
        self._send(pending)

    def read(self, into: memoryview | None = None) -> Any:
        """The next reply. With `into`, a string gives its length, and is received there if that is its size."""
        line = self._reader.readline(_MAX_LINE_BYTES)
        if not line:
            raise ConnectionError("the server closed the connection")
        mark, text = line[:1], line[1:-2]
        if mark not in b"+-:$*" or not line.endswith(b"\r\n"):
            raise ValueError("the server does not speak Valkey's protocol")
        if mark == b"+":
            return text
        if mark == b"-":
            return Refusal(text.decode(errors="replace"))
        if (number := int(text)) < 0 and mark != b":":
            return None
        if mark == b"*":
            return [self.read() for _ in range(number)]
        return number if mark == b":" else self._read_string(number, into)

    def close(self) -> None:
        self._reader.close()
        self.sock.close()

    def _read_string(self, length: int, into: memoryview | None) -> bytes | int:
        string = b""
        if into is not None and len(into) == length:
            self._reader.readinto(into)
        else:
            string = self._reader.read(length)
        if self._reader.read(2) != b"\r\n":
            raise ConnectionError("the server closed the connection")
        return string if into is None else length

    def _send(self, data: bytes | bytearray | memoryview) -> None:
        # The timeout of `sendall` is for the whole value, however steadily it flows.
        rest = memoryview(data)
        while rest:
            rest = rest[self.sock.send(rest[: 1 << 20]) :]
