"""This module sends a reply as server-sent events, in the format of whichever API's writer it is given."""

import asyncio
from abc import ABC, abstractmethod
from typing import Any

import msgspec

from llm_engine.text.result import CompletionOutput
from router.frontend.http.exchange import Exchange
from router.frontend.reply import ReplyStream

TICK_S = 1.0
KEEP_ALIVE_TICKS = 4  # The shortest common read timeout is httpx's 5 s.
encode = msgspec.json.Encoder().encode


def named_event(event: Any) -> bytes:
    """Frame an event under the name of its type."""
    return b"event: %b\ndata: %b\n\n" % (event.type.encode(), encode(event))


class Writer(ABC):
    """A writer turns one reply into one API's answer: a whole body, or the bytes of a stream's events."""

    keep_alive = b": keep-alive\n\n"

    @abstractmethod
    async def answer(self) -> object:
        """Read the whole reply, and return the body of an answer that is not streamed."""

    def opening(self) -> bytes:
        """Return the events that follow the headers."""
        return b""

    @abstractmethod
    def events(self, delta: CompletionOutput) -> bytes:
        """Return the events for one delta, which may be none."""

    def is_slow(self, delta: CompletionOutput) -> bool:
        """Tell whether writing this delta would take too long for the event loop."""
        return False

    @abstractmethod
    def closing(self) -> bytes:
        """Return the events that end a stream once the reply is complete."""

    async def commit(self) -> None:  # noqa: B027 (most writers keep nothing)
        """Store what a later request may ask for. The answer is complete, and the client has yet to learn that."""

    @abstractmethod
    def failure(self, error: Exception) -> bytes:
        """Return the events that end a stream whose reply has failed."""


class EventStream:
    """A stream holds back its status until the first token, or until the first tick at which it has been admitted.

    A request that times out in the queue therefore gets a real status, and one with a long prompt gets keep-alives.
    """

    def __init__(self, exchange: Exchange, reply: ReplyStream, writer: Writer) -> None:
        self._exchange, self._reply, self._writer = exchange, reply, writer
        self._begun = False
        self._silent_ticks = 0

    async def run(self) -> None:
        """Send the whole stream. A failure before it has begun is raised."""
        exchange, writer = self._exchange, self._writer
        ticking = asyncio.create_task(self._keep_alive())
        try:
            async for delta in self._reply:
                if not self._begun:
                    await self._begin()
                events = (
                    await asyncio.to_thread(writer.events, delta) if writer.is_slow(delta) else writer.events(delta)
                )
                if events:
                    self._silent_ticks = 0
                    await exchange.send_events(events)
            await writer.commit()
            last = writer.closing()
        except Exception as error:
            if not self._begun:
                raise
            last = writer.failure(error)
        finally:
            ticking.cancel()
        await exchange.send_events(last, more=False)

    async def _begin(self) -> None:
        self._begun, opening = True, self._writer.opening()
        await self._exchange.start_stream()
        if opening:
            await self._exchange.send_events(opening)

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            self._silent_ticks += 1
            if not self._begun:
                if self._reply.admitted:
                    await self._begin()
            elif self._silent_ticks >= KEEP_ALIVE_TICKS:
                self._silent_ticks = 0
                await self._exchange.send_events(self._writer.keep_alive)
