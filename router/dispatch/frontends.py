"""The routing process's side of the frontends. A frontend's requests end with its link."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

from llm_engine.spec.errors import RequestError
from router.dispatch.state import ConnectedFrontend
from router.messages import Announcement, Cancel, FinishSample, FromFrontend, Hello, RequestFailed, Submit, ToFrontend
from router.stats.totals import Totals
from worker_link.rpc import Handler, RpcChannel
from worker_link.stream import Link

logger = logging.getLogger("clusterctl.router")


class FrontendRegistry:
    """The connected frontends. It passes their messages to their requests, and tells them how the cluster stands."""

    def __init__(
        self,
        launch: Callable[[Submit, ConnectedFrontend], object],
        describe: Callable[[], Announcement],
        handlers: Sequence[Handler],
        totals: Totals,
    ) -> None:
        self._launch, self._describe, self._handlers, self._totals = launch, describe, handlers, totals
        self._channels: list[RpcChannel] = []
        self._announced: Announcement | None = None

    def announce(self) -> None:
        """Tell the frontends how the cluster stands, if that has changed."""
        if (announcement := self._describe()) != self._announced:
            self._announced = announcement
            for channel in self._channels:
                channel.send(announcement)

    def announce_room(self, full: bool) -> None:
        """Tell the frontends if the queue has become full, or has room again."""
        if self._announced and self._announced.full != full:
            self.announce()

    async def serve(self, link: Link[FromFrontend, ToFrontend]) -> None:
        """Serve one frontend until its link closes."""
        self.announce()
        channel = RpcChannel(link, self._handlers)
        frontend = ConnectedFrontend(channel.send)
        self._channels.append(channel)
        channel.send(self._describe())
        try:
            await channel.run(partial(self._handle, frontend))
        finally:
            self._channels.remove(channel)
            for state in [state for state in frontend.requests.values() if state.unfinished]:
                logger.warning("request %s is cancelled, because its frontend is gone", state.request.id)
                self._totals.counters.cancelled += 1
                state.cancel()
            self._totals.save()

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def _handle(self, frontend: ConnectedFrontend, message: Hello | Submit | FinishSample | Cancel) -> None:
        match message:
            case Hello():
                frontend.id = message.frontend
            case Submit():
                try:
                    self._launch(message, frontend)
                except RequestError as error:
                    frontend.send(RequestFailed(message.ticket, error.code, error.message))
            case FinishSample() if state := frontend.requests.get(message.ticket):
                state.stop(state.samples[message.sample])
            case Cancel() if state := frontend.requests.get(message.ticket):
                state.cancel()
