"""Server-sent events: the stream of a reply, and the interface through which each API writes it."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from llm_engine.text.result import CompletionOutput
from router.frontend.http.exchange import Exchange, encode
from router.frontend.reply import ReplyStream

TICK_S = 1.0
KEEP_ALIVE_TICKS = 4  # The shortest common read timeout is httpx's 5 s.


def named_event(event: Any) -> bytes:
    """Frame an event under the name of its type."""
    return b"event: %b\ndata: %b\n\n" % (event.type.encode(), encode(event))


class Writer(ABC):
    """The interface that turns one reply into one API's answer: a whole body, or the bytes of events."""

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
        """Store what a later request may ask for. It is called before the client learns that the answer is whole."""

    @abstractmethod
    def failure(self, error: Exception) -> bytes:
        """Return the events that end a stream whose reply has failed."""


class EventStream:
    """A streamed response, whose status waits for the first token, or the first tick after admission.

    A request that times out in the queue therefore gets a real status, and one with a long prompt gets keep-alives.
    So does one that waits for a sleeping model.
    """

    def __init__(self, exchange: Exchange, reply: ReplyStream, writer: Writer, is_asleep: Callable[[], bool]) -> None:
        self._exchange, self._reply, self._writer, self._is_asleep = exchange, reply, writer, is_asleep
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
                is_slow = writer.is_slow(delta)
                events = await asyncio.to_thread(writer.events, delta) if is_slow else writer.events(delta)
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
                if self._reply.admitted or self._is_asleep():
                    await self._begin()
            elif self._silent_ticks >= KEEP_ALIVE_TICKS:
                self._silent_ticks = 0
                await self._exchange.send_events(self._writer.keep_alive)
