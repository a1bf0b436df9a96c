"""Background tasks on an event loop are supervised here: a failure is logged and counted, and the task starts again."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable

logger = logging.getLogger("clusterctl.background")
FIRST_DELAY_S = 0.25
LONGEST_DELAY_S = 30.0


class BackgroundTasks:
    """Owns a set of background tasks, and keeps each running until it returns or is cancelled."""

    def __init__(self) -> None:
        self.failures: Counter[str] = Counter()  # how often each task has raised, by its name
        self._tasks: set[asyncio.Task[None]] = set()
        self._taken_failures = 0

    def take_failures(self) -> int:
        """Return how often any task has raised since the last call."""
        earlier, self._taken_failures = self._taken_failures, self.failures.total()
        return self._taken_failures - earlier

    def start(self, name: str, run: Callable[[], Awaitable[object]]) -> asyncio.Task[None]:
        """Await `run()` in a new task, and again whenever it raises. Cancel the returned task to end it early."""
        task = asyncio.create_task(self._supervise(name, run), name=name)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        """Cancel every task, and wait until all have ended."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _supervise(self, name: str, run: Callable[[], Awaitable[object]]) -> None:
        clock, delay_s = asyncio.get_running_loop().time, FIRST_DELAY_S
        while True:
            started_at = clock()
            try:
                await run()
                return
            except Exception:
                # Only failures in quick succession lengthen the wait, so that a lasting fault cannot flood the log.
                if clock() - started_at > LONGEST_DELAY_S:
                    delay_s = FIRST_DELAY_S
                self.failures[name] += 1
                logger.exception("the background task %r failed, and starts again in %g s", name, delay_s)
            await asyncio.sleep(delay_s)
            delay_s = min(2 * delay_s, LONGEST_DELAY_S)
