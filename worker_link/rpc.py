"""The control plane's one RPC: typed calls on a link between the supervisor, the routing process and the frontends."""

import asyncio
import inspect
import itertools
import logging
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, Generic, NamedTuple, Self, TypeVar, get_args

from msgspec import Struct, msgpack

from llm_engine.spec.errors import ErrorCode, RequestError, StartError
from worker_link.messages import LinkMessage
from worker_link.stream import Link, Outbox

logger = logging.getLogger(__name__)
Result = TypeVar("Result")


class ChannelClosedError(Exception):
    """The process at the other end has ended."""


class CallError(Exception):
    """A call failed. A handler raises it to refuse one, with a line for the user."""

    code: ErrorCode | None = None  # set if the handler raised a RequestError


class Handler(NamedTuple):
    call_class: type["RpcCall[Any]"]
    handle: Callable[[Any], Any]


class RpcCall(Struct, Generic[Result], frozen=True):
    """A call is a subclass. Its fields are the arguments, and the base's type argument is the type of its result."""

    @classmethod
    def handled_by(cls, handle: Callable[[Self], Result | Awaitable[Result]]) -> Handler:
        return Handler(cls, handle)


class CallStarted(LinkMessage, frozen=True):
    id: int
    class_name: str
    call: bytes


class CallEnded(LinkMessage, frozen=True):
    id: int
    result: bytes = b""
    error: str | None = None
    code: ErrorCode | None = None


RpcMessage = CallStarted | CallEnded


class RpcChannel:
    """One end of a link on which both ends make calls. Handlers start in the order of their calls, and may overlap."""

    def __init__(self, link: Link[Any, Any], handlers: Iterable[Handler] = ()) -> None:
        self.send = Outbox(link).send  # for a message that is no call; it keeps its order with the calls
        self._link = link
        self._handlers = {handler.call_class.__name__: handler for handler in handlers}
        self._ids = itertools.count()
        self._endings: dict[int, asyncio.Future[CallEnded]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False

    async def run(self, on_message: Callable[[Any], None] | None = None) -> None:
        """Read the link until it closes. `on_message` gets each message that is not part of a call."""
        try:
            with suppress(ConnectionError):
                while True:
                    for message in await self._link.receive():
                        if isinstance(message, CallStarted):
                            self._start_task(self._answer(message))
                        elif isinstance(message, CallEnded):
                            if (ending := self._endings.get(message.id)) and not ending.done():
                                ending.set_result(message)
                        elif on_message:
                            on_message(message)
        finally:
            self.close()

    def run_in_background(self) -> None:
        self._start_task(self.run())

    async def call(self, call: RpcCall[Result]) -> Result:
        """Return the handler's result. Raise CallError if it fails, and ChannelClosedError if its process ends."""
        if self._closed:
            raise ChannelClosedError
        call_id = self.tell(call)
        self._endings[call_id] = asyncio.get_running_loop().create_future()
        try:
            ended = await self._endings[call_id]
        finally:
            del self._endings[call_id]
        if ended.error is not None:
            error = CallError(ended.error)
            error.code = ended.code
            raise error
        (result_type,) = get_args(call.__orig_bases__[0])  # type: ignore[attr-defined]
        return msgpack.decode(ended.result, type=result_type)

    def tell(self, call: RpcCall[Any]) -> int:
        """Make a call without waiting for its end, and return its id."""
        call_id = next(self._ids)
        self.send(CallStarted(call_id, type(call).__name__, msgpack.encode(call)))
        return call_id

    def close(self) -> None:
        self._closed = True
        self._link.close()
        for ending in self._endings.values():
            if not ending.done():
                ending.set_exception(ChannelClosedError())

    def _start_task(self, work: Awaitable[None]) -> None:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _answer(self, started: CallStarted) -> None:
        try:
            call_class, handle = self._handlers[started.class_name]
            result = handle(msgpack.decode(started.call, type=call_class))
            if inspect.isawaitable(result):
                result = await result
            self.send(CallEnded(started.id, msgpack.encode(result)))
        except RequestError as error:
            self.send(CallEnded(started.id, error=error.message, code=error.code))
        except (CallError, StartError) as error:
            self.send(CallEnded(started.id, error=str(error)))
        except Exception as error:
            logger.exception("the call %s failed", started.class_name)
            self.send(CallEnded(started.id, error=f"{type(error).__name__}: {error}"))
