"""This module is the routing process's side of the frontends. A frontend's requests end with its link."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

from llm_engine.spec.errors import RequestError
from router import messages as f
from router.dispatch.state import RequestState
from router.stats.totals import Totals
from worker_link.rpc import Handler, RpcChannel
from worker_link.stream import Link

logger = logging.getLogger("clusterctl.router")


class FrontendLink:
    """This class stands for one frontend that is connected."""

    def __init__(self, channel: RpcChannel) -> None:
        self.id, self.channel = "", channel
        self.states: dict[int, RequestState] = {}  # by ticket
        self.send: Callable[[f.ToFrontend], None] = channel.send

    def forget(self, ticket: int) -> None:
        del self.states[ticket]


class FrontendRegistry:
    """Passes each frontend's messages to their requests, answers its calls, and tells all frontends the news."""

    def __init__(
        self,
        launch: Callable[[f.Submit, FrontendLink], RequestState],
        describe: Callable[[], f.Announcement],
        calls: Sequence[Handler],
        totals: Totals,
    ) -> None:
        self._launch, self._describe, self._calls, self._totals = launch, describe, calls, totals
        self._frontends: list[FrontendLink] = []
        self._announced: f.Announcement | None = None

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
        self._frontends.append(frontend := FrontendLink(RpcChannel(link, self._calls)))
        frontend.send(self._describe())
        try:
            await frontend.channel.run(partial(self._handle, frontend))
        finally:
            self._frontends.remove(frontend)
            for state in [state for state in frontend.states.values() if state.unfinished]:
                logger.warning("request %s is cancelled, because its frontend is gone", state.request.id)
                self._totals.counters.cancelled += 1
                state.cancel()
            self._totals.save()

    def close(self) -> None:
        for frontend in self._frontends:
            frontend.channel.close()

    def _handle(self, frontend: FrontendLink, message: f.FromFrontend) -> None:
        match message:
            case f.Submit():
                try:
                    frontend.states[message.ticket] = self._launch(message, frontend)
                except RequestError as error:
                    frontend.send(f.Failed(message.ticket, error.code, error.message))
            case f.Hello():
                frontend.id = message.frontend
            case f.RequestMessage() if state := frontend.states.get(message.ticket):
                state.handle(message)
