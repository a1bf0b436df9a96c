"""The one road of tokens: from the worker that draws them straight to their request's frontend."""

import asyncio
from collections.abc import Callable
from contextlib import closing, suppress

from llm_engine.cache.layout import CHUNK_TOKENS
from llm_engine.spec.sampling import Output
from worker_link import messages as m
from worker_link.stream import Link, Outbox


class FrontendLinks:
    """The links that the frontends have dialled. A frontend says nothing on them."""

    def __init__(self) -> None:
        self.outboxes: dict[str, Outbox[m.StreamedToken]] = {}  # by the frontend's id
        self.dialled = asyncio.Event()

    async def serve(self, frontend: str, link: Link[None, m.StreamedToken]) -> None:
        """Keep a frontend's link until it closes."""
        if earlier := self.outboxes.get(frontend):
            earlier.link.close()  # If the frontend still wants that one, it dials again.
        outbox = self.outboxes[frontend] = Outbox(link)
        self.dialled.set()
        self.dialled.clear()
        try:
            with suppress(ConnectionError), closing(link):
                await link.receive()
        finally:
            if self.outboxes.get(frontend) is outbox:
                del self.outboxes[frontend]


class TokenStream:
    """One request's tokens on their way. If the link breaks they are lost, and the frontend submits the request again.

    The routing process is told a sample's new token ids only when they complete a chunk, and when the sample ends or
    leaves.
    """

    def __init__(self, opened: m.Open, frontends: FrontendLinks, send: Callable[[m.ToRouter], None]) -> None:
        self._opened, self._frontends, self._send = opened, frontends, send
        self._prompt_len = len(opened.request.prompt_token_ids)
        self._first_position = len(opened.output_token_ids) + 1
        self._positions: dict[int, int] = {}  # of each sample's next token, in its output
        self._unreported: dict[int, list[int]] = {}

    async def wait_for_frontend(self) -> None:
        """Wait until the frontend has dialled this worker, as it does once it hears of it."""
        while self._opened.frontend and self._opened.frontend not in self._frontends.outboxes:
            await self._frontends.dialled.wait()

    def send_first(self, outputs: list[Output], prompt: m.PromptResult) -> None:
        """Send the first output of each sample."""
        if outbox := self._frontends.outboxes.get(self._opened.frontend):
            for output in outputs:
                outbox.send(m.StreamedToken(self._opened.ticket, 0, output, None, None if output.sample else prompt))

    def send_decoded(self, outputs: list[Output], drafted: int) -> None:
        """Send the outputs that one step has made for a sample, with a draft of `drafted` tokens."""
        opened = self._opened
        outbox = self._frontends.outboxes.get(opened.frontend)
        rejected = drafted - (len(outputs) - 1)
        for output in outputs:
            assert output.token
            sample = output.sample
            position = self._positions.get(sample, self._first_position)
            self._positions[sample] = position + 1
            self._unreported.setdefault(sample, []).append(output.token.id)
            # Each accepted token counts for itself, since a stop string may keep the later ones from the client.
            draft = (rejected, 0) if output is outputs[-1] else (1, 1)
            if outbox:
                outbox.send(m.StreamedToken(opened.ticket, position, output, draft if drafted else None))
            if output.finish_reason:
                self._report(sample, finished=True)
            elif (self._prompt_len + position) % CHUNK_TOKENS == 0:
                self._report(sample)

    def report_rest(self, sample: int) -> None:
        """Tell the routing process of a sample's every token, so that it can go on elsewhere."""
        if sample in self._unreported:
            self._report(sample)

    def _report(self, sample: int, finished: bool = False) -> None:
        self._send(m.Decoded(self._opened.remote_id, sample, self._unreported.pop(sample), finished))
