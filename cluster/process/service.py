"""Start a worker, a store or one of the router's processes, and keep it running."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import NoReturn, TypeVar

from llm_engine.spec.errors import StartError

logger = logging.getLogger(__name__)
T = TypeVar("T")
Progress = Callable[[str], None]
FIRST_DELAY_S = 1.0
LONGEST_DELAY_S = 30.0
STABLE_AFTER_S = 30.0


class Backoff:
    """Exponential backoff. The first restart comes at once, and each further one in quick succession waits longer."""

    def __init__(self, stable_after_s: float = STABLE_AFTER_S) -> None:
        self._stable_after_s, self._delay_s = stable_after_s, 0.0

    def delay_s(self, served_s: float) -> float:
        """Return the wait after a run in which the process served for `served_s`, which is 0 if it did not start."""
        delay_s = 0.0 if served_s >= self._stable_after_s else self._delay_s
        self._delay_s = min(LONGEST_DELAY_S, max(FIRST_DELAY_S, 2 * delay_s))
        return delay_s


class Service(ABC):
    """A part of the cluster that is started within a deadline, and replaced whenever it ends."""

    stable_after_s = STABLE_AFTER_S  # After serving for this long, it is replaced without a delay.

    def __init__(self, name: str, start_timeout_s: float) -> None:
        self.name = name
        self.restarts = self.drains = 0  # A replacement that was asked for counts as a drain.
        self.last_error: str | None = None
        self._start_timeout_s = start_timeout_s
        self._awaiting_restart: list[asyncio.Future[str | None]] = []

    @abstractmethod
    async def _start(self) -> None:
        """Return once the service serves, or raise StartError."""

    @abstractmethod
    async def _ended(self) -> str | None:
        """Wait until the service must be replaced, and return why. Return None if that was asked for."""

    @abstractmethod
    async def _clean_up(self) -> None:
        """End whatever is left of the service, however far its start came."""

    async def start(self) -> None:
        try:
            await asyncio.wait_for(self._start(), self._start_timeout_s)
        except TimeoutError:
            raise StartError(
                f"{self.name} did not start within {self._start_timeout_s:g} s; raise --start-timeout"
            ) from None
        logger.info("%s is ready", self.name)

    def next_restart(self) -> asyncio.Future[str | None]:
        """Return a future for the next attempt to replace the service: None once it serves, or why it failed."""
        outcome = asyncio.get_running_loop().create_future()
        self._awaiting_restart.append(outcome)
        return outcome

    async def keep_running(self, report: Progress) -> NoReturn:
        """After a first `start`, replace the service whenever it ends. No failure, foreseen or not, ends this loop."""
        backoff = Backoff(self.stable_after_s)
        while True:
            started = time.monotonic()
            try:
                cause = await self._ended()
            except Exception as error:
                cause = self._cause(error)
            served_s = time.monotonic() - started
            while True:
                delay_s = 0.0
                if cause is not None:
                    self.last_error, delay_s = cause, backoff.delay_s(served_s)
                    report(f"{self.name}: {cause}; restarting " + (f"in {delay_s:g} s" if delay_s else "now"))
                cause = await self._restart(delay_s, asked=cause is None)
                if cause is None:
                    break
                served_s = 0.0
            report(f"{self.name} is back")

    async def _restart(self, delay_s: float, asked: bool) -> str | None:
        """Try once, and return the cause if that fails. The delay passes in either case."""
        cause = await self._attempt(self._clean_up)
        await asyncio.sleep(delay_s)
        if asked:
            self.drains += 1
        else:
            self.restarts += 1
        cause = cause or await self._attempt(self.start)
        while self._awaiting_restart:
            if not (outcome := self._awaiting_restart.pop()).cancelled():
                outcome.set_result(cause)
        return cause

    async def _attempt(self, step: Callable[[], Awaitable[None]]) -> str | None:
        try:
            await step()
        except Exception as error:
            return self._cause(error)
        return None

    def _cause(self, error: Exception) -> str:
        if isinstance(error, StartError):
            return str(error) or "it did not start"
        logger.error("supervising %s failed", self.name, exc_info=error)
        return f"{type(error).__name__}: {error}"


async def first_of(*waits: Awaitable[T]) -> T:
    """Return or raise the outcome of whichever ends first, and cancel the others."""
    tasks = [asyncio.ensure_future(wait) for wait in waits]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
