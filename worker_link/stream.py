"""The one message framing between processes, and the handshake in which both ends prove that they know the secret."""

import asyncio
import hmac
import secrets
from typing import Any, Generic, Protocol, TypeVar

import msgspec

from worker_link.messages import StreamedToken, ToRouter, ToWorker

In = TypeVar("In")
Out = TypeVar("Out")
HANDSHAKE_TIMEOUT_S = 30
NONCE_BYTES = 32
CONNECTION_CLOSED = "its connection closed without warning"
"""All that one end knows when the other is killed. The supervisor then looks for the true cause."""


class Link(Protocol[In, Out]):
    """One end of a connection. It receives frames of `In` messages, and sends frames of `Out`."""

    async def receive(self) -> list[In]:
        """Wait for the next frame. Raises ConnectionError once the link is gone."""

    def send(self, messages: list[Out]) -> None:
        """Send a frame. This never waits and never raises: a broken link shows in `receive`."""

    def close(self) -> None: ...


class StreamLink(Generic[In, Out]):
    """A link that encodes a frame as its length in four bytes, and then a MessagePack list of messages."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, incoming: Any) -> None:
        self._reader, self._writer = reader, writer
        self._decoder = msgspec.msgpack.Decoder(list[incoming])

    async def receive(self) -> list[In]:
        try:
            size = int.from_bytes(await self._reader.readexactly(4))
            return self._decoder.decode(await self._reader.readexactly(size))
        except (EOFError, OSError) as error:
            raise ConnectionError(CONNECTION_CLOSED) from error

    def send(self, messages: list[Out]) -> None:
        if not self._writer.is_closing():
            frame = msgspec.msgpack.encode(messages)
            self._writer.write(len(frame).to_bytes(4) + frame)

    def close(self) -> None:
        self._writer.transport.abort()


class Outbox(Generic[Out]):
    """A buffer that sends all the messages of one turn of the event loop in one frame."""

    def __init__(self, link: Link[Any, Out]) -> None:
        self.link = link
        self._messages: list[Out] = []

    def send(self, message: Out) -> None:
        if not self._messages:
            asyncio.get_running_loop().call_soon(self._flush)
        self._messages.append(message)

    def _flush(self) -> None:
        frame, self._messages = self._messages, []
        self.link.send(frame)


async def dial(host: str, port: int, frontend: str = "", *, secret: str) -> Link[Any, Any]:
    """Connect to a worker: as the frontend with this id, for its tokens, or else as the routing process."""
    reader, writer = await asyncio.open_connection(host, port)
    await shake_hands(reader, writer, secret, own_side="router", other_side="worker", listening=False)
    link = StreamLink[Any, Any](reader, writer, StreamedToken if frontend else ToRouter)
    link.send([frontend])
    return link


async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, secret: str) -> tuple[str, Link[Any, Any]]:
    """Take a connection on a worker. Return the id of the frontend that made it, or "" for the routing process."""
    await shake_hands(reader, writer, secret, own_side="worker", other_side="router", listening=True)
    (frontend,) = await StreamLink[str, None](reader, writer, str).receive()
    return frontend, StreamLink(reader, writer, ToWorker)


async def shake_hands(
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    secret: str,
    own_side: str,
    other_side: str,
    listening: bool,
) -> None:
    """Prove to each other that both sides know the secret. Raises ConnectionError.

    A proof is an HMAC of its side's name, the listener's address and both nonces. So it cannot be sent back, used on
    another connection, or passed on by a third party that was dialled in the listener's place.
    """
    nonce, proven = secrets.token_bytes(NONCE_BYTES), False
    address = writer.get_extra_info("sockname" if listening else "peername") or ()  # A reset connection has none.

    def proof(side: str, nonces: list[bytes]) -> bytes:
        return hmac.digest(secret.encode(), msgspec.msgpack.encode([side, address[:2], nonces]), "sha256")

    try:
        async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
            writer.write(nonce)
            other_nonce = await reader.readexactly(NONCE_BYTES)
            writer.write(proof(own_side, [nonce, other_nonce]))
            expected = proof(other_side, [other_nonce, nonce])
            proven = hmac.compare_digest(await reader.readexactly(len(expected)), expected)
    except (EOFError, OSError) as error:
        raise ConnectionError(f"the {other_side} did not answer") from error
    finally:
        if not proven:
            writer.transport.abort()
    if not proven:
        raise ConnectionError(f"the {other_side} does not know this cluster's secret, or is behind a proxy")
