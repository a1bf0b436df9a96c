"""A worker sends decoded tokens straight to their frontend, and tells the routing process of them only now and then."""

from collections.abc import Callable
from contextlib import closing, suppress

from llm_engine.cache.layout import CHUNK_TOKENS
from llm_engine.spec.sampling import Output
from worker_link import messages as m
from worker_link.stream import Link, Outbox


class FrontendLinks:
    """This class holds the links that the frontends have dialled. A frontend says nothing on them."""

    def __init__(self) -> None:
        self.outboxes: dict[str, Outbox[m.Streamed]] = {}  # by the frontend's id

    async def serve(self, frontend: str, link: Link[None, m.Streamed]) -> None:
        """Keep a frontend's link until it closes."""
        outbox = self.outboxes[frontend] = Outbox(link)
        try:
            with suppress(ConnectionError), closing(link):
                await link.receive()
        finally:
            if self.outboxes.get(frontend) is outbox:
                del self.outboxes[frontend]


class TokenStream:
    """This class sends one request's decoded tokens on their way.

    The routing process is told a sample's new token ids when they complete a chunk for a store's cache, and
    when the sample ends or leaves. It passes on the last output, so that the route is final by then.
    """

    def __init__(self, opened: m.Open, frontends: FrontendLinks, send: Callable[[m.ToRouter], None]) -> None:
        self._remote_id, self._outboxes, self._send = opened.remote_id, frontends.outboxes, send
        self._frontend, self._ticket, self._epoch = opened.destination
        self._prompt_len, self._reports_chunks = len(opened.request.prompt_token_ids), opened.reports_chunks
        self._first_position = len(opened.output_token_ids) + 1
        self._positions: dict[int, int] = {}  # of each sample's next token, in its output
        self._unreported: dict[int, list[int]] = {}

    def emit(self, outputs: list[Output], drafted: int) -> None:
        """Send the outputs that one step has made for a sample, with a draft of `drafted` tokens."""
        outbox, accepted = self._outboxes.get(self._frontend), len(outputs) - 1
        for output in outputs:
            assert output.token
            sample = output.sample
            position = self._positions.get(sample, self._first_position)
            self._positions[sample] = position + 1
            self._unreported.setdefault(sample, []).append(output.token.id)
            # Each accepted token counts for itself, since a stop string may keep the later ones from the client.
            draft = (drafted - accepted, 0) if output is outputs[-1] else (1, 1)
            streamed = m.Streamed(self._ticket, self._epoch, position, output, draft if drafted else None)
            if output.finish_reason or not outbox:
                self._report(sample, streamed)
                continue
            outbox.send(streamed)
            if self._reports_chunks and (self._prompt_len + position) % CHUNK_TOKENS == 0:
                self._report(sample)

    def report_all(self) -> None:
        """Tell the routing process of every token, so that the samples can go on elsewhere."""
        for sample in list(self._unreported):
            self._report(sample)

    def _report(self, sample: int, undelivered: m.Streamed | None = None) -> None:
        self._send(m.Decoded(self._remote_id, sample, self._unreported.pop(sample), undelivered))
