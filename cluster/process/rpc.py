"""The supervisor and a process that it started call each other through this RPC, in JSON lines on a socket pair."""

import asyncio
import itertools
import logging
import socket
import sys
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec

from llm_engine.spec.errors import StartError

logger = logging.getLogger(__name__)
Handlers = Mapping[str, Callable[..., Awaitable[Any]]]
MESSAGE_BYTES = 64 << 20


class ChannelClosedError(Exception):
    """The process at the other end has ended."""


class CallError(Exception):
    """A call failed. A handler raises it to refuse one, with a line for the user."""


class Message(msgspec.Struct):
    """One line on the socket holds a call or its reply."""

    id: int | None  # None asks for no reply
    method: str | None = None  # None marks a reply
    value: Any = None  # a call's arguments, or a reply's result
    error: str | None = None


class RpcChannel:
    """This class is one end of the socket. Both ends can make calls, and both answer them with their handlers.

    Handlers start in the order of their calls, and run concurrently. Records arrive as plain JSON values.
    """

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, handlers: Handlers) -> None:
        self._writer, self._handlers = writer, handlers
        self._ids = itertools.count()
        self._replies: dict[int | None, asyncio.Future[Any]] = {}
        self._answering: set[asyncio.Task[None]] = set()
        self._reading = asyncio.create_task(self._read(reader))

    @classmethod
    async def over(cls, link: socket.socket, handlers: Handlers) -> "RpcChannel":
        return cls(*await asyncio.open_unix_connection(sock=link, limit=MESSAGE_BYTES), handlers)

    @classmethod
    async def spawn(cls, module: str, handlers: Handlers) -> tuple["RpcChannel", asyncio.subprocess.Process]:
        """Run `module` in a new process, which calls `RpcChannel.parent` for its end."""
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(sys.executable, "-P", "-m", module, stdin=theirs.fileno())
        return await cls.over(ours, handlers), process

    @classmethod
    async def parent(cls, handlers: Handlers) -> "RpcChannel":
        """Open the channel to the process that spawned this one."""
        return await cls.over(socket.fromfd(sys.stdin.fileno(), socket.AF_UNIX, socket.SOCK_STREAM), handlers)

    async def call(self, method: str, *arguments: object) -> Any:
        """Return the handler's result. Raise CallError if it fails, and ChannelClosedError if its process ends."""
        if self._reading.done():
            raise ChannelClosedError
        call_id = next(self._ids)
        self._replies[call_id] = asyncio.get_running_loop().create_future()
        try:
            self._send(Message(call_id, method, arguments))
            return await self._replies[call_id]
        finally:
            del self._replies[call_id]

    def tell(self, method: str, *arguments: object) -> None:
        """Make a call, and wait for no reply."""
        self._send(Message(None, method, arguments))

    async def closed(self) -> None:
        """Wait until the channel has closed."""
        await asyncio.wait([self._reading])

    def close(self) -> None:
        self._writer.close()

    def _send(self, message: Message) -> None:
        if not self._writer.is_closing():
            self._writer.write(msgspec.json.encode(message) + b"\n")

    async def _read(self, reader: asyncio.StreamReader) -> None:
        try:
            while True:
                self._receive(msgspec.json.decode(await reader.readuntil(b"\n"), type=Message))
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        except Exception:
            logger.exception("closing the channel, whose last message cannot be read")
        finally:
            self.close()
            for reply in self._replies.values():
                if not reply.done():
                    reply.set_exception(ChannelClosedError())

    def _receive(self, message: Message) -> None:
        if message.method is not None:
            task = asyncio.create_task(self._answer(message.id, message.method, message.value))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)
        elif (reply := self._replies.get(message.id)) and not reply.done():
            if message.error is None:
                reply.set_result(message.value)
            else:
                reply.set_exception(CallError(message.error))

    async def _answer(self, call_id: int | None, method: str, arguments: list[Any]) -> None:
        try:
            value = await self._handlers[method](*arguments)
            reply = Message(call_id, value=msgspec.Raw(msgspec.json.encode(value)))  # here, where a failure is answered
        except (CallError, StartError) as error:
            reply = Message(call_id, error=str(error))
        except Exception as error:
            logger.exception("%s failed", method)
            reply = Message(call_id, error=f"{type(error).__name__}: {error}")
        if call_id is not None:
            self._send(reply)
