"""The HTTP server, which runs Uvicorn as one task of its frontend's event loop."""

import asyncio
import contextlib
import socket

import httptools
import msgspec
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from llm_engine.spec.errors import RequestError, StartError
from router.frontend.http.errors import describe
from router.frontend.settings import FrontendSettings
from router.frontend.tls import http_context, watch_certificate

MAX_HEAD_BYTES = 64 * 1024
HEAD_TIMEOUT_S = 60.0
STALLED_WRITE_S = 120
KEEP_ALIVE_S = 75  # longer than load balancers keep an idle connection, so that they are the ones to close it
CLOSE_GRACE_S = 1


class _Protocol(HttpToolsProtocol):
    """Uvicorn's protocol, with limits on the size of a request's headers and on the wait for them.

    It also declines an upgrade, such as to h2c, by answering in HTTP/1.1. Uvicorn would lose that request's body.
    """

    _head_bytes: int | None = 0  # None while a body is being read
    _head_deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._set_head_deadline(True)

    def connection_lost(self, exc: Exception | None) -> None:
        self._set_head_deadline(False)
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        self._set_head_deadline(True)
        super().on_message_begin()

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            room = MAX_HEAD_BYTES - self._head_bytes
            self._head_bytes += min(len(data), room)
            self._parse(data[:room])
            data = data[room:]
            if self._head_bytes == MAX_HEAD_BYTES:
                self._refuse(f"the URL and headers are over the limit of {MAX_HEAD_BYTES:,} bytes; send less")
        if data and not self.transport.is_closing():
            self._parse(data)

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._set_head_deadline(False)
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        if self._head_bytes is None:  # The rest of a refused body is being dropped, and that must end too.
            self._set_head_deadline(True)
        super().on_response_complete()

    def _parse(self, data: bytes) -> None:
        """Feed the parser. It stops after the head of a request for an upgrade, which is then fed again without it."""
        self._unset_keepalive_if_required()
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserError:
                remedy = "check the client, and that it uses this port's protocol"
                self._refuse(f"the request is not valid HTTP/1.1; {remedy}")
                return
            except httptools.HttpParserUpgrade as upgrade:
                if (method := self.parser.get_method()) == b"CONNECT":
                    self._refuse("CONNECT is not offered, since this is not a proxy")
                    return
                lines = [b"%b %b HTTP/%b" % (method, self.url, self.parser.get_http_version().encode())]
                lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
                data = b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
                self.parser = httptools.HttpRequestParser(self)

    def _refuse(self, message: str) -> None:
        """Answer with the error body that every route uses, and close the connection."""
        if not self.transport.is_closing():
            body = msgspec.json.encode(describe(RequestError("invalid_request", message))[1])
            head = b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n"
            self.transport.write(b"%bcontent-length: %d\r\n\r\n%b" % (head, len(body), body))
            self.transport.close()

    def _set_head_deadline(self, running: bool) -> None:
        """Start or cancel the deadline for a request's headers."""
        if self._head_deadline:
            self._head_deadline.cancel()
        self._head_deadline = self.loop.call_later(HEAD_TIMEOUT_S, self.transport.abort) if running else None


class _UvicornServer(uvicorn.Server):
    """A Uvicorn server that installs no signal handlers, and does not poll for its end."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self._stopped = asyncio.Event()

    def stop(self) -> None:
        self.should_exit = True
        self._stopped.set()

    async def main_loop(self) -> None:
        """Renew the Date header every second. Uvicorn's own loop wakes ten times as often."""
        while not await self.on_tick(0):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self._stopped.wait()

    def capture_signals(self) -> contextlib.nullcontext[None]:  # type: ignore[override]
        """Leave the process's signals to whoever runs the frontend."""
        return contextlib.nullcontext()


class HttpServer:
    """The listening socket, and Uvicorn on it."""

    def __init__(self, app: ASGIApp, settings: FrontendSettings, port: int, flag: str) -> None:
        """`flag` is the one that chooses the port."""
        self._settings, self._port, self._flag = settings, port, flag
        config = uvicorn.Config(
            app,
            interface="asgi3",
            http=_Protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_S,
        )
        config.load()
        if certificate := watch_certificate(settings.tls_cert, settings.tls_key):
            config.ssl = http_context(certificate)
        self._server = _UvicornServer(config)
        self._serving: asyncio.Task[None] | None = None

    async def start(self) -> int:
        """Listen, and return the port. Raise StartError if it cannot be had."""
        listener = _listen(self._settings.host, self._port, self._flag, shared=self._settings.processes > 1)
        self._serving = asyncio.create_task(self._server.serve([listener]))
        return listener.getsockname()[1]

    async def close(self) -> None:
        """Stop listening, and end the connections that are still open after a short grace."""
        self._server.stop()
        if self._serving:
            await asyncio.wait([self._serving], timeout=CLOSE_GRACE_S)
            # To its handler this is a hang-up, which cancels the request.
            for connection in list(self._server.server_state.connections):
                connection.transport.abort()
            await self._serving


def _listen(host: str, port: int, flag: str, shared: bool) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server(
            (host, port), family=family, backlog=2048, reuse_port=shared, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        raise StartError(f"cannot listen on {host}:{port} ({error.strerror}); choose another {flag}") from None
    # Connections inherit both. asyncio's own loop would leave Nagle's delay on for this kind of socket.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_WRITE_S * 1000)
    return listener
