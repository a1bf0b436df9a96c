"""The workers of one host divide its cores here: the busy ones share them, and an idle one lends its own."""

import mmap
import os
from collections.abc import Iterable
from pathlib import Path

import psutil

from llm_engine.spec.control_groups import quota_cores

BOARD_SLOTS = 256
"""The board is one byte for each worker: 1 while it has work, else 0. The kernels read it between tasks.
A worker's vision tower counts as one more worker, whose slot is as far from the end as the worker's is from the start.

As many bytes follow, each 1 while that worker computes an urgent prompt.
"""


class CoreShare:
    """A worker uses the lesser of its `threads` and its equal share of the host's cores among the busy workers.

    Without a board it knows of no other worker, and has all of its `threads` at all times.
    """

    def __init__(
        self, threads: int | None = None, board: Path | None = None, slot: int = 0, host_cores: int | None = None
    ) -> None:
        if not 0 <= slot < BOARD_SLOTS:
            raise ValueError(f"one host can run at most {BOARD_SLOTS} workers")
        self.host_cores = host_cores or (None if board else threads) or usable_cores()
        self.threads = min(threads or self.host_cores, self.host_cores)
        self.threads_are_chosen = threads is not None
        self.slot, self._board = slot, board
        self.flags = _map_board(board, BOARD_SLOTS)
        self._whole_board = _map_board(board, 2 * BOARD_SLOTS)
        self.set_busy(False)
        self.set_urgent(False)

    @property
    def any_busy(self) -> bool:
        return self.flags.find(b"\x01", 0) >= 0

    @property
    def is_in_the_way(self) -> bool:
        """Whether the only other busy worker has an urgent prompt, and would take this one's cores if it paused."""
        urgent_slot = self._whole_board.find(b"\x01", BOARD_SLOTS) - BOARD_SLOTS
        if urgent_slot < 0 or urgent_slot == self.slot or 2 * self.threads <= self.host_cores:
            return False
        return bool(self.flags[urgent_slot]) and self.flags[:].count(1) - self.flags[self.slot] == 1

    def share(self) -> int:
        """Return the threads to use now. The kernels work this out for themselves, in the same way."""
        before, after = self.flags[: self.slot].count(1), self.flags[self.slot + 1 :].count(1)
        return max(1, min(self.threads, (self.host_cores + after) // (before + 1 + after)))

    def for_tower(self) -> "CoreShare":
        """Return the share of this worker's vision tower, which runs beside its steps."""
        return CoreShare(self.threads, self._board, BOARD_SLOTS - 1 - self.slot, self.host_cores)

    def set_busy(self, busy: bool) -> None:
        self.flags[self.slot] = busy

    def set_urgent(self, urgent: bool) -> None:
        self._whole_board[BOARD_SLOTS + self.slot] = urgent

    @staticmethod
    def create_board(path: Path) -> None:
        """Write the file of busy flags that the workers of a host map, with every worker idle."""
        path.write_bytes(bytes(2 * BOARD_SLOTS))

    @staticmethod
    def clear(board: Path, slot: int) -> None:
        """Mark a worker idle on its behalf, as when it has died."""
        with _map_board(board, 2 * BOARD_SLOTS) as flags:
            flags[slot] = flags[BOARD_SLOTS - 1 - slot] = flags[BOARD_SLOTS + slot] = 0


def usable_cores() -> int:
    """Count the physical cores that this process may run on, within its control group's quota."""
    if hasattr(os, "sched_getaffinity"):
        cores = physical_cores(os.sched_getaffinity(0))
    else:
        cores = psutil.cpu_count(logical=False) or 1
    return min(cores, quota_cores() or cores)


def physical_cores(cpus: Iterable[int], devices: Path = Path("/sys/devices/system/cpu")) -> int:
    """Count the cores of these CPUs. Two hardware threads of one core share its vector units, so they count once."""
    siblings = (devices / f"cpu{cpu}/topology/thread_siblings_list" for cpu in cpus)
    return len({path.read_text() if path.is_file() else path for path in siblings})


def _map_board(path: Path | None, size: int) -> mmap.mmap:
    if path is None:
        return mmap.mmap(-1, size)
    with path.open("r+b") as file:
        return mmap.mmap(file.fileno(), size)
