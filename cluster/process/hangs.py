"""Notice a process that lives but does no work, because it has been stopped or no longer answers."""

import asyncio
import faulthandler
import logging
import os
import signal
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn

import psutil

logger = logging.getLogger(__name__)
CHECK_EVERY_S = 2.0
SILENCE_S = 30.0
OWN_SILENCE_S = 120.0


async def hung(ping: Callable[[], Awaitable[object]], pid: int | None = None, silence_s: float = SILENCE_S) -> str:
    """Wait until a process hangs, and say how. A ping that raises is no answer. `pid` is for a process of this host."""
    asking = asyncio.create_task(_answers(ping))
    silent_s, was_stopped = 0.0, False
    try:
        while silent_s < silence_s:
            await asyncio.sleep(CHECK_EVERY_S)
            silent_s += CHECK_EVERY_S  # Checks are counted, so that a pause of this process is not held against it.
            stopped = pid is not None and _is_stopped(pid)
            if stopped and was_stopped:
                return "its process was stopped"
            was_stopped = stopped
            if asking.done():
                if asking.result():
                    silent_s = 0.0
                asking = asyncio.create_task(_answers(ping))
        return f"it did not answer for {silence_s:g} s"
    finally:
        asking.cancel()


async def keep_awake(pid: int) -> NoReturn:
    """Continue a process of this host whenever it has been stopped. This is for one that cannot be replaced."""
    while True:
        await asyncio.sleep(CHECK_EVERY_S)
        if _is_stopped(pid):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


def exit_if_loop_hangs(silence_s: float = OWN_SILENCE_S) -> None:
    """From now on, end this process if the running event loop stops turning, with its threads' stacks on stderr."""
    loop = asyncio.get_running_loop()

    def ping() -> Awaitable[None]:
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop))

    def watch() -> None:
        logger.error("this process hangs, and so ends: %s", asyncio.run(hung(ping, silence_s=silence_s)))
        faulthandler.dump_traceback()
        os._exit(1)

    threading.Thread(target=watch, name="watch the event loop", daemon=True).start()


async def _answers(ping: Callable[[], Awaitable[object]]) -> bool:
    with suppress(Exception):
        await ping()
        return True
    return False


def _is_stopped(pid: int) -> bool:
    """Tell whether a signal has stopped the process. One that a debugger holds does not count."""
    with suppress(psutil.Error, OSError):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False
