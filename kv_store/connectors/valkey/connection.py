"""valkey-py's connections, with pipelines that move a large value without copying it.

valkey-py connects, logs in and packs the commands. A pipeline's replies are read here, so that the kernel writes a
value straight into the caller's buffer. For 8 MiB that takes 1 ms of CPU and allocates 7 kB. valkey-py's parser takes
20 ms and 25 MB, and libvalkey's 2 ms and 8 MB. Both copy while they hold the GIL, which a decode loop waits for.
"""

import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import BufferedIOBase, BufferedReader
from typing import Any

from valkey import Connection, ConnectionPool, UnixDomainSocketConnection, exceptions
from valkey.cluster import ClusterParser
from valkey.connection import AbstractConnection, Encoder, PythonRespSerializer

from kv_store.connectors.timeout import TimeoutRunner
from kv_store.connectors.valkey.url import Address, Login, Mode, TLSSettings, ValkeyUrl

Command = tuple[bytes | memoryview | str | int, ...]

_BUFFER_BYTES = 4096  # At most this much of each end of a value is copied through a buffer.
_SEND_BYTES = 1 << 20
_CLOSED = "Connection closed by server."  # in valkey-py's words
_NOT_VALKEY = "the server does not speak Valkey's protocol"
_CLIENT_CERTIFICATE_REMEDY = "if it expects a client certificate, check ssl_certfile and ssl_keyfile"
_SCHEMES = {
    "standalone": "valkey://HOST:PORT",
    "sentinel": "valkey+sentinel://HOST:PORT/SERVICE",
    "cluster": "valkey+cluster://HOST:PORT",
}


class ValueTooLargeError(Exception):
    """The server closed the connection because a value exceeds its proto-max-bulk-len."""


class StoreConnection(AbstractConnection):
    """A connection that checks the kind of its server, and runs pipelines without copying values."""

    def __init__(self, mode: Mode, fallback_login: Login | None, **settings: Any) -> None:
        self._mode = mode
        self._fallback_login = fallback_login  # for a server that turns out to need a password
        super().__init__(**settings)

    def run_pipeline(self, commands: Sequence[Command], targets: Sequence[memoryview | None] = ()) -> list[Any]:
        """Send all commands, then return their replies. An error reply is returned as a ResponseError.

        A string that has the size of its command's target is received into that target, which is then the reply.
        """
        assert self._sock
        with BufferedReader(self._sock.makefile("rb", 0), _BUFFER_BYTES) as stream:
            try:
                _send(self._sock, self.pack_commands(commands))
            except TimeoutError:
                raise
            except OSError:
                with suppress(exceptions.ValkeyError, OSError):
                    _read_reply(stream)  # The server may have said why it closed the connection.
                raise
            return [_read_reply(stream, target) for target in targets or [None] * len(commands)]

    def connect(self) -> None:
        try:
            super().connect()
        except exceptions.AuthenticationError:
            if self.password or not (self._fallback_login and self._fallback_login.password):
                raise
            self.username, self.password = self._fallback_login.username, self._fallback_login.password
            super().connect()

    def on_connect(self) -> None:
        try:
            super().on_connect()
            self.send_command("HELLO", 2)
            reply = self.read_response()
        except exceptions.AuthenticationError as error:
            if not self.password:
                raise exceptions.AuthenticationError("it needs a password; set $CLUSTERCTL_STORE_PASSWORD") from None
            raise exceptions.AuthenticationError(f"it refused the password: {str(error)!r}") from None
        except exceptions.ResponseError as error:
            # The reply to an unknown AUTH command goes on to quote the password.
            raise exceptions.ConnectionError(f"it answered {str(error).partition(', with args')[0]!r}") from None
        except exceptions.InvalidResponse:
            reply = None
        if not isinstance(reply, list):
            raise exceptions.ConnectionError(_NOT_VALKEY)
        hello = dict(zip(reply[::2], reply[1::2], strict=False))
        if (mode := hello.get(b"mode", b"standalone").decode()) != self._mode:
            raise exceptions.ConnectionError(f"it is in {mode} mode; write {_SCHEMES.get(mode, 'another URL')}")
        if mode == "standalone" and hello.get(b"role") == b"replica":
            raise exceptions.ConnectionError("it is a read-only replica; use its primary")


class _UnixConnection(StoreConnection, UnixDomainSocketConnection):
    pass


class _TCPConnection(StoreConnection, Connection):
    """A TCP connection with its own TLS handshake. valkey-py's always trusts the system's authorities as well."""

    def __init__(self, tls: TLSSettings | None, dialer: TimeoutRunner, **settings: Any) -> None:
        self._tls = tls
        self._dialer = dialer
        super().__init__(**settings)

    def _connect(self) -> socket.socket:
        context = self._tls.context if self._tls else None
        (sock,) = self._dialer.run_with_timeout(self._dial())  # A DNS look-up has no timeout of its own.
        return context.wrap_socket(sock, server_hostname=self.host) if context else sock

    def _dial(self) -> Iterator[socket.socket]:
        yield super()._connect()

    def on_connect(self) -> None:
        try:
            super().on_connect()
        except exceptions.ConnectionError as error:
            if not isinstance(error.__context__, OSError) and str(error) != _CLOSED:
                raise
            remedy = _CLIENT_CERTIFICATE_REMEDY if self._tls else "if it expects TLS, write valkeys://"
            raise exceptions.ConnectionError(f"it closed the connection at once; {remedy}") from None


def make_pool(url: ValkeyUrl, address: Address, mode: Mode) -> ConnectionPool:
    """Return a pool of connections to one server, which must be in `mode`. This does not connect yet."""
    login = url.sentinel_login if mode == "sentinel" else url.login
    if address.port is None:
        transport: dict[str, Any] = {"connection_class": _UnixConnection, "path": address.host}
    else:
        transport = {"connection_class": _TCPConnection, "host": address.host, "port": address.port, "tls": url.tls}
        transport |= {"socket_keepalive": url.keepalive, "dialer": TimeoutRunner(url.connect_timeout_s)}
    return ConnectionPool(
        **transport,
        mode=mode,
        username=login.username if login.password else None,
        password=login.password,
        fallback_login=url.login if mode == "sentinel" else None,
        db=0 if mode == "sentinel" else url.db,
        client_name=url.client_name,
        lib_name=None,  # Announcing the library would cost each connection two more round trips.
        lib_version=None,
        socket_timeout=url.timeout_s,
        socket_connect_timeout=url.connect_timeout_s,
        socket_read_size=_BUFFER_BYTES,
        # This packer passes a memoryview on as it is. The one of libvalkey, where that is installed, would copy it.
        command_packer=PythonRespSerializer(_BUFFER_BYTES, Encoder("utf-8", "strict", False).encode),
    )


def _send(sock: socket.socket, pieces: Sequence[bytes]) -> None:
    """Send with a timeout for each step. That of `sendall` is for a whole value, however steadily it flows."""
    for piece in pieces:
        unsent = memoryview(piece)
        while unsent:
            unsent = unsent[sock.send(unsent[:_SEND_BYTES]) :]


def _read_reply(stream: BufferedIOBase, target: memoryview | None = None) -> Any:
    """Read one reply in RESP2, as `run_pipeline` returns it."""
    line = _read_line(stream)
    kind, text = line[:1], line[1:]
    match kind:
        case b"+":
            return text
        case b":":
            return int(text)
        case b"$" | b"*" if text == b"-1":
            return None
        case b"*":
            return [_read_reply(stream) for _ in range(int(text))]
        case b"$":
            if target is not None and len(target) == int(text):
                stream.readinto(target)
                value: bytes | memoryview = target
            else:
                value = stream.read(int(text))
            _read_line(stream)  # This raises if the value was cut short.
            return value
        case b"-" if b"invalid bulk length" in text:
            raise ValueTooLargeError
        case b"-":
            error = ClusterParser.parse_error(text.decode(errors="replace"))
            if isinstance(error, exceptions.ConnectionError):
                raise error
            return error
    raise exceptions.InvalidResponse(_NOT_VALKEY)


def _read_line(stream: BufferedIOBase) -> bytes:
    line = stream.readline()
    if not line.endswith(b"\r\n"):
        raise exceptions.ConnectionError(_CLOSED)
    return line[:-2]
