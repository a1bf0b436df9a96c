"""An event loop whose time jumps to the next timer, and links over it.

A simulation spends much of its time in the loop, so this one has only what tasks, futures and timers need.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from heapq import heappop, heappush
from itertools import count
from typing import Any, TypeVar

import msgspec

from worker_link.stream import CONNECTION_CLOSED

T = TypeVar("T")
LINK_S = 1e-4


class Call:
    """A callback that is due, unless it is cancelled."""

    __slots__ = ("arguments", "callback")

    def __init__(self, callback: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        self.callback: Callable[..., object] | None = callback
        self.arguments = arguments

    def cancel(self) -> None:
        self.callback, self.arguments = None, ()


class SimulatedLoop(asyncio.AbstractEventLoop):
    """A call on a thread is made at once, and says how long it takes by setting `spent_s` or `ends_with`."""

    def __init__(self) -> None:
        self.now = self.spent_s = 0.0
        self.ends_with: asyncio.Future[None] | None = None
        self._ready: deque[Call] = deque()
        self._timers: list[tuple[float, int, Call]] = []
        self._order = count()
        self._busy_until: dict[object, float] = {}  # by executor

    def run(self, main: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine, and then cancel the tasks that it leaves behind."""
        asyncio._set_running_loop(self)
        try:
            return self._run_until(self.create_task(main))
        finally:
            try:
                while tasks := asyncio.all_tasks(self):
                    for task in tasks:
                        task.cancel()
                    self._run_until(asyncio.gather(*tasks, return_exceptions=True))
            finally:
                asyncio._set_running_loop(None)

    def _run_until(self, future: asyncio.Future[T]) -> T:
        ready, timers = self._ready, self._timers
        while not future.done():
            if not ready:
                self.now, _, call = heappop(timers)
                ready.append(call)
            while ready:
                call = ready.popleft()
                if call.callback:
                    call.callback(*call.arguments)
        return future.result()

    def time(self) -> float:
        return self.now

    def call_soon(self, callback, *arguments, context=None):
        self._ready.append(call := Call(callback, arguments))
        return call

    def call_at(self, when, callback, *arguments, context=None):
        heappush(self._timers, (max(when, self.now), next(self._order), call := Call(callback, arguments)))
        return call

    def call_later(self, delay, callback, *arguments, context=None):
        return self.call_at(self.now + delay, callback, *arguments)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, *, name=None, context=None):
        return asyncio.Task(coro, loop=self, name=name)

    def run_in_executor(self, executor, function, *arguments):
        future = self.create_future()
        self.spent_s, self.ends_with = 0.0, None
        result = function(*arguments)
        if self.ends_with:
            self.ends_with.add_done_callback(lambda _: settle(future, result))
        else:
            end = self._busy_until[executor] = max(self.now, self._busy_until.get(executor, 0)) + self.spent_s
            self.call_at(end, settle, future, result)
        return future

    def get_debug(self) -> bool:
        return False

    def is_closed(self) -> bool:
        return False

    def call_exception_handler(self, context) -> None:
        raise RuntimeError(context["message"]) from context.get("exception")


def settle(future: asyncio.Future[T], result: T) -> None:
    if not future.done():
        future.set_result(result)


class SimulatedLink:
    """One end of a link. Frames of the type `incoming` go through the real encoding, and without it, as they are."""

    other: "SimulatedLink"

    def __init__(self, loop: SimulatedLoop, incoming: Any) -> None:
        self._loop = loop
        self._decoder = incoming and msgspec.msgpack.Decoder(list[incoming])
        self._frames: deque[list[Any]] = deque()
        self._arrived = loop.create_future()
        self._closed = False

    @classmethod
    def pair(
        cls, loop: SimulatedLoop, to_dialler: Any = None, to_listener: Any = None
    ) -> tuple["SimulatedLink", "SimulatedLink"]:
        dialler, listener = cls(loop, to_dialler), cls(loop, to_listener)
        dialler.other, listener.other = listener, dialler
        return dialler, listener

    async def receive(self) -> list[Any]:
        while not self._frames:
            if self._closed:
                raise ConnectionError(CONNECTION_CLOSED)
            self._arrived = self._loop.create_future()
            await self._arrived
        return self._frames.popleft()

    def send(self, messages: list[Any]) -> None:
        if decoder := self.other._decoder:
            messages = decoder.decode(msgspec.msgpack.encode(messages))
        self._loop.call_at(self._loop.now + LINK_S, self.other._deliver, messages)

    def close(self) -> None:
        for end in (self, self.other):
            end._closed = True
            settle(end._arrived, None)

    def _deliver(self, frame: list[Any]) -> None:
        if not self._closed:
            self._frames.append(frame)
            settle(self._arrived, None)
