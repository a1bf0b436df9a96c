"""Each process counts by itself, and saves its totals where the others can sum them and its successor goes on."""

import asyncio
import operator
import os
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from llm_engine.spec.background import BackgroundTasks
from router.stats.meters import Meters
from router.stats.status import Counters

SAVE_DELAY_S = 0.1


class TotalsBoard:
    """A board holds the last record of each process. This one serves parts that share a process."""

    def __init__(self) -> None:
        self._records: dict[str, bytes] = {}

    def write(self, name: str, record: bytes) -> None:
        self._records[name] = record

    def read(self) -> dict[str, bytes]:
        return self._records


class TotalsFolder(TotalsBoard):
    """This board has a file for each process: a checksum, a length and the record.

    Nothing is locked, since a process may be stopped at any moment. A reader that meets half a write uses the record
    that it read before.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__()
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self._files: dict[str, int] = {}

    def write(self, name: str, record: bytes) -> None:
        super().write(name, record)
        with suppress(OSError):  # The disk is full, which the supervisor reports.
            if name not in self._files:
                self._files[name] = os.open(self._folder / name, os.O_WRONLY | os.O_CREAT, 0o600)
            os.pwrite(self._files[name], zlib.crc32(record).to_bytes(4) + len(record).to_bytes(4) + record, 0)

    def read(self) -> dict[str, bytes]:
        with suppress(OSError):
            for name in set(os.listdir(self._folder)) - self._files.keys():
                content = (self._folder / name).read_bytes()
                record = content[8 : 8 + int.from_bytes(content[4:8])]
                if record and zlib.crc32(record).to_bytes(4) == content[:4]:
                    self._records[name] = record
        return self._records


class Totals:
    """These are the counters and meters of one process, which start from those of the last process of its name."""

    def __init__(self, name: str, board: TotalsBoard, tasks: BackgroundTasks) -> None:
        self.counters, self.meters = Counters(), Meters()
        self._name, self._board, self._tasks = name, board, tasks
        if record := board.read().get(name):
            _add([self.counters, self.meters], msgspec.msgpack.decode(record))
        self._earlier_failures = self.counters.task_failures
        self._save_due = False
        self._summed: dict[str, bytes] = {}  # While the cluster is idle, the records stay the same.
        self._sum = Counters(), Meters()

    def save(self) -> None:
        self._save_due = False
        self.counters.task_failures = self._earlier_failures + self._tasks.failures.total()
        self._board.write(self._name, msgspec.msgpack.encode([self.counters, vars(self.meters)]))

    def save_soon(self) -> None:
        """Save within SAVE_DELAY_S. A process that is killed loses only what it has counted in that time."""
        if not self._save_due:
            self._save_due = True
            asyncio.get_running_loop().call_later(SAVE_DELAY_S, self.save)

    def whole(self) -> tuple[Counters, Meters]:
        """Return the sum over all processes. It counts only what is saved, so no later sum is lower."""
        self.save()
        if (records := self._board.read()) != self._summed:
            self._summed, self._sum = records.copy(), (Counters(), Meters())
            for record in records.values():
                _add(list(self._sum), msgspec.msgpack.decode(record))
        return self._sum


def _add(total: Any, plain: Any) -> Any:
    """Add decoded values to the lists, dicts and objects that they were encoded from, and return the sum."""
    if isinstance(plain, list):
        total[:] = map(operator.add if isinstance(plain[0], int) else _add, total, plain)
    elif isinstance(total, dict):
        for key, value in plain.items():
            total[key] = _add(total.get(key, 0), value)
    elif isinstance(plain, dict):
        for name, value in plain.items():
            setattr(total, name, (min if name == "fastest_step_s" else _add)(getattr(total, name), value))
    else:
        return total + plain
    return total
