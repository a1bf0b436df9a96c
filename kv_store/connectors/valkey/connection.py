"""These subclasses of valkey-py's connections move a large value without copying it.

valkey-py copies a value several times on its way in, and holds the GIL meanwhile. Here the kernel writes it straight
into the caller's buffer. That needs private parts of the client, so pyproject.toml caps its version.
"""

import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from valkey import exceptions
from valkey._parsers import Encoder, _RESP2Parser
from valkey._parsers.socket import SERVER_CLOSED_CONNECTION_ERROR, SocketBuffer
from valkey.cluster import ClusterParser
from valkey.connection import (
    AbstractConnection,
    Connection,
    ConnectionPool,
    PythonRespSerializer,
    UnixDomainSocketConnection,
)

from kv_store.connectors.timeout import TimeoutRunner
from kv_store.connectors.valkey.url import Address, Login, Mode, TLSSettings, ValkeyUrl

Command = tuple[bytes | memoryview | str | int, ...]

_READ_AHEAD_BYTES = 4096  # At most this much of a value passes through the client's own buffer.
_SEND_BYTES = 1 << 20
_SCHEMES = {
    "standalone": "valkey://HOST:PORT",
    "sentinel": "valkey+sentinel://HOST:PORT/SERVICE",
    "cluster": "valkey+cluster://HOST:PORT",
}


class ValueTooLargeError(Exception):
    """The server closed the connection because a value exceeds its proto-max-bulk-len."""


class _InPlaceBuffer(SocketBuffer):
    target: memoryview | None = None  # The next string is received here if it has this size.

    def read(self, length: int) -> Any:
        if self.target is None or len(self.target) != length:
            return super().read(length)
        received = self._buffer.readinto(self.target)
        while received < length:
            if not (count := self._sock.recv_into(self.target[received:])):
                raise exceptions.ConnectionError(SERVER_CLOSED_CONNECTION_ERROR)
            received += count
        super().read(0)  # This skips the line end after the value.
        return self.target


class _InPlaceParser(_RESP2Parser):
    EXCEPTION_CLASSES = ClusterParser.EXCEPTION_CLASSES

    def on_connect(self, connection: AbstractConnection) -> None:
        super().on_connect(connection)
        assert self._sock and connection.socket_timeout
        self._buffer = _InPlaceBuffer(self._sock, self.socket_read_size, connection.socket_timeout)


class StoreConnection(AbstractConnection):
    """A connection checks that its server is of the expected kind, and runs pipelines without copying values."""

    def __init__(self, mode: Mode, login_if_asked: Login | None, **settings: Any) -> None:
        self._mode, self._login_if_asked = mode, login_if_asked
        super().__init__(**settings)

    def run_pipeline(self, commands: Sequence[Command], targets: Sequence[memoryview | None] = ()) -> list[Any]:
        """Send all commands, then return their replies. An error reply is returned as a ResponseError.

        A string that has the size of its command's target is received into that target, which is then the reply.
        """
        try:
            self._send(commands)
        except TimeoutError:
            raise
        except OSError:
            with suppress(exceptions.ValkeyError):
                self._receive(None)  # The server may have said why it closed the connection.
            raise
        return [self._receive(target) for target in targets or [None] * len(commands)]

    def connect(self) -> None:
        try:
            super().connect()
        except exceptions.AuthenticationError:
            if self.password or not (self._login_if_asked and self._login_if_asked.password):
                raise
            self.username, self.password = self._login_if_asked.username, self._login_if_asked.password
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
        except exceptions.ConnectionError as error:
            raise self._explain_early_close(error) from None
        if not isinstance(reply, list):
            raise exceptions.ConnectionError("the server does not speak Valkey's protocol")
        facts = dict(zip(reply[::2], reply[1::2], strict=False))
        if (mode := facts.get(b"mode", b"standalone").decode()) != self._mode:
            raise exceptions.ConnectionError(f"it is in {mode} mode; write {_SCHEMES.get(mode, 'another URL')}")
        if mode == "standalone" and facts.get(b"role") == b"replica":
            raise exceptions.ConnectionError("it is a read-only replica; use its primary")

    def _explain_early_close(self, error: exceptions.ConnectionError) -> exceptions.ConnectionError:
        return error

    def _send(self, commands: Sequence[Command]) -> None:
        # The client's own method discards the server's last reply if sending fails. Its timeout is also for the whole
        # value, however steadily that flows.
        assert self._sock
        for piece in self.pack_commands(commands):
            rest = memoryview(piece)
            while rest:
                rest = rest[self._sock.send(rest[:_SEND_BYTES]) :]

    def _receive(self, target: memoryview | None) -> Any:
        self._parser._buffer.target = target
        try:
            return self.read_response()
        except exceptions.ResponseError as error:
            if "invalid bulk length" in str(error):
                raise ValueTooLargeError from None
            return error.with_traceback(None)
        finally:
            if self._sock:
                self._parser._buffer.target = None


class _UnixConnection(StoreConnection, UnixDomainSocketConnection):
    pass


class _TCPConnection(StoreConnection, Connection):
    """This class does its own TLS handshake, because valkey-py's always trusts the system's authorities as well."""

    def __init__(self, tls: TLSSettings | None, dialer: TimeoutRunner, **settings: Any) -> None:
        self._tls, self._dialer = tls, dialer
        super().__init__(**settings)

    def _connect(self) -> socket.socket:
        context = self._tls.context if self._tls else None
        (sock,) = self._dialer.run_with_timeout(self._dial())  # A DNS look-up has no timeout of its own.
        return context.wrap_socket(sock, server_hostname=self.host) if context else sock

    def _dial(self) -> Iterator[socket.socket]:
        yield super()._connect()

    def _explain_early_close(self, error: exceptions.ConnectionError) -> exceptions.ConnectionError:
        if not (isinstance(error.__context__, OSError) or str(error) == SERVER_CLOSED_CONNECTION_ERROR):
            return error
        if self._tls:
            remedy = "if it expects a client certificate, check ssl_certfile and ssl_keyfile"
        else:
            remedy = "if it expects TLS, write valkeys://"
        return exceptions.ConnectionError(f"it closed the connection at once; {remedy}")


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
        login_if_asked=url.login if mode == "sentinel" else None,
        db=0 if mode == "sentinel" else url.db,
        client_name=url.client_name,
        lib_name=None,  # Announcing the library would cost each connection two more round trips.
        lib_version=None,
        socket_timeout=url.timeout_s,
        socket_connect_timeout=url.connect_timeout_s,
        socket_read_size=_READ_AHEAD_BYTES,
        parser_class=_InPlaceParser,
        # This packer passes a memoryview on as it is. The one of libvalkey, where that is installed, would copy it.
        command_packer=PythonRespSerializer(_READ_AHEAD_BYTES, Encoder("utf-8", "strict", False).encode),
    )
