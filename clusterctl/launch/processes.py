"""Identify and end processes in ways that are safe against the reuse of their pids."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import psutil

POLL_S = 0.02
KILL_TIMEOUT_S = 20.0


@dataclass(frozen=True)
class ProcessId:
    """What identifies one process for good, so that it can be stored in a file."""

    pid: int
    started_s: float  # since boot, which unlike the time of day never jumps
    command: str  # tells it from a process that has the same pid and start after a reboot

    @classmethod
    def of(cls, process: psutil.Process) -> Self:
        return cls(process.pid, round(process.create_time() - psutil.boot_time(), 2), " ".join(process.cmdline()))

    def find(self) -> psutil.Process | None:
        """Return the process, unless it has ended or another one has its pid now."""
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if ProcessId.of(process) == self:
                return process
        return None


def has_ended(process: psutil.Process) -> bool:
    """Tell whether a process is gone. Its first thread can be a zombie while others still hold its memory."""
    try:
        return not process.is_running() or (process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1)
    except psutil.NoSuchProcess:
        return True


def wait_for_end(process: psutil.Process, timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not has_ended(process) and time.monotonic() < deadline:
        time.sleep(POLL_S)
    return has_ended(process)


def kill_descendants(root: psutil.Process) -> None:
    """Kill until none is left, since one may start another while it is being killed."""
    deadline = time.monotonic() + KILL_TIMEOUT_S
    while time.monotonic() < deadline and (alive := [p for p in root.children(recursive=True) if not has_ended(p)]):
        for process in alive:
            with suppress(psutil.Error):
                try:
                    _discard_downloads(process)
                finally:
                    process.kill()
        time.sleep(POLL_S)


def _discard_downloads(process: psutil.Process) -> None:
    """Delete the part files that a setup process is writing. The hub's client never resumes them."""
    if "cluster.model_setup" in process.cmdline():  # Listing a worker's files could hang on a store's dead mount.
        process.suspend()  # so that it begins no other file
        for file in process.open_files():
            if file.path.endswith(".incomplete"):
                with suppress(OSError):
                    os.unlink(file.path)
