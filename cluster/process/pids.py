"""Identify and kill processes in a way that is safe against the reuse of their pids."""

import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

EXIT_TIMEOUT_S = 30.0
CLOCK_SLACK_S = 2.0  # the time of the boot is known only to a second


class Pid(NamedTuple):
    """A process's number and its start time, which tells it from a later process with that number."""

    number: int
    started: float  # since boot, which unlike the time of day never jumps

    @classmethod
    def of(cls, process: psutil.Process) -> "Pid":
        return cls(process.pid, process.create_time() - psutil.boot_time())

    def find(self) -> psutil.Process | None:
        """Return the process, on this host, unless it has ended."""
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(self.number)
            if abs(Pid.of(process).started - self.started) < CLOCK_SLACK_S and _holds_memory(process):
                return process
        return None


def send_signal(pids: Sequence[Pid], number: int) -> None:
    """Signal those of these processes of this host that still live."""
    for process in filter(None, map(Pid.find, pids)):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def kill_and_wait(pids: Sequence[Pid]) -> None:
    """Kill these processes of this host, and wait until they have given back their memory."""
    send_signal(pids, signal.SIGKILL)
    deadline = time.monotonic() + EXIT_TIMEOUT_S
    while any(map(Pid.find, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)


def count_oom_kills() -> int:
    """Count the processes of this host that Linux has killed for lack of memory. It does not say which they were."""
    with suppress(OSError):
        return int(dict(map(str.split, Path("/proc/vmstat").read_text().splitlines())).get("oom_kill", 0))
    return 0


def _holds_memory(process: psutil.Process) -> bool:
    return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
