"""This module is the routing process's side of the fronts. A front's requests end with its link."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec

from llm_engine.spec.errors import RequestError
from router.requests import front_messages as f
from router.requests.state import RequestState
from router.stats.totals import Totals
from worker_link.stream import Link, Outbox

logger = logging.getLogger("clusterctl.router")
Calls = Mapping[str, Callable[..., Awaitable[Any]]]


class FrontLink:
    """This class stands for one front that is connected."""

    def __init__(self, link: Link[f.FromFront, f.ToFront]) -> None:
        self.id, self.link = "", link
        self.states: dict[int, RequestState] = {}  # by ticket
        self.send: Callable[[f.ToFront], None] = Outbox(link).send

    def forget(self, ticket: int) -> None:
        del self.states[ticket]


class FrontRegistry:
    """This class passes each front's messages to their requests, answers its calls, and tells all fronts the news."""

    def __init__(
        self,
        launch: Callable[[f.Submit, FrontLink], RequestState],
        describe: Callable[[], f.Announcement],
        calls: Calls,
        totals: Totals,
    ) -> None:
        self._launch, self._describe, self._calls, self._totals = launch, describe, calls, totals
        self._fronts: list[FrontLink] = []
        self._announced: f.Announcement | None = None
        self._answering: set[asyncio.Task[None]] = set()

    def announce(self) -> None:
        """Tell the fronts how the cluster stands, if that has changed."""
        if (announcement := self._describe()) != self._announced:
            self._announced = announcement
            for front in self._fronts:
                front.send(announcement)

    def announce_room(self, full: bool) -> None:
        """Tell the fronts if the queue has become full, or has room again."""
        if self._announced and self._announced.full != full:
            self.announce()

    async def serve(self, link: Link[f.FromFront, f.ToFront]) -> None:
        """Serve one front until its link closes."""
        self.announce()
        self._fronts.append(front := FrontLink(link))
        front.send(self._describe())
        try:
            while True:
                for message in await link.receive():
                    self._handle(front, message)
        except ConnectionError:
            pass
        finally:
            self._fronts.remove(front)
            link.close()
            for state in [state for state in front.states.values() if state.unfinished]:
                logger.warning("request %s is cancelled, because its front is gone", state.request.id)
                self._totals.counters.cancelled += 1
                state.cancel()
            self._totals.save()

    def close(self) -> None:
        for task in self._answering:
            task.cancel()
        for front in self._fronts:
            front.link.close()

    def _handle(self, front: FrontLink, message: f.FromFront) -> None:
        match message:
            case f.Submit():
                try:
                    front.states[message.ticket] = self._launch(message, front)
                except RequestError as error:
                    front.send(f.Failed(message.ticket, error.code, error.message))
            case f.Hello():
                front.id = message.front
            case f.Call():
                self._answering.add(task := asyncio.create_task(self._answer(front, message)))
                task.add_done_callback(self._answering.discard)
            case _ if state := front.states.get(message.ticket):
                state.handle(message)

    async def _answer(self, front: FrontLink, call: f.Call) -> None:
        try:
            returned = f.Returned(call.id, msgspec.to_builtins(await self._calls[call.method](*call.arguments)))
        except RequestError as error:
            returned = f.Returned(call.id, None, (error.code, error.message, error.param))
        except Exception:
            logger.exception("the call %s failed", call.method)
            message = "the routing process failed; see `clusterctl logs router`"
            returned = f.Returned(call.id, None, ("internal_error", message, None))
        front.send(returned)
