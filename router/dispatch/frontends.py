"""This module is the routing process's side of the frontends. A frontend's requests end with its link."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec

from llm_engine.spec.errors import RequestError
from router import messages as f
from router.dispatch.state import RequestState
from router.stats.totals import Totals
from worker_link.stream import Link, Outbox

logger = logging.getLogger("clusterctl.router")
Calls = Mapping[str, Callable[..., Awaitable[Any]]]


class FrontendLink:
    """This class stands for one frontend that is connected."""

    def __init__(self, link: Link[f.FromFrontend, f.ToFrontend]) -> None:
        self.id, self.link = "", link
        self.states: dict[int, RequestState] = {}  # by ticket
        self.send: Callable[[f.ToFrontend], None] = Outbox(link).send

    def forget(self, ticket: int) -> None:
        del self.states[ticket]


class FrontendRegistry:
    """Passes each frontend's messages to their requests, answers its calls, and tells all frontends the news."""

    def __init__(
        self,
        launch: Callable[[f.Submit, FrontendLink], RequestState],
        describe: Callable[[], f.Announcement],
        calls: Calls,
        totals: Totals,
    ) -> None:
        self._launch, self._describe, self._calls, self._totals = launch, describe, calls, totals
        self._frontends: list[FrontendLink] = []
        self._announced: f.Announcement | None = None
        self._answering: set[asyncio.Task[None]] = set()

    def announce(self) -> None:
        """Tell the frontends how the cluster stands, if that has changed."""
        if (announcement := self._describe()) != self._announced:
            self._announced = announcement
            for frontend in self._frontends:
                frontend.send(announcement)

    def announce_room(self, full: bool) -> None:
        """Tell the frontends if the queue has become full, or has room again."""
        if self._announced and self._announced.full != full:
            self.announce()

    async def serve(self, link: Link[f.FromFrontend, f.ToFrontend]) -> None:
        """Serve one frontend until its link closes."""
        self.announce()
        self._frontends.append(frontend := FrontendLink(link))
        frontend.send(self._describe())
        try:
            while True:
                for message in await link.receive():
                    self._handle(frontend, message)
        except ConnectionError:
            pass
        finally:
            self._frontends.remove(frontend)
            link.close()
            for state in [state for state in frontend.states.values() if state.unfinished]:
                logger.warning("request %s is cancelled, because its frontend is gone", state.request.id)
                self._totals.counters.cancelled += 1
                state.cancel()
            self._totals.save()

    def close(self) -> None:
        for task in self._answering:
            task.cancel()
        for frontend in self._frontends:
            frontend.link.close()

    def _handle(self, frontend: FrontendLink, message: f.FromFrontend) -> None:
        match message:
            case f.Submit():
                try:
                    frontend.states[message.ticket] = self._launch(message, frontend)
                except RequestError as error:
                    frontend.send(f.Failed(message.ticket, error.code, error.message))
            case f.Hello():
                frontend.id = message.frontend
            case f.Call():
                self._answering.add(task := asyncio.create_task(self._answer(frontend, message)))
                task.add_done_callback(self._answering.discard)
            case _ if state := frontend.states.get(message.ticket):
                state.handle(message)

    async def _answer(self, frontend: FrontendLink, call: f.Call) -> None:
        try:
            returned = f.Returned(call.id, msgspec.to_builtins(await self._calls[call.method](*call.arguments)))
        except RequestError as error:
            returned = f.Returned(call.id, None, (error.code, error.message, error.param))
        except Exception:
            logger.exception("the call %s failed", call.method)
            message = "the routing process failed; see `clusterctl logs router`"
            returned = f.Returned(call.id, None, ("internal_error", message, None))
        frontend.send(returned)
