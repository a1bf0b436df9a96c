"""Find out how a worker's process ended. It is a child of Ray, which reports neither its signal nor its exit status."""

import fcntl
import os
import signal
import struct
from contextlib import suppress
from pathlib import Path

# Since Linux 6.15, this call on a pidfd gives the wait status of any process. See `struct pidfd_info` in linux/pidfd.h.
PIDFD_GET_INFO = 0xC040FF0B
PIDFD_INFO_EXIT = 1 << 3
PIDFD_INFO = struct.Struct("Q52xi")  # the mask of the fields that are wanted or given, and the wait status


class ExitWatch:
    """A watch on one process of this host. It must be made while that process lives."""

    def __init__(self, pid: int) -> None:
        self._oom_kills = _oom_kills()
        self._pidfd: int | None = None
        with suppress(OSError):
            self._pidfd = os.pidfd_open(pid)

    def exit_code(self) -> int | None:
        """Return the exit status, or minus the signal. Return None while it lives, or if the kernel does not tell."""
        if self._pidfd is not None:
            with suppress(OSError):
                mask, status = PIDFD_INFO.unpack(
                    fcntl.ioctl(self._pidfd, PIDFD_GET_INFO, PIDFD_INFO.pack(PIDFD_INFO_EXIT, 0))
                )
                if mask & PIDFD_INFO_EXIT:
                    return os.waitstatus_to_exitcode(status)
        return None

    def describe(self) -> str:
        """Say how the process ended, in words that follow "its process"."""
        code = self.exit_code()
        if code is None:
            ending = "ended"
        elif code < 0:
            ending = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        else:
            ending = f"exited with status {code}"
        # The kernel counts its kills for the whole host, and does not say whom they hit.
        if code in (None, -signal.SIGKILL) and _oom_kills() > self._oom_kills:
            ending += ", probably by the kernel's out-of-memory killer"
        return ending

    def close(self) -> None:
        if self._pidfd is not None:
            os.close(self._pidfd)
            self._pidfd = None


def _oom_kills() -> int:
    with suppress(OSError):
        return int(dict(map(str.split, Path("/proc/vmstat").read_text().splitlines())).get("oom_kill", 0))
    return 0
