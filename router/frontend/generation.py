"""A frontend gets a `Generation` for each request that it submits: its tokens, and the routes that they took."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

from llm_engine.spec.errors import ErrorCode, RequestError
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Output, Token
from llm_engine.weights_id import model_part
from router.frontend.progress import Progress

MAX_UNREAD_TOKENS = 32_768
ROUTE_WAIT_S = 1.0
"""A sample's last output waits this long for its final route, which comes from the routing process."""


class AnswerSoFar(NamedTuple):
    """What a client has of an interrupted answer, which goes on from there."""

    token_ids: list[list[int]]  # for each sample, without the prompt
    finished: list[int]  # the samples that need no more
    weights_id: str = ""  # of the weights that gave the tokens, as a client names them

    def check_weights(self, served_id: str) -> None:
        """Refuse to go on with other weights than those that began the answer."""
        if not self.weights_id and served_id != model_part(served_id):  # An adapter may be replaced at any time.
            message = "resume needs a weights_id on an adapter; send that of the broken stream's first message"
            raise RequestError("invalid_request", message, "resume")
        if self.weights_id and self.weights_id != served_id:
            message = (
                f"the answer began on the weights {self.weights_id!r:.80}, but its model now has {served_id!r}; "
                "send the request again from its start"
            )
            raise RequestError("model_not_found", message, "resume")

    def check(self, request: EngineRequest, vocab_size: int) -> None:
        """Refuse what cannot be the start of an answer to this request."""
        if problem := self._problem(request, vocab_size):
            raise RequestError("invalid_request", f"resume {problem}; send what the broken stream gave", "resume")

    def _problem(self, request: EngineRequest, vocab_size: int) -> str | None:
        if len(self.token_ids) != request.n:
            return f"has {len(self.token_ids)} samples, but n is {request.n}"
        if not set(self.finished) < set(range(request.n)):
            return "must name only samples that exist as finished, and leave one unfinished"
        if request.sampling.prompt_logprobs is not None:
            return "cannot give prompt_logprobs again"
        for sample, token_ids in enumerate(self.token_ids):
            if token_ids and len(token_ids) + (sample not in self.finished) > request.sampling.max_tokens:
                return f"has too many tokens of sample {sample} for max_tokens"
            if token_ids and not 0 <= min(token_ids) <= max(token_ids) < vocab_size:
                return f"has a token id outside the vocabulary of {vocab_size:,}"
        return None


class Generation:
    """The samples' outputs as they come. Iterating raises RequestError if the request fails.

    A sample's route is final with its last output. Use it in a `with` block: leaving cancels whatever is unfinished.
    """

    def __init__(
        self,
        progress: Progress,
        on_stop: Callable[[int], None],
        on_close: Callable[[], None],
        on_read: Callable[[Output], None] = lambda _: None,
    ) -> None:
        self.progress, self.routes = progress, progress.routes
        self.request = request = progress.request
        self.prompt_logprobs: list[Token] = []  # of every prompt token but the first; whole before any output
        self.prefill_cached_tokens = 0  # as the first output tells them, which may be ahead of the routes
        self.embedding = b""  # an embedding model's vector, which is set before the one output
        self._on_stop, self._on_close, self._on_read = on_stop, on_close, on_read
        self._open = set(range(request.n))
        self.unsettled_routes = set(range(request.n))  # the samples whose routes are not yet final
        self._unread: deque[Output] = deque()
        # Not the exception itself, whose frames hold this object.
        self._error: tuple[ErrorCode, str, str | None, float | None] | None = None
        self._changed = asyncio.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        while self._open:
            if self._unread:
                if self._unread[0].finish_reason:
                    await self._wait_for_route(self._unread[0].sample)
                output = self._unread.popleft()
                if output.finish_reason:
                    self._open.remove(output.sample)
                self._on_read(output)
                return output
            if self._error:
                raise RequestError(*self._error)
            self._changed.clear()
            await self._changed.wait()
        raise StopAsyncIteration

    async def stop(self, sample: int) -> None:
        """End one sample as a success, because its text met a stop string. No more of it is yielded."""
        self._open.discard(sample)
        self._unread = deque(output for output in self._unread if output.sample != sample)
        self._on_stop(sample)
        await self._wait_for_route(sample)

    def close(self) -> None:
        """Cancel whatever is unfinished."""
        self._on_close()
        # Without these cycles, the request is freed at once and not by the garbage collector.
        self._on_stop, self._on_close, self._on_read = lambda _: None, lambda: None, lambda _: None

    @property
    def error(self) -> RequestError | None:
        """Return why it has failed, whether on its way here or in its reader's hands."""
        return RequestError(*self._error) if self._error else None

    @property
    def backed_up(self) -> bool:
        """Tell whether the client has fallen too far behind in reading."""
        return len(self._unread) >= MAX_UNREAD_TOKENS

    def push(self, output: Output) -> None:
        self._unread.append(output)
        self._changed.set()

    def fail(self, error: RequestError) -> None:
        """Make the iteration raise `error`, after the outputs that are still unread."""
        self._error = error.code, error.message, error.param, error.retry_after_s
        self._changed.set()

    def settle_routes(self, samples: Iterable[int]) -> None:
        """Mark the routes of these samples as final."""
        self.unsettled_routes.difference_update(samples)
        self._changed.set()

    async def _wait_for_route(self, sample: int) -> None:
        try:
            async with asyncio.timeout(ROUTE_WAIT_S):
                while sample in self.unsettled_routes and not self._error:
                    self._changed.clear()
                    await self._changed.wait()
        except TimeoutError:
            self.unsettled_routes.clear()  # The routing process is away, so the other samples need not wait either.
