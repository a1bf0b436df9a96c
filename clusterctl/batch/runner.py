"""Send a batch's lines over HTTP, so that the cluster stays full and its queue stays short."""

import asyncio
import re
import resource
from collections.abc import Callable, Iterable
from typing import Any

import aiohttp
import msgspec

from clusterctl.batch.lines import Line
from clusterctl.batch.results import LineFailure, LineResponse
from clusterctl.bench.client import Server, open_session, printable
from clusterctl.errors import UsageError
from llm_engine.weights_id import WEIGHTS_HEADER

FIRST_CONCURRENCY = 16
MAX_CONCURRENCY = 4096
MAX_HELD_BYTES = 256 * 2**20  # in the bodies of all running requests
SPARE_REQUESTS = 4  # This many may wait in the router, so that a slot never stays free.
POLL_S = 0.5
RETRY_S = 1.0  # after a 429 that names no time
HOLD_S = 10.0  # After a refusal by the tenant's own limit, concurrency does not grow for this much longer.
MAX_ATTEMPTS = 3  # for a line that breaks its connection, or meets an internal error, while the cluster serves

_QUEUED = re.compile(rb"^clusterctl_own_requests_queued(?:\{.*\})? (\S+)$", re.MULTILINE)
_CONNECTION_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
RecordResult = Callable[[Line, LineResponse | None, LineFailure | None], None]


def next_concurrency(concurrency: int, running: int, queued: int) -> int:
    """Return how many lines to keep under way, given how many of its tenant's requests wait in the router.

    A longer queue would make the batch no faster, and its lines would time out in it.
    """
    if queued > SPARE_REQUESTS:
        return max(1, min(concurrency, running - queued + SPARE_REQUESTS))
    if not queued and running >= concurrency:
        return concurrency + max(SPARE_REQUESTS, concurrency // 2)
    return concurrency


class Runner:
    """Give each line exactly one result. A failure that says nothing about the line itself is retried."""

    def __init__(
        self, server: Server, record: RecordResult, max_concurrency: int | None, reconnect_timeout_s: float
    ) -> None:
        self._server, self._record, self._reconnect_timeout_s = server, record, reconnect_timeout_s
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # Each running line holds a socket.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        self._max_concurrency = min(max_concurrency or MAX_CONCURRENCY, hard // 2)
        self._concurrency = min(FIRST_CONCURRENCY, self._max_concurrency)
        self._running = self._held_bytes = 0
        self._room = asyncio.Event()
        self._turn = asyncio.Lock()  # Lines get their places in the order in which they ask.
        self._held_until_s = 0.0
        self._polled = asyncio.Condition()

    async def run(self, lines: Iterable[Line]) -> None:
        """Run all the lines. Raises UsageError if the cluster stays away, or a result cannot be written."""
        try:
            async with open_session(self._server, None) as self._http, asyncio.TaskGroup() as outer:
                watch = outer.create_task(self._watch())
                async with asyncio.TaskGroup() as answers:
                    for line in lines:
                        if line.error:
                            self._record(line, None, LineFailure("invalid_request", line.error))
                            await asyncio.sleep(0)  # Ctrl-C takes effect only here.
                            continue
                        await self._until(lambda: self._held_bytes <= MAX_HELD_BYTES)
                        await self._take_place()
                        self._held_bytes += len(line.body)
                        answers.create_task(self._answer(line))
                watch.cancel()
        except ExceptionGroup as group:
            first: Exception = group
            while isinstance(first, ExceptionGroup):
                first = first.exceptions[0]
            raise first from None

    async def _until(self, has_room: Callable[[], bool]) -> None:
        while not has_room():
            self._room.clear()
            await self._room.wait()

    async def _take_place(self) -> None:
        async with self._turn:
            await self._until(lambda: self._running < self._concurrency)
            self._running += 1

    async def _back_off(self, wait_s: float, failure: LineFailure | None) -> None:
        """Wait after a 429. The line gives up its place, which is closed, unless it is the only one."""
        if failure and failure.code == "rate_limited":
            self._held_until_s = asyncio.get_running_loop().time() + wait_s + HOLD_S
        self._concurrency = max(1, min(self._concurrency, self._running - 1))
        if self._running == 1:
            await asyncio.sleep(wait_s)
        else:
            self._running -= 1
            await asyncio.sleep(wait_s)
            await self._take_place()

    async def _answer(self, line: Line) -> None:
        self._record(line, *await self._outcome(line))
        self._running -= 1
        self._held_bytes -= len(line.body)
        self._room.set()

    async def _outcome(self, line: Line) -> tuple[LineResponse | None, LineFailure | None]:
        attempts = 0
        while True:
            response = None
            try:
                response, retry_after_s = await self._post(line)
                failure = _failure(response)
            except aiohttp.ClientConnectorError:
                await self._until_serving()
                continue
            except (*_CONNECTION_ERRORS, msgspec.DecodeError) as error:
                failure = LineFailure("connection_lost", f"the cluster gave no whole answer: {printable(str(error))}")
            if response and response.status_code == 429:
                await self._back_off(retry_after_s, failure)
            elif response and response.status_code in (502, 503):
                await self._until_serving()
            elif failure and failure.code in ("connection_lost", "internal_error"):
                await self._until_serving()  # If the cluster has gone away, the run ends here with no result.
                if (attempts := attempts + 1) == MAX_ATTEMPTS:
                    return response, failure
            else:
                return response, failure

    async def _post(self, line: Line) -> tuple[LineResponse, float]:
        """Return the response, and how long to wait if it is a 429."""
        async with self._http.post(self._server.url + line.url, data=line.body, allow_redirects=False) as answer:
            if answer.status != 403:  # A key may lack the right to one line's model. The watch finds any other cause.
                _check_key(answer)
            content = await answer.read()
        body: Any = content.decode(errors="replace")
        if answer.status == 200 or body.startswith("{"):  # A proxy's error may be a page.
            body = msgspec.json.decode(body)
        weights_id = answer.headers.get(WEIGHTS_HEADER) if answer.status == 200 else None
        wait = answer.headers.get("retry-after", "")
        retry_after_s = float(wait) if re.fullmatch(r"[1-9]\d{0,3}", wait) else RETRY_S
        return LineResponse(answer.status, answer.headers.get("x-request-id", ""), body, weights_id), retry_after_s

    async def _until_serving(self) -> None:
        """Wait for two answers to the watch, since the first may have been sent before the failure."""
        async with self._polled:
            await self._polled.wait()
            await self._polled.wait()

    async def _watch(self) -> None:
        """Follow its tenant's part of the router's queue, and end the run if the cluster stops answering."""
        clock = asyncio.get_running_loop().time
        answered_s = clock()
        while True:
            try:
                queued = await self._queued()
            except _CONNECTION_ERRORS as error:
                if clock() - answered_s >= self._reconnect_timeout_s:
                    cause = printable(str(error)) or "it timed out"
                    raise UsageError(f"the cluster at {self._server.url} does not answer ({cause})") from None
            else:
                answered_s = clock()
                wanted = next_concurrency(self._concurrency, self._running, queued)
                is_held = answered_s < self._held_until_s
                self._concurrency = min(wanted, self._concurrency if is_held else self._max_concurrency)
                self._room.set()
                async with self._polled:
                    self._polled.notify_all()
            await asyncio.sleep(POLL_S)

    async def _queued(self) -> int:
        timeout = aiohttp.ClientTimeout(total=max(10, self._reconnect_timeout_s))
        async with self._http.get(f"{self._server.url}/metrics", timeout=timeout, allow_redirects=False) as answer:
            _check_key(answer)
            answer.raise_for_status()
            return sum(int(float(value)) for value in _QUEUED.findall(await answer.read()))


def _check_key(answer: aiohttp.ClientResponse) -> None:
    if answer.status in (401, 403):
        raise UsageError("the cluster refuses the key; with --address, set $CLUSTERCTL_API_KEY")


def _failure(response: LineResponse) -> LineFailure | None:
    """Return the error of a response in OpenAI's or Anthropic's form, or None if it succeeded."""
    if response.status_code == 200:
        return None
    error = response.body.get("error") if isinstance(response.body, dict) else None
    if not isinstance(error, dict):
        return LineFailure("http_error", f"HTTP {response.status_code}")
    return LineFailure(str(error.get("code") or error.get("type")), str(error.get("message")))
