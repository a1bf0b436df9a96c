"""Identify and kill processes in a way that is safe against the reuse of their pids."""

import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

EXIT_TIMEOUT_S = 30.0
CLOCK_SLACK_S = 2.0  # the time of the boot is known only to a second


class Pid(NamedTuple):
    """A process's number and its start time, which tells it from a later process with that number."""

    number: int
    started: float

    @classmethod
    def own(cls) -> "Pid":
        return cls(os.getpid(), _started(psutil.Process()))


def send_signal(pids: Sequence[Pid], number: int) -> list[psutil.Process]:
    """Signal those of these processes of this host that still live, and return them."""
    signalled = []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid.number)
            if abs(_started(process) - pid.started) < CLOCK_SLACK_S:
                process.send_signal(number)
                signalled.append(process)
    return signalled


def kill_and_wait(pids: Sequence[Pid]) -> None:
    """Kill these processes of this host, and wait until they have given back their memory."""
    deadline = time.monotonic() + EXIT_TIMEOUT_S
    for process in send_signal(pids, signal.SIGKILL):
        with suppress(psutil.NoSuchProcess):
            while _holds_memory(process) and time.monotonic() < deadline:
                time.sleep(0.02)


def _holds_memory(process: psutil.Process) -> bool:
    return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)


def _started(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()  # since boot, which unlike the time of day never jumps
